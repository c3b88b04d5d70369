//! A verl collector's root, whose stages are dumps of their own that run in turn within each step.

use super::{Advice, MAX_LISTED, examine};
use crate::Result;
use crate::read::collector::Root;

pub fn advise(root: Root) -> Result<Advice> {
    let mut whole = Advice { missing: root.manifest.gaps, ..Advice::default() };
    if root.stages.is_empty() {
        whole.missing.push("the collector recorded no layers, and key data is not examined".into());
    }
    let mut examinations = root.stages.values().map(examine).collect::<Result<Vec<_>>>()?;
    // Stages hand each other weights and samples, which no record follows.
    let mut in_order = Vec::new();
    for ((stage, dump), examination) in root.stages.iter().zip(&mut examinations) {
        in_order
            .extend(examination.suspects.iter_mut().map(|own| (dump.units[own.at.unit.0 as usize].step, stage, own)));
    }
    in_order.sort_by_key(|&(step, stage, _)| (step, stage));
    for position in 0..in_order.len() {
        let (earlier, rest) = in_order.split_at_mut(position);
        let (_, stage, suspect) = &mut rest[0];
        suspect.follow(earlier.iter().filter(|(_, other, _)| other != stage).map(|(.., other)| &**other));
    }

    for ((stage, dump), examination) in root.stages.iter().zip(examinations) {
        let (mut advice, name) = (Advice::of(dump, examination)?, stage.name());
        let findings = advice.findings.iter_mut().map(|finding| &mut finding.spot);
        findings.chain(advice.dismissed.iter_mut().map(|one| &mut one.spot)).for_each(|spot| spot.stage = Some(name));
        whole.findings.extend(advice.findings);
        whole.dismissed.extend(advice.dismissed);
        whole.missing.extend(advice.missing.iter().map(|what| format!("{name}: {what}")));
        whole.notes.extend(advice.notes.iter().map(|what| format!("{name}: {what}")));
        (whole.steps, whole.ranks) = (whole.steps.max(advice.steps), whole.ranks.max(advice.ranks));
        whole.tensors += advice.tensors;
    }
    whole.findings.sort_by(|a, b| b.confidence.total_cmp(&a.confidence).then(a.spot.step.cmp(&b.spot.step)));
    whole.findings.truncate(MAX_LISTED);
    let found_in = whole.findings.first().and_then(|finding| finding.spot.stage);
    let mut stages = root.stages.into_iter().map(|(stage, dump)| (Some(stage.name()), dump));
    Ok(Advice { shown: stages.find(|(stage, _)| found_in.is_none() || found_in == *stage), ..whole })
}
