//! The writer thread's loop, and what it does when a write fails.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use crossbeam_channel::TryRecvError;
use foldhash::HashMap;
use tensortap_format::Digest;
use tensortap_format::entry::{Entry, Header, Location, Step};
use tensortap_format::layout::SegmentId;

use super::budget::{Budget, Spent};
use super::log::{Bookmark, StepLog};
use super::store::{Inheritance, PayloadStore};
use super::{Message, Troubles, block_signals};
use crate::claim::Claim;
use crate::config::Config;
use crate::course::Course;
use crate::queue::Consumer;
use crate::symbols::Symbols;

type Stored = io::Result<Option<(Digest, Location)>>;

/// A server never says that a token is over, and is usually killed. So after this many idle naps the token's
/// files are made whole. If more comes, they are opened again.
const NAPS_BEFORE_ENDING_A_TOKEN: u32 = 10;

/// A token that was ended and can be added to. One is kept for each token of the run, so it is small.
#[derive(Clone, Copy)]
struct Resumable {
    next_segment: u32,
    log: Bookmark,
}

pub struct Files {
    course: Course,
    symbols: Arc<Symbols>,
    troubles: Arc<Troubles>,
    compress: bool,
    budget: Budget,
    step: Step,
    /// A step gets its folder with its first record, so a last `step()` leaves no empty one.
    announced: Option<(Box<Header>, Arc<Claim>)>,
    /// Whether the announced step is yet to be opened.
    is_pending: bool,
    /// `None` for a token that a failure ended. Its log says that the rest is missing.
    ended_tokens: HashMap<Step, Option<Resumable>>,
    open: Option<(StepLog, PayloadStore)>,
    inheritance: Inheritance,
    /// Each kind of failure is logged once.
    told: Vec<String>,
}

impl Files {
    pub fn new(config: &Config, course: &Course, symbols: Arc<Symbols>, troubles: Arc<Troubles>) -> Self {
        Self {
            course: course.clone(),
            symbols,
            troubles,
            compress: config.compress_tensors,
            budget: Budget::new(config.max_bytes),
            step: Step(0),
            announced: None,
            is_pending: false,
            ended_tokens: HashMap::default(),
            open: None,
            inheritance: Inheritance::default(),
            told: Vec::new(),
        }
    }

    pub fn serve(mut self, queue: Consumer<Message>) {
        block_signals();
        let mut naps = 0;
        loop {
            let message = match queue.try_receive() {
                Ok(message) => Some(message),
                Err(TryRecvError::Empty) if self.open.is_some() => {
                    self.write_log();
                    if naps == NAPS_BEFORE_ENDING_A_TOKEN {
                        self.end_idle_token();
                    }
                    naps = naps.saturating_add(1);
                    queue.nap();
                    continue;
                }
                Err(_) => queue.receive(),
            };
            naps = 0;
            match message {
                None | Some(Message::Exit) => return,
                Some(message) => self.handle(message, &queue),
            }
            if self.open.as_ref().is_some_and(|(log, _)| log.is_due()) {
                self.write_log();
            }
        }
    }

    fn handle(&mut self, message: Message, queue: &Consumer<Message>) {
        if !matches!(message, Message::BeginStep(..) | Message::EndStep(_) | Message::Flush(_))
            && std::mem::take(&mut self.is_pending)
            && let Some((header, claim)) = self.announced.clone()
        {
            self.begin_step(header, &claim);
        }
        match message {
            Message::BeginStep(header, claim) => (self.announced, self.is_pending) = (Some((header, claim)), true),
            Message::Entry(entry) => self.add(&entry),
            Message::Values(call, values, outcome) => {
                if let Some((log, _)) = &mut self.open {
                    log.add_values(call, values);
                    outcome.inspect(|&outcome| log.add(&Entry::Return(call, outcome)));
                }
            }
            Message::BeginPayload(head) => self.store(|store, budget| store.begin(head, budget)),
            Message::PayloadBytes(bytes) => {
                self.store(|store, _| store.append(&bytes));
                queue.release(bytes.len());
            }
            Message::LinkPayload(digest) => self.store(|store, budget| store.link(digest, budget)),
            Message::EndStep(texts) => {
                self.symbols.forget(texts);
                self.announced = None;
                self.write_log();
                self.end_step(None);
            }
            Message::Flush(_done) => self.write_log(),
            Message::Exit => {}
        }
    }

