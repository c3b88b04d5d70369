//! Whether a step's ranks are compared one by one, as twins are, or joined into one model first.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Mutex;

use rayon::prelude::*;

use crate::Result;
use crate::align::layout::{self, Overrides};
use crate::align::{GOLDEN, TARGET};
use crate::model::Trace;
use crate::pairing::ranks_like;
use crate::read::{Dump, Unit};

/// Traces that were read to look at the layout, so that none is read twice.
#[derive(Default)]
pub struct ReadAhead(Mutex<BTreeMap<PathBuf, Trace>>);

impl ReadAhead {
    pub fn read(&self, unit: &Unit) -> Result<Trace> {
        let known = self.0.lock().expect("no holder panics").remove(&unit.path);
        known.map_or_else(|| unit.read(), Ok)
    }

    pub fn read_all(&self, units: &[Unit]) -> Result<Vec<Trace>> {
        units.par_iter().map(|unit| self.read(unit)).collect::<Vec<_>>().into_iter().collect()
    }
}

/// `first` is the first pair of units that would be compared.
pub fn is_needed(dumps: [&Dump; 2], first: [&Unit; 2], overrides: &Overrides, ahead: &ReadAhead) -> Result<bool> {
    let counts = [TARGET, GOLDEN].map(|side| ranks_like(dumps[side], std::slice::from_ref(first[side])).len());
    if counts == [1; 2] {
        return Ok(false);
    }
    if overrides.is_forced || overrides.is_given {
        return Ok(true);
    }
    let [Some(ours), Some(theirs)] = first.map(Unit::world_size) else { return Ok(false) };
    // Folders that are too few or too many for their run are not one whole model.
    if counts != [ours as usize, theirs as usize] {
        return Ok(false);
    }
    if ours != theirs {
        return Ok(true);
    }
    let (target, golden) = rayon::join(|| first[TARGET].read(), || first[GOLDEN].read());
    let traces = [target?, golden?];
    let differs =
        layout::differs_across_ranks(traces.each_ref()) || layout::differs_within_a_rank(traces.each_ref(), overrides);
    ahead.0.lock().expect("no holder panics").extend(first.map(|unit| unit.path.clone()).into_iter().zip(traces));
    Ok(differs)
}
