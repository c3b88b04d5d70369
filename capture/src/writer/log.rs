//! One step's record log. It defines each text, frame and content before its first use, so the step stands alone.

use std::io;
use std::path::Path;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use tensortap_format::entry::{CallId, Content, ContentId, Data, Entry, FrameId, Payload, TextId, Value};
use tensortap_format::{DType, Shape, layout, log};

use super::Values;
use super::budget::Budget;
use super::file::GrowingFile;
use crate::symbols::Symbols;

const BATCH_BYTES: usize = 32 << 10;
/// Keeps one entry far below the limit that readers accept.
const MAX_VALUES_PER_ENTRY: usize = 1 << 16;
/// A program that never ends its step must not fill memory. Forgetting only repeats some contents.
const MAX_REMEMBERED_CONTENTS: usize = 1 << 16;

/// The norm is there to make a collision of the hash still less likely.
type ContentKey = (u64, u64, DType, Shape, Option<Payload>);

pub struct StepLog {
    file: GrowingFile,
    symbols: Arc<Symbols>,
    batch: Vec<u8>,
    texts: HashSet<TextId>,
    frames: HashSet<FrameId>,
    contents: HashMap<ContentKey, ContentId>,
    content_count: u32,
}

/// Where a log can go on: just before its `End`.
#[derive(Clone, Copy)]
pub struct Bookmark {
    length: u64,
    content_count: u32,
}

impl StepLog {
    /// The header is written at once and outside the budget, so that even an empty step says what it is.
    pub fn create(folder: &Path, header: &Entry, symbols: Arc<Symbols>) -> io::Result<Self> {
        let mut file = GrowingFile::create(folder.join(layout::LOG_FILE))?;
        let mut batch = Vec::new();
        log::write_preamble(&mut batch);
        log::write_entry(header, &mut batch);
        file.append_entries(&batch)?;
        Ok(Self::new(file, symbols, 0))
    }

    /// Takes the `End` off an unpacked log. That needs no room, so a full disk cannot leave it looking whole.
    pub fn resume(folder: &Path, bookmark: Bookmark, symbols: Arc<Symbols>) -> io::Result<Self> {
        let file = GrowingFile::reopen(folder.join(layout::LOG_FILE), bookmark.length)?;
        Ok(Self::new(file, symbols, bookmark.content_count))
    }

    fn new(file: GrowingFile, symbols: Arc<Symbols>, content_count: u32) -> Self {
        let (texts, frames, contents) = Default::default();
        Self { file, symbols, batch: Vec::with_capacity(2 * BATCH_BYTES), texts, frames, contents, content_count }
    }

    /// Good only when everything added has been written.
    pub fn bookmark(&self) -> Bookmark {
        Bookmark { length: self.file.len(), content_count: self.content_count }
    }

    pub fn add(&mut self, entry: &Entry) {
        if let Entry::Call(call) = entry {
            self.define_text(call.name);
            self.define_text(call.class);
            self.define_stack(call.stack);
            self.define_stack(call.definition);
        }
        log::write_entry(entry, &mut self.batch);
    }

    pub fn add_values(&mut self, call: CallId, values: Values) {
        let mut values = values.into_iter().peekable();
        while values.peek().is_some() {
            let some = values.by_ref().take(MAX_VALUES_PER_ENTRY).map(|value| self.define_value(value)).collect();
            self.add(&Entry::Values(call, some));
        }
    }

    pub fn is_due(&self) -> bool {
        self.batch.len() >= BATCH_BYTES
    }

    pub fn write(&mut self, budget: &mut Budget) -> io::Result<()> {
        budget.spend_on_log(self.batch.len() as u64)?;
        self.file.append_entries(&self.batch)?;
        self.batch.clear();
        Ok(())
    }

    /// Drops what is unwritten, and ends the log with `last`, outside the budget.
    pub fn seal(mut self, last: &[Entry], pack: bool, budget: &mut Budget) -> io::Result<()> {
        self.batch.clear();
        last.iter().for_each(|entry| log::write_entry(entry, &mut self.batch));
        let ended = self.file.append_entries(&self.batch);
        let length = self.file.len();
        let finished = self.file.finish(length)?;
        if pack {
            budget.pack(finished);
        }
        ended
    }

    fn define_value(&mut self, Value { role, slot, data }: Value<Arc<Content>>) -> Value<ContentId> {
        self.define_text(slot);
        match data {
            Data::Tensor(_, traits) => self.define_text(traits.layout),
            Data::Text(text) | Data::Unreadable(text) => self.define_text(text),
            _ => {}
        }
        Value { role, slot, data: data.map_content(|content| self.define_content(content)) }
    }

    fn define_content(&mut self, content: Arc<Content>) -> ContentId {
        let summary = &content.summary;
        let key = summary
            .hash
            .map(|hash| (hash, summary.norm.to_bits(), content.dtype, content.shape.clone(), content.payload));
        if let Some(&id) = key.as_ref().and_then(|key| self.contents.get(key)) {
            return id;
        }
        if self.contents.len() == MAX_REMEMBERED_CONTENTS {
            self.contents.clear();
        }
        let id = ContentId(self.content_count);
        self.content_count += 1;
        self.contents.extend(key.map(|key| (key, id)));
        self.add(&Entry::Content(Arc::unwrap_or_clone(content)));
        id
    }

    fn define_text(&mut self, id: TextId) {
        if id != TextId(0) && self.texts.insert(id) {
            self.add(&Entry::Text(id, self.symbols.text(id).to_string()));
        }
    }

    fn define_stack(&mut self, mut id: FrameId) {
        let mut undefined = Vec::new();
        while self.frames.insert(id)
            && let Some(frame) = self.symbols.frame(id)
        {
            undefined.push((id, frame));
            id = frame.caller;
        }
        for (id, frame) in undefined.into_iter().rev() {
            [frame.file, frame.function, frame.code].into_iter().for_each(|text| self.define_text(text));
            self.add(&Entry::Frame(id, frame));
        }
    }
}
