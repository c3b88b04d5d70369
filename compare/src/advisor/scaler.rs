//! A loss scaler lets gradients overflow on purpose, and skips the update when they do.

use tensortap_format::entry::Phase;

use super::confidence::Doubt;
use super::spread::{Entrance, Harm};
use super::suspects::{Dismissals, Excuse, StepSuspects, Suspect, dismiss};

/// After a good step, a scaler needs to halve its scale once or twice.
const TOO_MANY_SKIPS: usize = 3;
/// From its first scale, it may take this many halvings to find one that fits.
const SKIPS_AT_THE_START: usize = 16;

/// Dismisses the overflows of skipped steps, unless the scaler never recovers. Says so if it is too early to tell.
pub fn dismiss_skipped(steps: &mut [StepSuspects], dismissals: &mut Dismissals) -> Option<String> {
    let scaled = scaled(steps);
    let skipped: Vec<_> = scaled.iter().copied().filter(|&position| is_skipped(steps, position)).collect();
    let last_run = scaled.iter().rev().zip(skipped.iter().rev()).take_while(|(a, b)| a == b).count();
    let never_recovers = last_run >= TOO_MANY_SKIPS || (last_run > 1 && last_run == steps.len());
    let is_at_the_start =
        last_run == steps.len() && steps.last().is_some_and(|last| last.step.0 < SKIPS_AT_THE_START as u64);
    // The last step has the lowest scale, so what is bad there is least likely to be the scale's doing.
    let lasting = skipped
        .last()
        .filter(|_| never_recovers)
        .and_then(|&last| steps[last].suspects.iter().find(|suspect| is_overflow(suspect))?.source.as_ref());
    let is_too_early = is_at_the_start && lasting.is_some_and(|source| source.is_near_f16s_end);
    let lasting = lasting.filter(|_| !is_too_early).map(|source| source.code);
    for (nth, &position) in skipped.iter().enumerate() {
        let is_in_last_run = nth + last_run >= skipped.len();
        steps[position].suspects.retain_mut(|suspect| {
            if is_in_last_run && suspect.source.as_ref().is_some_and(|source| Some(source.code) == lasting) {
                suspect.skipped_steps = last_run;
                suspect.doubts.extend(is_at_the_start.then_some(Doubt::ScaleMayStillFall));
            } else if is_overflow(suspect) {
                dismiss(dismissals, Excuse::SkippedByScaler, position as u64, suspect.at);
                return false;
            }
            true
        });
    }
    is_too_early.then(|| {
        format!(
            "a step that the loss scaler did not skip: all {last_run} overflow, as a run's first steps do while the \
             scale falls. Record later steps too"
        )
    })
}

/// Without a record of the scaler, its sign is weights that stand still for a step, though they move in others.
fn scaled(steps: &[StepSuspects]) -> Vec<usize> {
    let stands_still = |position: usize| steps.get(position + 1).map(|next| next.weights == steps[position].weights);
    let some_step_moves = (0..steps.len()).any(|position| stands_still(position) == Some(false));
    let is_scaled = |&position: &usize| {
        steps[position].scales_loss
            || (steps[position].uses_f16 && stands_still(position) == Some(true) && some_step_moves)
    };
    (0..steps.len()).filter(is_scaled).collect()
}

fn is_skipped(steps: &[StepSuspects], position: usize) -> bool {
    let is_a_bad_weight = |suspect: &Suspect| suspect.is_non_finite() && suspect.bad_weights.is_some();
    let spoils_the_next = steps.get(position + 1).is_some_and(|next| next.suspects.iter().any(is_a_bad_weight));
    !spoils_the_next && steps[position].suspects.iter().any(is_overflow)
}

fn is_overflow(suspect: &Suspect) -> bool {
    let is_in_backward = suspect
        .source
        .as_ref()
        .is_some_and(|source| source.phase != Phase::Forward && source.entrance != Entrance::Weight);
    is_in_backward
        && suspect.is_non_finite()
        && ![Harm::Loss, Harm::Output, Harm::Weight].into_iter().any(|harm| suspect.does(harm))
}