    fn begin_step(&mut self, header: Box<Header>, claim: &Claim) {
        if std::mem::replace(&mut self.step, header.step) != header.step || self.course.tokens().is_none() {
            self.inheritance.age(self.course.weight_memory());
        }
        if self.troubles.out_of_budget.load(Ordering::Relaxed) {
            return;
        }
        let opened = self.open_files(header, claim);
        self.open = opened.inspect_err(|error| self.tell(&format!("nothing could be written: {error}"))).ok();
        self.troubles.lost_payloads.fetch_or(self.open.is_none(), Ordering::Relaxed);
        // Producers may have run ahead into this step while payloads were refused, so a refusal lasts.
        if !self.takes_payloads() {
            self.add(&Entry::Gap("tensors were not stored, after a failure in an earlier step".into()));
        }
    }

    fn open_files(&mut self, header: Box<Header>, claim: &Claim) -> io::Result<(StepLog, PayloadStore)> {
        let symbols = self.symbols.clone();
        let earlier = self.course.tokens().and_then(|_| self.ended_tokens.insert(self.step, None));
        let folder = claim.step_folder(self.step);
        let (log, number) = match earlier {
            Some(None) => return Err(io::Error::other("an earlier failure closed its files")),
            Some(Some(token)) if folder.exists() => (StepLog::resume(&folder, token.log, symbols)?, token.next_segment),
            earlier => {
                claim.create_step(self.step)?;
                let mut log = StepLog::create(&folder, &Entry::Header(header), symbols)?;
                let removed = earlier.flatten().map(|token| token.next_segment);
                removed.inspect(|_| log.add(&Entry::Gap("its first part was removed while the program ran".into())));
                (log, removed.unwrap_or(0))
            }
        };
        let first_segment = SegmentId { step: self.step, number };
        Ok((log, PayloadStore::new(folder, first_segment, self.compress, std::mem::take(&mut self.inheritance))))
    }

    fn end_idle_token(&mut self) {
        if self.course.tokens().is_some() && self.open.as_ref().is_some_and(|(_, store)| store.is_between_payloads()) {
            self.end_step(None);
            self.is_pending = true;
        }
    }

    fn add(&mut self, entry: &Entry) {
        if let Entry::Gap(why) = entry {
            self.tell(why);
        }
        if let Some((log, _)) = &mut self.open {
            log.add(entry);
        }
    }

    fn takes_payloads(&self) -> bool {
        !self.troubles.refusing_payloads.load(Ordering::Relaxed)
    }

    fn store(&mut self, work: impl FnOnce(&mut PayloadStore, &mut Budget) -> Stored) {
        let takes_payloads = self.takes_payloads();
        let Some((log, store)) = self.open.as_mut().filter(|_| takes_payloads) else { return };
        match work(store, &mut self.budget) {
            Ok(Some((digest, location))) => log.add(&Entry::Payload(digest, location)),
            Ok(None) => {}
            Err(error) => {
                self.troubles.refusing_payloads.store(true, Ordering::Relaxed);
                self.add(&Entry::Gap(format!("tensors are no longer stored, only their statistics: {error}")));
            }
        }
    }

    fn write_log(&mut self) {
        let Some(Err(error)) = self.open.as_mut().map(|(log, _)| log.write(&mut self.budget)) else { return };
        let spent = error.get_ref().is_some_and(|cause| cause.is::<Spent>());
        self.troubles.out_of_budget.store(spent, Ordering::Relaxed);
        self.troubles.lost_payloads.store(true, Ordering::Relaxed);
        let rest = if spent { "the rest of this step and all later steps are" } else { "the rest of this step is" };
        self.end_step(Some(format!("{rest} missing: {error}")));
    }

    fn end_step(&mut self, gap: Option<String>) {
        let Some((log, store)) = self.open.take() else { return };
        let resumable = Resumable { next_segment: store.next_segment(), log: log.bookmark() };
        let (inheritance, sealed) = store.finish(&mut self.budget);
        self.inheritance = inheritance;
        let gap = gap.or(sealed.err().map(|error| format!("a file of tensors could not be finished: {error}")));
        gap.iter().for_each(|why| self.tell(why));
        let is_token = self.course.tokens().is_some();
        if is_token && gap.is_none() {
            self.ended_tokens.insert(self.step, Some(resumable));
        }
        let last: Vec<_> = gap.map(Entry::Gap).into_iter().chain([Entry::End]).collect();
        if let Err(error) = log.seal(&last, !is_token, &mut self.budget) {
            self.tell(&format!("its log could not be finished: {error}"));
        }
    }

    fn tell(&mut self, problem: &str) {
        if self.told.len() < 16 && !self.told.iter().any(|told| told == problem) {
            tracing::warn!("step {} is incomplete: {problem}", self.step);
            self.told.push(problem.into());
        }
    }
}
