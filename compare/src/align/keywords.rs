//! One program may pass or return by position what the other does by name.

use std::collections::BTreeMap;

use tensortap_format::entry::Role;

use super::{GOLDEN, Partners, TARGET};
use crate::model::{CallIx, Trace, ValueIx};

/// Pairs a call's lone tensors where their shapes leave no doubt. Results keep their order, and arguments need not.
pub fn pair(traces: [&Trace; 2], calls: &Partners<CallIx>, values: &mut Partners<ValueIx>) {
    for call in traces[TARGET].call_indices().filter(|&call| traces[TARGET][call].is_boundary()) {
        let Some(partner) = calls.of(TARGET, call) else { continue };
        let mut alike = BTreeMap::<_, [Vec<ValueIx>; 2]>::new();
        for (side, call) in [(TARGET, call), (GOLDEN, partner)] {
            for &value in traces[side][call].values.iter().filter(|&&value| values.of(side, value).is_none()) {
                let item = &traces[side][value];
                let is_passed = matches!(item.role, Role::Input | Role::Output | Role::GradInput | Role::GradOutput);
                let Some(content) = item.content().filter(|_| is_passed) else { continue };
                // True for the target's positions and the golden run's names, and false the other way round.
                let direction = item.slot.split('.').all(|part| part.parse::<u32>().is_ok()) == (side == TARGET);
                alike.entry((item.role as u8, direction, item.is_float(), &content.shape)).or_default()[side]
                    .push(value);
            }
        }
        for ((role, ..), [targets, goldens]) in alike {
            if targets.len() == goldens.len() && (targets.len() == 1 || role == Role::Output as u8) {
                targets.into_iter().zip(goldens).for_each(|(target, golden)| values.join(target, golden));
            }
        }
    }
}
