//! What a finding's chain of evidence lacks, and the order of a run's findings. `docs/advisor.md` has the table.

use foldhash::HashMap;

use super::MAX_LISTED;
use super::origins::Arrival;
use super::spread::{Badness, Entrance, Harm};
use super::suspects::{StepSuspects, Suspect};

/// No healthy place varies this much, however few references it has.
const BEYOND_DOUBT: f32 = 1e5;

#[derive(Clone)]
pub enum Doubt {
    NoRecordOfItsMaking,
    OlderThanTheDump,
    SenderUnknown,
    FewReferences,
    NoThirdRank,
    ReceiverUnknown,
    MayDependOnRank,
    CauseInTransitUnknown,
    ScaleMayStillFall,
    /// With the confidence of that finding.
    FollowsAnother(f64),
    /// Something that the step's dump lacks, in words.
    Incomplete(String),
}

impl Doubt {
    pub fn factor(&self) -> f64 {
        match self {
            Self::NoRecordOfItsMaking | Self::OlderThanTheDump | Self::CauseInTransitUnknown => 0.9,
            Self::FewReferences | Self::MayDependOnRank | Self::Incomplete(_) => 0.8,
            Self::SenderUnknown | Self::NoThirdRank | Self::ReceiverUnknown | Self::ScaleMayStillFall => 0.5,
            Self::FollowsAnother(earlier) => 0.5 * earlier,
        }
    }

    pub fn words(&self) -> &str {
        match self {
            Self::NoRecordOfItsMaking => "no record shows the value being made; level mix records every operator",
            Self::OlderThanTheDump => "no record shows the value being written; it may be older than the dump",
            Self::SenderUnknown => "the rank that probably sent it has no record of the call",
            Self::FewReferences => "few other ranks or earlier steps show what this place usually holds",
            Self::NoThirdRank => "only two ranks can be compared, so the other one may be the wrong one",
            Self::ReceiverUnknown => "only the totals over the group are wrong, so any of its ranks may be the one",
            Self::MayDependOnRank => "the module is not one of torch's, and may depend on its rank or on chance",
            Self::CauseInTransitUnknown => "no rank has a sound result of this call to compare with",
            Self::ScaleMayStillFall => "the run has only just begun, and the scale may not have fallen far enough yet",
            Self::FollowsAnother(_) => "an earlier finding may have caused it, by a path that is not recorded",
            Self::Incomplete(what) => what,
        }
    }
}

impl Suspect {
    pub fn confidence(&self) -> f64 {
        (self.doubts.iter().map(Doubt::factor).product::<f64>() * 100.0).round().max(1.0) / 100.0
    }

    /// Ranks it below the earlier findings that may have caused it.
    pub fn follow<'a>(&mut self, earlier: impl IntoIterator<Item = &'a Self>) {
        // A finite fault that may be a false alarm must not push a NaN down.
        let may_cause_it = |other: &&Self| other.is_non_finite() || !self.is_non_finite() || other.confidence() == 1.0;
        let follows = self.doubts.iter().any(|doubt| matches!(doubt, Doubt::FollowsAnother(_)));
        let surest = earlier.into_iter().filter(may_cause_it).map(Self::confidence).reduce(f64::max);
        self.doubts.extend(surest.filter(|_| !follows).map(Doubt::FollowsAnother));
    }

    fn own_doubts(&self) -> impl Iterator<Item = Doubt> + use<> {
        let excess = self.source.as_ref().filter(|source| source.badness == Badness::Large).map(|source| source.excess);
        let agreeing = self.dissent.map(|dissent| dissent.agreeing);
        let is_borne_out = agreeing > Some(1);
        let is_doubtful_spike =
            excess.is_some_and(|excess| excess.is_none_or(|e| e.usual.has_few_references() && e.factor < BEYOND_DOUBT));
        [
            (self.entrance() == Some(Entrance::Appeared), Doubt::NoRecordOfItsMaking),
            (self.entrance() == Some(Entrance::Weight), Doubt::OlderThanTheDump),
            (matches!(self.arrival, Arrival::FromAbsent(_)), Doubt::SenderUnknown),
            (self.arrival == Arrival::InTransit && self.dissent.is_none(), Doubt::CauseInTransitUnknown),
            (is_doubtful_spike && !is_borne_out, Doubt::FewReferences),
            (self.source.is_none() && agreeing == Some(1), Doubt::NoThirdRank),
            (self.source.is_none() && agreeing == Some(0), Doubt::ReceiverUnknown),
            (self.source.is_none() && self.dissent.is_some_and(|dissent| !dissent.is_pure), Doubt::MayDependOnRank),
        ]
        .into_iter()
        .filter_map(|(applies, doubt)| applies.then_some(doubt))
    }

    /// Whether what it did lasts into later steps, and explains `later` there.
    fn explains(&self, later: &Suspect) -> bool {
        let came_in =
            matches!(later.entrance(), Some(Entrance::Appeared | Entrance::Weight | Entrance::Received) | None);
        let lasts = self.is_non_finite()
            && self.skipped_steps == 0
            && (self.does(Harm::Gradient) || self.does(Harm::Weight) || self.does(Harm::Output));
        came_in && (lasts || !later.is_non_finite() || later.bad_weights.is_some())
    }
}

/// The run's findings, in falling confidence.
pub fn ranked(steps: Vec<StepSuspects>) -> Vec<Suspect> {
    let (mut findings, mut by_code) = (Vec::<Suspect>::new(), HashMap::<u64, usize>::default());
    for step in steps {
        let of_earlier_steps = findings.len();
        for mut suspect in step.suspects {
            let code = suspect.source.as_ref().map(|source| source.code);
            if let Some(&known) = code.and_then(|code| by_code.get(&code)) {
                findings[known].repeats.extend(suspect.repeats.into_iter().chain([suspect.at.unit]));
                continue;
            }
            if findings.len() == 4 * MAX_LISTED
                || findings[..of_earlier_steps].iter().any(|earlier| earlier.explains(&suspect))
            {
                continue;
            }
            suspect.doubts.splice(..0, suspect.own_doubts());
            suspect.follow(&findings);
            by_code.extend(code.map(|code| (code, findings.len())));
            findings.push(suspect);
        }
    }
    findings.sort_by(|a, b| b.confidence().total_cmp(&a.confidence()));
    findings.truncate(MAX_LISTED);
    findings
}
