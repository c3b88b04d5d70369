//! Texts and stack frames, interned once so that each event carries only numbers.

use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::RwLock;
use tensortap_format::entry::{Frame, FrameId, TextId};

/// Texts are names and short arguments. The limits keep a program that passes prose from filling memory.
const MAX_TEXT_BYTES: usize = 4096;
const MAX_TEXTS: usize = 1 << 20;

pub struct Symbols(RwLock<Tables>);

#[derive(Default)]
struct Tables {
    texts: Vec<Arc<str>>,
    text_ids: HashMap<Arc<str>, TextId>,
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
        let tables = &mut *self.0.write();
        let text = if tables.texts.len() < MAX_TEXTS { text } else { "(over the limit of distinct texts)" };
        *tables.text_ids.entry(text.into()).or_insert_with_key(|text| {
            tables.texts.push(text.clone());
            TextId(tables.texts.len() as u32 - 1)
        })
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
        self.0.read().texts.get(id.0 as usize).cloned().unwrap_or_default()
    }

    pub(crate) fn frame(&self, id: FrameId) -> Option<Frame> {
        self.0.read().frames.get((id.0 as usize).checked_sub(1)?).copied()
    }
}
