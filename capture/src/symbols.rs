//! Texts and stack frames, interned once so that each event carries only numbers.
//!
//! Names and frames last as long as the session. The texts in values may be new in every step, as prompts and
//! shapes are. So only the first of those last, and the others pass away with their step.

use std::collections::VecDeque;
use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::RwLock;
use tensortap_format::entry::{Frame, FrameId, TextId};

/// Texts are names and short arguments. The limits keep a program that passes prose from filling memory.
const MAX_TEXT_BYTES: usize = 4096;
const MAX_TEXTS: usize = 1 << 20;
const OVER_THE_LIMIT: &str = "(over the limit of distinct texts)";
/// For the texts of values that last. It holds those of a program that repeats itself, whose ids then stay short.
const LASTING_VALUE_BYTES: usize = 512 << 10;
/// About what a text costs beside its bytes.
const OVERHEAD_BYTES: usize = 64;
/// Set in the id of a passing text. The other bits count those texts, and wrap.
const PASSING: u32 = 1 << 31;

pub struct Symbols(RwLock<Tables>);

#[derive(Default)]
struct Tables {
    texts: Vec<Arc<str>>,
    text_ids: HashMap<Arc<str>, TextId>,
    lasting_value_bytes: usize,
    /// Those of this step, after those of the steps that the writer has yet to finish.
    passing: VecDeque<Arc<str>>,
    first_passing: u32,
    /// Only this step's.
    passing_ids: HashMap<Arc<str>, TextId>,
    frames: Vec<Frame>,
    frame_ids: HashMap<Frame, FrameId>,
}

impl Symbols {
    pub(crate) fn new() -> Self {
        let symbols = Self(RwLock::default());
        symbols.intern("");
        symbols
    }

    pub fn intern(&self, text: &str) -> TextId {
        let text = &text[..text.floor_char_boundary(MAX_TEXT_BYTES)];
        if let Some(&id) = self.0.read().text_ids.get(text) {
            return id;
        }
        self.0.write().add_lasting(text)
    }

    /// For a slot or a text among the values of a call that has begun. The id is good until that call's step ends.
    pub fn intern_for_step(&self, text: &str) -> TextId {
        let text = &text[..text.floor_char_boundary(MAX_TEXT_BYTES)];
        let tables = self.0.read();
        if let Some(&id) = tables.text_ids.get(text).or_else(|| tables.passing_ids.get(text)) {
            return id;
        }
        drop(tables);
        let mut tables = self.0.write();
        if tables.lasting_value_bytes < LASTING_VALUE_BYTES {
            tables.lasting_value_bytes += text.len() + OVERHEAD_BYTES;
            return tables.add_lasting(text);
        }
        tables.add_passing(text)
    }

    /// Returns how many texts the writer is to [`forget`](Self::forget) once it has written the step.
    pub(crate) fn end_step(&self) -> usize {
        std::mem::take(&mut self.0.write().passing_ids).len()
    }

    pub(crate) fn forget(&self, count: usize) {
        let mut tables = self.0.write();
        tables.passing.drain(..count);
        tables.first_passing = tables.first_passing.wrapping_add(count as u32);
    }

    /// A caller that is not an earlier frame is dropped, so stacks cannot loop.
    pub fn intern_frame(&self, mut frame: Frame) -> FrameId {
        let tables = &mut *self.0.write();
        if frame.caller.0 as usize > tables.frames.len() {
            frame.caller = FrameId(0);
        }
        *tables.frame_ids.entry(frame).or_insert_with(|| {
            tables.frames.push(frame);
            FrameId(tables.frames.len() as u32)
        })
    }

    pub(crate) fn text(&self, id: TextId) -> Arc<str> {
        let tables = self.0.read();
        let text = match id.0 & PASSING {
            0 => tables.texts.get(id.0 as usize),
            _ => tables.passing.get((id.0.wrapping_sub(tables.first_passing) & !PASSING) as usize),
        };
        text.cloned().unwrap_or_default()
    }

    pub(crate) fn frame(&self, id: FrameId) -> Option<Frame> {
        self.0.read().frames.get((id.0 as usize).checked_sub(1)?).copied()
    }
}

impl Tables {
    fn add_lasting(&mut self, text: &str) -> TextId {
        let text = if self.texts.len() < MAX_TEXTS { text } else { OVER_THE_LIMIT };
        *self.text_ids.entry(text.into()).or_insert_with_key(|text| {
            self.texts.push(text.clone());
            TextId(self.texts.len() as u32 - 1)
        })
    }

    fn add_passing(&mut self, text: &str) -> TextId {
        let text = if self.passing_ids.len() < MAX_TEXTS { text } else { OVER_THE_LIMIT };
        *self.passing_ids.entry(text.into()).or_insert_with_key(|text| {
            self.passing.push_back(text.clone());
            TextId(self.first_passing.wrapping_add(self.passing.len() as u32 - 1) | PASSING)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_steps_texts_are_kept_until_a_late_writer_has_read_them_and_no_longer() {
        let symbols = Symbols::new();
        symbols.0.write().first_passing = u32::MAX - 1000;
        let mut unwritten = VecDeque::new();
        for step in 0..2000 {
            let texts = [format!("{step:1000}"), format!("{:1000}", step + 1), format!("{step:1000}")];
            let ids = texts.each_ref().map(|text| symbols.intern_for_step(text));
            unwritten.push_back((texts, ids, symbols.end_step()));
            if step >= 3 {
                let (texts, ids, count) = unwritten.pop_front().unwrap();
                assert_eq!(ids.map(|id| symbols.text(id).to_string()), texts);
                symbols.forget(count);
            }
        }
        let tables = symbols.0.read();
        assert!(tables.texts.len() < 600 && tables.passing.len() == 6);
    }
}
