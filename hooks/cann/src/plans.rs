//! Finding an operator's views again when it runs.
//!
//! An aclnn call has two phases. Its tensors can be seen whole only in the first, and its stream only in the second,
//! which may come much later on another thread. Nothing links the two but the name, the addresses and the order.

use std::collections::VecDeque;
use std::thread::ThreadId;

use tensortap_format::entry::Role;

use crate::seam::Record;
use crate::view::{Geometry, View};

const MAX_WAITING: usize = 1 << 16;
const MAX_PAST: usize = 4096;

#[derive(Clone, Default)]
pub struct Views {
    inputs: Vec<Option<View>>,
    outputs: Vec<Option<View>>,
}

struct Plan {
    serial: u64,
    thread: ThreadId,
    name: String,
    views: Views,
    /// What CANN called it when it ran. A repeatable executor runs again under the same label, at other addresses.
    label: Option<String>,
}

#[derive(Default)]
pub struct Plans {
    made: u64,
    /// Expected to run next, oldest first.
    waiting: VecDeque<Plan>,
    /// Those that ran, and those that a later one of their thread overtook, which were most likely abandoned.
    past: VecDeque<Plan>,
    ran_inline: bool,
    ran_from_queue: bool,
}

impl Views {
    pub fn of(&self, role: Role) -> &[Option<View>] {
        if role == Role::Input { &self.inputs } else { &self.outputs }
    }

    fn geometries(&self) -> impl Iterator<Item = Option<&Geometry>> {
        self.inputs.iter().chain(&self.outputs).map(|view| Some(&view.as_ref()?.geometry))
    }
}

impl Plan {
    fn takes(&self, name: &str, inputs: &[Record], agree: fn(&Record, &View) -> bool) -> bool {
        self.name == name
            && self.views.inputs.len() == inputs.len()
            && inputs.iter().zip(&self.views.inputs).all(|(record, view)| view.iter().all(|view| agree(record, view)))
    }
}

impl Plans {
    pub fn begin(&mut self, name: &str) {
        if self.waiting.len() == MAX_WAITING {
            self.retire(|index, _| index < MAX_PAST);
        }
        self.made += 1;
        let (thread, views) = (std::thread::current().id(), Views::default());
        self.waiting.push_back(Plan { serial: self.made, thread, name: name.into(), views, label: None });
    }

    pub fn add(&mut self, role: Role, views: Vec<Option<View>>) {
        let thread = std::thread::current().id();
        if let Some(plan) = self.waiting.iter_mut().rfind(|plan| plan.thread == thread) {
            if role == Role::Input { &mut plan.views.inputs } else { &mut plan.views.outputs }.extend(views);
        }
    }

    /// The views of the operator that is running with these inputs. There are none if they are in doubt.
    pub fn take(&mut self, name: &str, label: &str, inputs: &[Record]) -> Views {
        let Some(mut plan) = self.find(name, label, inputs) else { return Views::default() };
        if plan.label.replace(label.into()).is_none() {
            let is_inline = plan.thread == std::thread::current().id();
            (self.ran_inline, self.ran_from_queue) = (self.ran_inline || is_inline, self.ran_from_queue || !is_inline);
            if self.waiting.front().is_some_and(|first| first.serial < plan.serial) {
                self.retire(|_, other| other.thread == plan.thread && other.serial < plan.serial);
            }
        }
        let views = plan.views.clone();
        self.remember(plan);
        views
    }

    /// A stand-alone operator has no use for the plan of a wrapper around it, but has overtaken it.
    pub fn skip_one_of(&mut self, name: &str) {
        let wrapper = self.waiting.iter().position(|plan| plan.name == name);
        wrapper.and_then(|index| self.waiting.remove(index));
    }

    /// How many have been made so far.
    pub fn mark(&self) -> u64 {
        self.made
    }

    /// How many of those up to `mark` another thread has yet to run.
    pub fn queued(&self, mark: u64) -> usize {
        let may_have_queue = self.ran_from_queue || !self.ran_inline;
        if may_have_queue { self.waiting.partition_point(|plan| plan.serial <= mark) } else { 0 }
    }

    pub fn stop_expecting(&mut self, mark: u64) {
        self.retire(|_, plan| plan.serial <= mark);
    }

    fn find(&mut self, name: &str, label: &str, inputs: &[Record]) -> Option<Plan> {
        let is_here = |plan: &Plan| plan.label.is_none() && plan.takes(name, inputs, |record, view| record.is_at(view));
        let fits = |plan: &Plan| plan.takes(name, inputs, |record, view| record.fits(view));
        // An abandoned plan may describe a larger tensor that lay here before. But an operator may also reshape its
        // arguments' storage while it plans, so the address alone is the second choice.
        let is_exact = |plan: &Plan| is_here(plan) && fits(plan);
        if let Some(index) = self.waiting.iter().position(is_exact).or_else(|| self.waiting.iter().position(is_here)) {
            return self.waiting.remove(index);
        }
        let repeated = self.past.iter().rposition(|plan| plan.label.as_deref() == Some(label) && fits(plan));
        if let Some(index) = repeated.or_else(|| self.past.iter().position(is_exact)) {
            return self.past.remove(index);
        }
        // Its addresses were set after it was planned, as ATB does.
        let is_candidate = |plan: &Plan| plan.label.is_none() && fits(plan);
        let mut candidates = self.waiting.iter().chain(&self.past).filter(|plan| is_candidate(plan));
        let first = candidates.next()?;
        if !candidates.all(|other| other.views.geometries().eq(first.views.geometries())) {
            return None;
        }
        [&mut self.waiting, &mut self.past]
            .into_iter()
            .find_map(|plans| plans.remove(plans.iter().position(is_candidate)?))
    }

    fn retire(&mut self, is_retired: impl Fn(usize, &Plan) -> bool) {
        for (index, plan) in std::mem::take(&mut self.waiting).into_iter().enumerate() {
            if is_retired(index, &plan) { self.remember(plan) } else { self.waiting.push_back(plan) }
        }
    }

    fn remember(&mut self, plan: Plan) {
        if self.past.len() == MAX_PAST {
            self.past.pop_front();
        }
        self.past.push_back(plan);
    }
}
