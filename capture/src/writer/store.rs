//! The payloads of a step: which segment each goes into, and which can be linked from earlier steps.

use std::io;
use std::path::PathBuf;

use foldhash::{HashMap, HashSet};
use tensortap_format::Digest;
use tensortap_format::entry::Location;
use tensortap_format::layout::SegmentId;

use super::budget::Budget;
use super::file::FinishedFile;
use super::segment::{Segment, line_bytes_at_most};
use super::{Lifetime, PayloadHead};

const FIRST_HEADER_ROOM: usize = 16 << 10;
const MAX_HEADER_ROOM: usize = 8 << 20;

/// What one step hands on to the next.
#[derive(Default)]
pub struct Inheritance {
    /// With how many steps ago each was last met.
    locations: HashMap<Digest, (Location, u32)>,
    files: HashMap<SegmentId, FinishedFile>,
    /// For each lifetime. Steps are alike, so from the second on one segment of each is enough.
    header_bytes: [usize; 3],
}

impl Inheritance {
    /// Begins another step, and forgets the weights that none of the last `memory` steps met.
    pub fn age(&mut self, memory: u32) {
        self.locations.values_mut().for_each(|(_, age)| *age += 1);
        self.locations.retain(|_, (_, age)| *age <= memory);
        let needed: HashSet<_> = self.locations.values().map(|(location, _)| location.segment).collect();
        self.files.retain(|id, _| needed.contains(id));
    }
}

pub struct PayloadStore {
    folder: PathBuf,
    next_id: SegmentId,
    compress: bool,
    open: [Option<Segment>; 3],
    /// The payload whose bytes are arriving, and how many are still to come.
    arriving: Option<(PayloadHead, usize)>,
    inherited: Inheritance,
    linked: HashSet<SegmentId>,
    header_bytes: [usize; 3],
}

impl PayloadStore {
    /// Its segments are numbered from `first` on.
    pub fn new(folder: PathBuf, first: SegmentId, compress: bool, inherited: Inheritance) -> Self {
        let step = first.step;
        // A step number may be used twice, and a linked segment keeps its name.
        let number =
            inherited.files.keys().filter(|id| id.step == step).map(|id| id.number + 1).fold(first.number, u32::max);
        Self {
            folder,
            next_id: SegmentId { step, number },
            compress,
            open: [None, None, None],
            arriving: None,
            inherited,
            linked: HashSet::default(),
            header_bytes: [0; 3],
        }
    }

    pub fn next_segment(&self) -> u32 {
        self.next_id.number
    }

    pub fn is_between_payloads(&self) -> bool {
        self.arriving.is_none()
    }

    /// Like [`append`](Self::append), it returns a payload's place once that payload is whole.
    pub fn begin(&mut self, head: PayloadHead, budget: &mut Budget) -> io::Result<Option<(Digest, Location)>> {
        let group = head.lifetime as usize;
        budget.spend_on_payload(head.length as u64)?;
        if self.open[group].as_ref().is_none_or(|segment| !segment.has_room_for(&head)) {
            self.seal(group, budget)?;
            let expected = (self.inherited.header_bytes[group] * 5 / 4).max(self.header_bytes[group] * 8);
            let room =
                expected.clamp(FIRST_HEADER_ROOM, MAX_HEADER_ROOM).max(line_bytes_at_most(&head)).next_multiple_of(64)
                    + 56;
            budget.spend_on_payload(room as u64)?;
            let id = self.next_id;
            self.next_id.number += 1;
            self.open[group] = Some(Segment::create(&self.folder, id, room)?);
        }
        let length = head.length;
        self.arriving = Some((head, length));
        self.append(&[])
    }

    pub fn append(&mut self, bytes: &[u8]) -> io::Result<Option<(Digest, Location)>> {
        let Some((head, remaining)) = self.arriving.take() else { return Ok(None) };
        let segment = self.open[head.lifetime as usize].as_mut().expect("begin opened the segment");
        segment.append(bytes)?;
        if remaining > bytes.len() {
            self.arriving = Some((head, remaining - bytes.len()));
            return Ok(None);
        }
        let location = segment.commit(&head);
        if head.lifetime != Lifetime::Step {
            self.inherited.locations.insert(head.digest, (location, 0));
        }
        Ok(Some((head.digest, location)))
    }

    pub fn link(&mut self, digest: Digest, budget: &mut Budget) -> io::Result<Option<(Digest, Location)>> {
        let lost = || io::Error::other("an earlier step could not store a weight that this one shares");
        let (location, age) = self.inherited.locations.get_mut(&digest).ok_or_else(lost)?;
        *age = 0;
        if self.linked.insert(location.segment) {
            let file = self.inherited.files.get_mut(&location.segment).ok_or_else(lost)?;
            budget.spend_on_payload(file.share_into(&self.folder)?)?;
        }
        Ok(Some((digest, *location)))
    }

    pub fn finish(mut self, budget: &mut Budget) -> (Inheritance, io::Result<()>) {
        let sealed = [0, 1, 2].map(|group| self.seal(group, budget)).into_iter().collect();
        (Inheritance { header_bytes: self.header_bytes, ..self.inherited }, sealed)
    }

    fn seal(&mut self, group: usize, budget: &mut Budget) -> io::Result<()> {
        let Some(segment) = self.open[group].take() else { return Ok(()) };
        let id = segment.id();
        self.header_bytes[group] += segment.header_bytes();
        let mut file = segment.seal()?;
        if self.compress {
            file = budget.pack(file);
        }
        if group != Lifetime::Step as usize {
            self.inherited.files.insert(id, file);
        }
        Ok(())
    }
}
