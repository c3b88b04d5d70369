//! What is kept of one rank's step, so that a thousand ranks fit into memory.

use tensortap_format::layout::RankFolder;

use super::UnitIx;
use super::exchange::Message;
use super::flips;
use super::place::{Places, Replica};
use super::sizes::{self, Baseline, Sample};
use super::spread::{self, Source};
use super::twins::{self, Dissent, Trial};
use crate::Result;
use crate::metrics::loss_scale;
use crate::model::{Flow, Trace};
use crate::read::Unit;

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
        let (places, replica) = (Places::of(&trace), Replica::of(&trace));
        let (seed, first_reads) = (loss_scale::first_gradient(&trace) as f32, Flow::of(&trace).first_reads(&trace));
        let samples = sizes::samples(&trace, &places);
        let excesses = baseline.map(|baseline| baseline.excesses(&trace, replica, &samples, seed));
        let trials = if has_peers && baseline.is_none() {
            twins::trials(&trace, &places, replica, &first_reads)
        } else {
            Vec::new()
        };
        let mut messages = Message::all_of(&trace);
        let sources = spread::follow(&trace, &excesses.unwrap_or_default(), &mut messages);
        messages.iter_mut().for_each(|message| message.values = Default::default());

        let survey = Self {
            unit: index,
            folder: unit.folder,
            world_size: trace.header.world_size,
            replica,
            sources,
            messages,
            flip: flips::find(index, &trace, &first_reads),
            tensors: trace.values.iter().filter_map(|value| value.content()).count(),
            is_filtered: trace.header.filtered,
            uses_f16: loss_scale::uses_f16(&trace),
            scales_loss: loss_scale::is_used(&trace),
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
