//! Reading tensortap's own format. Whatever precedes a cut or a corrupt entry is kept.

use std::fs::File;
use std::io::{BufReader, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use foldhash::HashMap;
use tensortap_format::entry::{self, CallId, Content, ContentId, Data, Entry, FrameId, Header, Location, TextId};
use tensortap_format::layout::{self, LOG_FILE, SegmentId};
use tensortap_format::log::{LogError, LogReader};
use tensortap_format::{Digest, TensorView};

use super::failures::Failures;
use super::folders::{keep_within, plain_file};
use super::limits::{MAX_DEPTH, MAX_FRAMES, MAX_NAME_BYTES, check_shape};
use super::packed;
use crate::model::{Call, CallIx, Datum, Frame, Numbers, Stack, Stored, StoredFile, Tensor, Text, Trace, Value};
use crate::{Error, Result};

type Log = LogReader<BufReader<Box<dyn Read>>>;

pub fn is_rank_folder(folder: &Path) -> bool {
    existing(&folder.join(LOG_FILE)).is_some()
}

/// Whether a file has the name of a payload segment, which means nothing without its log.
pub fn is_segment(name: &str) -> bool {
    let numbers = name.strip_prefix("tensors-").and_then(|rest| rest.strip_suffix(".safetensors")?.split_once('-'));
    numbers.is_some_and(|(step, number)| step.parse::<u64>().is_ok() && number.parse::<u32>().is_ok())
}

pub fn read_header(folder: &Path) -> Result<Header> {
    Ok(open(folder)?.1)
}

pub fn read(folder: &Path) -> Result<Trace> {
    let mut reader = Reader { folder: folder.into(), ..Reader::default() };
    let Some((path, is_packed)) = existing(&folder.join(LOG_FILE)) else {
        reader.trace.gaps.push(format!("{} has no {LOG_FILE}", folder.display()));
        return Ok(reader.trace);
    };
    let ending = match open(folder) {
        Ok((log, header)) => {
            reader.trace.header = header;
            reader.read_entries(log)
        }
        Err(Error::Log { cause: cause @ (LogError::Cut(_) | LogError::Corrupt { .. }), .. }) => Err(cause),
        Err(error) => return Err(error),
    };
    let trace = &mut reader.trace;
    reader.failures.report(trace);
    match ending {
        // The gap that closes a log says why its calls have no end.
        Ok(()) if reader.ends_in_gap => {}
        Ok(()) => {
            let running =
                trace.call_indices().rfind(|&call| trace[call].outcome.is_none() && trace[call].is_boundary());
            let name = running.map(|call| trace.record_name(call, tensortap_format::Section::Call));
            trace.gaps.extend(name.map(|name| format!("the step ended while {name} was running")));
        }
        Err(LogError::Cut(_)) if !is_packed => {
            trace.gaps.push("the step was never ended: the process was killed, or has not called step() yet".into());
        }
        Err(LogError::Corrupt { offset, .. }) if !is_packed && ends_in_reserved_space(&path) => {
            trace.gaps.push(format!("the step was never ended, and its log breaks off in the entry at byte {offset}"));
        }
        Err(cause) => trace.add_damage(Error::Log { path, cause }),
    }
    Ok(reader.trace)
}

/// A process that is killed, or is still writing, may leave half an entry there. A finished log ends in `End`.
fn ends_in_reserved_space(log: &Path) -> bool {
    let mut last = [1];
    let read = |file: File| file.read_exact_at(&mut last, file.metadata()?.len().saturating_sub(1));
    File::open(log).and_then(read).is_ok() && last == [0]
}

/// The file, packed or not, and which of the two it is.
fn existing(path: &Path) -> Option<(PathBuf, bool)> {
    [(layout::packed(path), true), (path.into(), false)].into_iter().find(|(path, _)| path.is_file())
}

fn open(folder: &Path) -> Result<(Log, Header)> {
    let (path, is_packed) = existing(&folder.join(LOG_FILE)).unwrap_or((folder.join(LOG_FILE), false));
    plain_file(folder, &path)?;
    let file = File::open(&path).map_err(Error::at(&path))?;
    let begin = || {
        let refused = |error: std::io::Error| LogError::Corrupt { offset: 0, cause: error.to_string() };
        let source: Box<dyn Read> =
            if is_packed { Box::new(packed::open_log(file).map_err(refused)?) } else { Box::new(file) };
        let mut log = LogReader::new(BufReader::with_capacity(64 << 10, source))?;
        match log.read_entry()? {
            Entry::Header(header) => Ok((log, *header)),
            _ => Err(LogError::NotALog),
        }
    };
    begin().map_err(|cause| Error::Log { path, cause })
}

#[derive(Default)]
struct Reader {
    folder: PathBuf,
    trace: Trace,
    texts: HashMap<TextId, Text>,
    /// What stands for a long text where it is a name.
    short_forms: HashMap<TextId, Text>,
    /// Each with its depth, as the calls are.
    stacks: HashMap<FrameId, (Stack, usize)>,
    /// Or why it is not read.
    contents: Vec<std::result::Result<Arc<Numbers>, Text>>,
    calls: HashMap<CallId, (CallIx, usize)>,
    payloads: HashMap<Digest, Location>,
    segments: HashMap<SegmentId, Option<Segment>>,
    failures: Failures,
    ends_in_gap: bool,
}

impl Reader {
    fn read_entries(&mut self, mut log: Log) -> std::result::Result<(), LogError> {
        loop {
            match log.read_entry()? {
                Entry::End => return Ok(()),
                entry => self.add(entry).ok_or_else(|| {
                    log.corrupt(&format!("an entry refers to something undefined, or calls nest over {MAX_DEPTH} deep"))
                })?,
            }
        }
    }

    fn add(&mut self, entry: Entry) -> Option<()> {
        self.ends_in_gap = matches!(entry, Entry::Gap(_));
        match entry {
            Entry::Header(_) | Entry::End => return None,
            Entry::Text(id, text) => {
                self.short_forms.extend(short_form(&text).map(|short| (id, short)));
                self.texts.insert(id, text.into());
            }
            Entry::Frame(id, frame) => {
                let (file, function, code) =
                    (self.name(frame.file)?, self.name(frame.function)?, self.name(frame.code)?);
                let own = Frame { file, line: frame.line, function, code, internal: frame.internal };
                let caller = self.stacks.get(&frame.caller).filter(|(_, depth)| *depth < MAX_FRAMES);
                let (caller, depth) = caller.cloned().unwrap_or_default();
                self.stacks.insert(id, (Stack::new(own, caller), depth + 1));
            }
            Entry::Content(content) => {
                let numbers = check_shape(&content.shape).map_err(Text::from);
                let numbers = numbers.map(|()| Arc::new(Numbers { stored: self.stored(&content), content }));
                self.contents.push(numbers);
            }
            Entry::Payload(digest, location) => _ = self.payloads.insert(digest, location),
            Entry::Call(call) => self.add_call(call)?,
            Entry::Values(call, values) => {
                let (call, _) = *self.calls.get(&call)?;
                for entry::Value { role, slot, data } in values {
                    self.trace.add_value(Value { call, role, slot: self.name(slot)?, datum: self.datum(data)? });
                }
            }
            Entry::Return(call, outcome) => {
                self.trace.calls[self.calls.get(&call)?.0.0 as usize].outcome = Some(outcome)
            }
            Entry::Fact(key, value) => _ = self.trace.facts.insert(key, value),
            Entry::Unseen(what) => self.trace.unseen.push(what),
            Entry::Gap(why) => self.trace.gaps.push(why),
        }
        Some(())
    }

    fn add_call(&mut self, call: entry::Call) -> Option<()> {
        let parent = self.calls.get(&call.parent).copied();
        let depth = Some(parent.map_or(0, |(_, depth)| depth + 1)).filter(|&depth| depth < MAX_DEPTH)?;
        let index = self.trace.add_call(Call {
            kind: call.kind,
            phase: call.phase,
            name: self.name(call.name)?,
            class: self.name(call.class)?,
            ordinal: call.ordinal,
            parent: parent.map(|(index, _)| index),
            origin: self.calls.get(&call.origin).map(|&(index, _)| index),
            stack: self.stack(call.stack),
            definition: self.stack(call.definition),
            compute: call.compute,
            recomputed: call.recomputed,
            selected: call.selected,
            ..Call::default()
        });
        self.calls.insert(call.id, (index, depth));
        Some(())
    }

    fn text(&self, id: TextId) -> Option<Text> {
        if id == TextId(0) { Some(Text::default()) } else { self.texts.get(&id).cloned() }
    }

    fn name(&self, id: TextId) -> Option<Text> {
        self.short_forms.get(&id).cloned().or_else(|| self.text(id))
    }

    fn stack(&self, id: FrameId) -> Stack {
        self.stacks.get(&id).map(|(stack, _)| stack.clone()).unwrap_or_default()
    }

    fn datum(&self, data: Data<ContentId>) -> Option<Datum> {
        Some(match data {
            Data::Tensor(content, traits) => match self.contents.get(content.0 as usize)?.clone() {
                Ok(numbers) => Datum::Tensor(Tensor {
                    numbers,
                    storage: traits.storage,
                    requires_grad: traits.requires_grad,
                    layout: self.name(traits.layout)?,
                }),
                Err(why) => Datum::Unreadable(why),
            },
            Data::Bool(value) => Datum::Bool(value),
            Data::Int(value) => Datum::Int(value),
            Data::Float(value) => Datum::Float(value),
            Data::Text(text) => Datum::Text(self.text(text)?),
            Data::Unreadable(why) => Datum::Unreadable(self.text(why)?),
        })
    }

    /// A payload with no location was never written, and the log has a gap that says why.
    fn stored(&mut self, content: &Content) -> Option<Stored> {
        let payload = content.payload?;
        let location = *self.payloads.get(&payload.digest)?;
        let segment = self.segments.entry(location.segment).or_insert_with(|| {
            open_segment(&self.folder, location.segment).inspect_err(|error| self.failures.add(error)).ok()
        });
        let segment = segment.as_mut()?;
        if segment.length.is_some_and(|length| location.offset.saturating_add(location.length) > length) {
            if !std::mem::replace(&mut segment.is_cut, true) {
                self.failures.add(Error::malformed(segment.file.path(), "it is cut short"));
            }
            return None;
        }
        let strides = payload.transposed.then(|| transposed_strides(content)).flatten();
        Some(Stored { file: segment.file.clone(), offset: location.offset, strides, digest: Some(payload.digest) })
    }
}

struct Segment {
    file: Arc<StoredFile>,
    /// If it can be known without unpacking.
    length: Option<u64>,
    is_cut: bool,
}

fn open_segment(folder: &Path, id: SegmentId) -> Result<Segment> {
    let path = folder.join(id.file_name());
    let (path, is_packed) = existing(&path).ok_or_else(|| Error::malformed(&path, "it is missing"))?;
    keep_within(folder, &path)?;
    let length = path.metadata().ok().filter(|_| !is_packed).map(|metadata| metadata.len());
    Ok(Segment { file: StoredFile::new(path, is_packed), length, is_cut: false })
}

/// A name is copied into each row that has it. The digest keeps two that begin alike apart.
fn short_form(text: &str) -> Option<Text> {
    let start = &text[..text.floor_char_boundary(MAX_NAME_BYTES)];
    (start.len() < text.len()).then(|| format!("{start}~{}", Digest::of_bytes(text.as_bytes())).into())
}

fn transposed_strides(content: &Content) -> Option<tensortap_format::Strides> {
    let mut stored_shape = content.shape.clone();
    stored_shape.last_chunk_mut::<2>()?.reverse();
    let mut strides = TensorView::row_major_strides(&stored_shape);
    strides.last_chunk_mut::<2>()?.reverse();
    Some(strides)
}
