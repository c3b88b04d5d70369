//! The error that is known to be harmless so far, as it bears on each place.
//!
//! The worst error so far would be the simplest measure, but one ill-conditioned tensor would then blind
//! the rest of the step. So a place inherits from what its maker was given, from the same place in
//! earlier layers, and from the usual error of the last few tensors.

use std::collections::VecDeque;

use foldhash::HashMap;
use tensortap_format::DType;
use tensortap_format::entry::{Phase, Role};

use super::blame::Maker;
use super::weights::quantile;
use crate::model::{CallIx, Trace, ValueIx};

const RECENT_TENSORS: usize = 32;
/// A few huge elements can hide the error of all others, until a norm layer brings it out again.
const USUAL_QUANTILE: f64 = 0.75;

#[derive(Default)]
pub struct Levels {
    /// For each call, the worst that its own code has been given, in forward and in backward.
    given: HashMap<(Option<CallIx>, bool), f64>,
    peers: HashMap<(String, Role), f64>,
    recent: VecDeque<f64>,
    usual: f64,
    fault: f64,
}

impl Levels {
    pub fn incoming(&self, trace: &Trace, value: ValueIx, maker: Maker) -> f64 {
        let peers = self.peers.get(&peer_key(trace, value)).copied().unwrap_or(0.0);
        let in_backward = if maker.phase == Phase::Forward { 0.0 } else { self.given(maker.call, Phase::Backward) };
        // An int8 input has no error of its own to show, and stands for floats that the code around it was given.
        let quantised = maker.call.filter(|&call| trace[call].compute == Some(DType::I8));
        let around = quantised
            .and_then(|call| trace[call].parent)
            .map_or(0.0, |parent| self.given(Some(parent), Phase::Forward));
        self.given(maker.call, Phase::Forward).max(around).max(in_backward).max(peers).max(self.usual).max(self.fault)
    }

    pub fn given(&self, call: Option<CallIx>, phase: Phase) -> f64 {
        self.given.get(&(call, phase == Phase::Forward)).copied().unwrap_or(0.0)
    }

    pub fn usual(&self) -> f64 {
        self.usual
    }

    /// The worst error of the faults that the step has shown so far. A few huge elements may hide it for a while, so
    /// it explains an error of its size anywhere later.
    pub fn fault(&self) -> f64 {
        self.fault
    }

    pub fn add_fault(&mut self, error: f64) {
        self.fault = self.fault.max(error);
    }

    /// Each time that numbers are handed to a call's own code.
    pub fn give(&mut self, receiver: Option<CallIx>, phase: Phase, error: f64) {
        let given = self.given.entry((receiver, phase == Phase::Forward)).or_default();
        *given = given.max(error);
    }

    /// Once for each tensor that was computed.
    pub fn observe(&mut self, trace: &Trace, value: ValueIx, error: f64) {
        let peers = self.peers.entry(peer_key(trace, value)).or_default();
        *peers = peers.max(error);
        if self.recent.len() == RECENT_TENSORS {
            self.recent.pop_front();
        }
        self.recent.push_back(error);
        self.usual = quantile(&mut Vec::from_iter(self.recent.iter().copied()), USUAL_QUANTILE);
    }
}

fn peer_key(trace: &Trace, value: ValueIx) -> (String, Role) {
    let item = &trace[value];
    let mut key: String = trace[item.call].name.chars().filter(|c| !c.is_ascii_digit()).collect();
    key.extend([&*trace[item.call].class, &*item.slot]);
    (key, item.role)
}
