//! Making an ATB model comparable with another, quantised or not, or with its PyTorch original.
//!
//! `schedule` pairs the forward passes of two dumps. Each pair is then cut out by `passes`, and its operations are
//! paired by `operations` or `torch`, and their tensors by `tensors`.

mod fused;
mod layers;
mod operations;
mod partial;
mod passes;
mod schedule;
mod tensors;
mod torch;
mod type_mapping;

use super::comparable::{Comparable, Pairs};
use super::{GOLDEN, TARGET};

use crate::read::atb::is_atb;
pub use layers::{is_head, layers, position};
pub use passes::{Passes, is_prefill};
pub use schedule::{Schedule, Scheduled};
pub use type_mapping::TypeMapping;

/// One pass of each trace, by its number there. At least one of the traces is an ATB model's.
pub fn comparable(traces: [&Passes; 2], passes: [usize; 2], types: &TypeMapping) -> Comparable {
    let mut traces = [TARGET, GOLDEN].map(|side| traces[side].cut_out(passes[side]));
    let mut pairs = Pairs::default();
    match traces.each_ref().map(is_atb) {
        [true, true] => operations::pair(traces.each_ref(), &mut pairs),
        [true, false] => torch::pair(&mut traces, types, &mut pairs),
        [false, _] => {
            traces.reverse();
            torch::pair(&mut traces, types, &mut pairs);
            traces.reverse();
            pairs.calls.iter_mut().for_each(|pair| pair.reverse());
            pairs.values.iter_mut().for_each(|pair| pair.reverse());
            pairs.excused.reverse();
        }
    }
    partial::leave_out(traces.each_ref(), &mut pairs);
    pairs.values.iter().for_each(|&pair| tensors::make_alike(&mut traces, pair));
    Comparable { traces, pairs: Some(pairs) }
}
