//! A verl collector's root, whose stages are dumps of their own that run in turn within each step.

use super::confidence::Doubt;
use super::{Advice, MAX_LISTED, advise_on};
use crate::Result;
use crate::read::collector::Root;

pub fn advise(root: Root) -> Result<Advice> {
    let mut whole = Advice { missing: root.manifest.gaps, ..Advice::default() };
    if root.stages.is_empty() {
        whole.missing.push("the collector recorded no layers, and key data is not examined".into());
    }
    for (stage, dump) in &root.stages {
        let (mut advice, name) = (advise_on(dump)?, stage.name());
        let findings = advice.findings.iter_mut().map(|finding| &mut finding.spot);
        findings.chain(advice.dismissed.iter_mut().map(|one| &mut one.spot)).for_each(|spot| spot.stage = Some(name));
        whole.findings.extend(advice.findings);
        whole.dismissed.extend(advice.dismissed);
        whole.missing.extend(advice.missing.iter().map(|what| format!("{name}: {what}")));
        whole.notes.extend(advice.notes.iter().map(|what| format!("{name}: {what}")));
        (whole.steps, whole.ranks) = (whole.steps.max(advice.steps), whole.ranks.max(advice.ranks));
        whole.tensors += advice.tensors;
    }
    // Stages hand each other weights and samples, which no record follows.
    whole.findings.sort_by_key(|finding| finding.spot.step);
    if let Some((first, later)) = whole.findings.split_first_mut() {
        let doubt = Doubt::FollowsAnother(first.confidence);
        for finding in later.iter_mut().filter(|finding| finding.spot.stage != first.spot.stage) {
            finding.confidence = super::confidence::rounded(finding.confidence * doubt.factor());
            finding.missing.push(doubt.words().into());
        }
    }
    whole.findings.sort_by(|a, b| b.confidence.total_cmp(&a.confidence));
    whole.findings.truncate(MAX_LISTED);
    Ok(whole)
}
