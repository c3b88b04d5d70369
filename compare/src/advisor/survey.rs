//! What is kept of one rank's step, so that a thousand ranks fit into memory.

use tensortap_format::DType;
use tensortap_format::entry::{Phase, Role};
use tensortap_format::layout::RankFolder;

use super::UnitIx;
use super::exchange::Message;
use super::flips;
use super::place::{Places, Replica};
use super::sizes::{self, Baseline, Sample};
use super::spread::{self, Source};
use super::twins::{self, Dissent, Trial};
use crate::Result;
use crate::model::Trace;
use crate::read::Unit;

/// Smaller factors on the loss come from counting micro-batches or ranks.
const LEAST_LOSS_SCALE: f32 = 64.0;

pub struct Survey {
    pub unit: UnitIx,
    pub folder: RankFolder,
    pub world_size: u32,
    pub replica: Replica,
    pub sources: Vec<Source>,
    pub messages: Vec<Message>,
    pub flip: Option<Dissent>,
    pub gaps: Vec<String>,
    pub unseen: Vec<String>,
    pub tensors: usize,
    pub is_filtered: bool,
    pub uses_f16: bool,
    pub scales_loss: bool,
    /// msprobe sees neither DDP's communication nor, at L0, any other, nor the optimizer.
    pub has_blind_spots: bool,
}

/// What is compared across ranks as each unit is read, and then dropped.
pub struct Measurements {
    pub samples: Vec<Sample>,
    pub trials: Vec<Trial>,
}

impl Survey {
    /// With a baseline, the values that are far above it count as bad too.
    pub fn of(index: UnitIx, unit: &Unit, baseline: Option<&Baseline>, has_peers: bool) -> (Self, Measurements) {
        let trace = read(unit).unwrap_or_else(|error| Trace { gaps: vec![error.to_string()], ..Trace::default() });
        let (places, replica, seed) = (Places::of(&trace), Replica::of(&trace), first_gradient(&trace));
        let samples = sizes::samples(&trace, &places);
        let excesses = baseline.map(|baseline| baseline.excesses(&trace, replica, &samples, seed));
        let trials = if has_peers && baseline.is_none() { twins::trials(&trace, &places, replica) } else { Vec::new() };
        let mut messages = Message::all_of(&trace);
        let sources = spread::follow(&trace, &excesses.unwrap_or_default(), &mut messages);
        messages.iter_mut().for_each(|message| message.values = Default::default());

        let contents = || trace.values.iter().filter_map(|value| value.content());
        let uses_f16 = contents().any(|content| content.dtype == DType::F16);
        let survey = Self {
            unit: index,
            folder: unit.folder,
            world_size: trace.header.world_size,
            replica,
            sources,
            messages,
            flip: flips::find(index, &trace),
            tensors: contents().count(),
            is_filtered: trace.header.filtered,
            uses_f16,
            scales_loss: trace.facts.contains_key("loss_scaler") || (uses_f16 && seed >= LEAST_LOSS_SCALE),
            has_blind_spots: trace.is_msprobes(),
            gaps: trace.gaps,
            unseen: trace.unseen,
        };
        (survey, Measurements { samples, trials })
    }
}

/// Messages name their own end by the folder's rank, which a copied folder's header may not have.
pub fn read(unit: &Unit) -> Result<Trace> {
    let mut trace = unit.read()?;
    trace.header.rank = unit.folder.rank;
    Ok(trace)
}

/// The gradient of the loss, which is the loss scale if there is one. 1 if it was not recorded.
fn first_gradient(trace: &Trace) -> f32 {
    let gradients = trace.value_indices().filter(|&value| trace.phase_of(value) == Phase::Backward);
    let contents =
        gradients.filter(|&value| trace[value].role != Role::Input).filter_map(|value| trace[value].content());
    contents.take_while(|content| content.elements() == 1).filter_map(sizes::size_of).take(2).fold(1.0, f32::max)
}
