//! stack.json: where each forward entry was called from.

use std::path::Path;

use foldhash::HashMap;
use jiter::JsonValue;

use super::json::{self, items};
use crate::model::{Frame, Stack, Trace};
use crate::read::limits::MAX_FRAMES;

pub type Stacks = HashMap<Box<str>, Stack>;

pub fn read(path: &Path, trace: &mut Trace) -> Stacks {
    let (mut stacks, mut tree) = (Stacks::default(), Tree::default());
    json::for_each_in_optional_file(path, trace, |key, parser| {
        match items(&parser.next_value()?) {
            [JsonValue::Array(names), JsonValue::Array(frames)] => {
                let stack = tree.stack(frames);
                stacks.extend(names.iter().filter_map(json::text).map(|name| (name.into(), stack.clone())));
            }
            // The older form, with a member for each entry.
            frames => _ = stacks.insert(key.into(), tree.stack(frames)),
        }
        Ok(())
    });
    stacks
}

/// Whether autograd made the call, as it does when checkpointing runs a forward again.
pub fn is_within_backward(stack: &Stack) -> bool {
    let callers = stack.frames().skip(1).map(Some).chain([None]);
    stack.frames().zip(callers).any(|(frame, caller)| match &*frame.function {
        "recompute_fn" => frame.internal,
        "backward" => frame.internal || caller.is_some_and(|caller| caller.internal && &*caller.function == "apply"),
        _ => false,
    })
}

/// msprobe names the operators in the `backward` of an `autograd.Function` as it does forward ones.
pub fn is_in_a_custom_backward(stack: &Stack) -> bool {
    stack.source().is_some_and(|frame| &*frame.function == "backward") && is_within_backward(stack)
}

pub fn is_within_optimizer(stack: &Stack) -> bool {
    stack.frames().next().is_some_and(|frame| frame.file.contains("/torch/optim/"))
}

/// Stacks that share their outer frames.
#[derive(Default)]
struct Tree {
    /// For each stack by number, from the text of one frame more to the longer stack. 0 is the empty stack.
    callees: Vec<HashMap<Box<str>, (usize, Stack)>>,
}

impl Tree {
    fn stack(&mut self, innermost_first: &[JsonValue]) -> Stack {
        self.callees.resize_with(self.callees.len().max(1), HashMap::default);
        let (mut number, mut stack) = (0, Stack::default());
        for text in innermost_first.iter().take(MAX_FRAMES).rev().filter_map(json::text) {
            (number, stack) = self.callees[number].get(text).cloned().unwrap_or_else(|| {
                let new = (self.callees.len(), Stack::new(frame(text), stack));
                self.callees[number].insert(text.into(), new.clone());
                self.callees.push(HashMap::default());
                new
            });
        }
        stack
    }
}

/// From `File <path>, line <n>, in <function>, \n <source line>`.
fn frame(text: &str) -> Frame {
    let parsed = || {
        let (file, rest) = text.strip_prefix("File ")?.split_once(", line ")?;
        let (line, rest) = rest.split_once(", in ")?;
        let (function, code) = rest.split_once(',').unwrap_or((rest, ""));
        Some(Frame {
            file: file.into(),
            line: line.parse().ok()?,
            function: function.into(),
            code: code.trim().into(),
            internal: ["/torch/", "/torch_npu/", "/msprobe/"].iter().any(|package| file.contains(package)),
        })
    };
    parsed().unwrap_or_else(|| Frame { code: text.into(), internal: true, ..Frame::default() })
}
