use std::sync::Arc;

use super::Text;

/// Frames from the innermost outwards. Stacks share their outer frames.
#[derive(Clone, Default)]
pub struct Stack(Option<Arc<(Frame, Stack)>>);

#[derive(Default)]
pub struct Frame {
    pub file: Text,
    pub line: u32,
    pub function: Text,
    pub code: Text,
    pub internal: bool,
}

impl Stack {
    pub fn new(frame: Frame, caller: Stack) -> Self {
        Self(Some(Arc::new((frame, caller))))
    }

    pub fn frames(&self) -> impl Iterator<Item = &Frame> {
        std::iter::successors(self.split(), |(_, caller)| caller.split()).map(|(frame, _)| frame)
    }

    /// Those outside the framework, or all if there are none.
    pub fn own_frames(&self) -> impl Iterator<Item = &Frame> {
        let is_all_internal = self.frames().all(|frame| frame.internal);
        self.frames().filter(move |frame| is_all_internal || !frame.internal)
    }

    /// Equal for the calls of one trace that share the stack.
    pub fn identity(&self) -> usize {
        self.0.as_ref().map_or(0, |shared| Arc::as_ptr(shared).addr())
    }

    /// The innermost frame, and the stack of its caller.
    pub fn split(&self) -> Option<&(Frame, Stack)> {
        self.0.as_deref()
    }

    /// The innermost frame outside the framework.
    pub fn source(&self) -> Option<&Frame> {
        self.frames().find(|frame| !frame.internal).or_else(|| self.frames().next())
    }
}

impl Drop for Stack {
    /// A loop, since recursion would overflow on a very deep stack.
    fn drop(&mut self) {
        let mut next = self.0.take();
        while let Some((_, mut caller)) = next.and_then(Arc::into_inner) {
            next = caller.0.take();
        }
    }
}

impl Frame {
    pub fn place(&self) -> String {
        format!("{}:{}", self.file, self.line)
    }
}

impl std::fmt::Display for Frame {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "File {}, line {}, in {}, {}", self.file, self.line, self.function, self.code)
    }
}
