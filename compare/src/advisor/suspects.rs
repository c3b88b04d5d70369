//! One step's origins, in the order of cause, and what was harmless in it.

use foldhash::HashMap;
use tensortap_format::entry::{Phase, Step};

use super::confidence::Doubt;
use super::exchange::Exchanges;
use super::origins::{Arrival, Origins, Reach, SourceIx};
use super::spread::{Badness, Entrance, Harm, Source};
use super::survey::Survey;
use super::twins::Dissent;
use super::{MAX_LISTED, Ref, UnitIx};

/// More bad weights than this at once are the work of an update, not of a fault in one of them.
const MOST_STRAY_WEIGHTS: usize = 3;

#[derive(Clone)]
pub struct Suspect {
    pub at: Ref,
    /// `None` for a result that is only known to differ from another rank's.
    pub source: Option<Source>,
    pub arrival: Arrival,
    pub reach: Reach,
    pub dissent: Option<Dissent>,
    /// The other ranks and steps in which the same code did the same.
    pub repeats: Vec<UnitIx>,
    /// How many weights of its rank were bad when they were first read, if that is more than a few.
    pub bad_weights: Option<usize>,
    /// How many steps in a row the loss scaler skipped for it.
    pub skipped_steps: usize,
    pub doubts: Vec<Doubt>,
}

pub struct StepSuspects {
    pub step: Step,
    pub suspects: Vec<Suspect>,
    pub scales_loss: bool,
    pub uses_f16: bool,
    /// Stands for the weights of the step's first rank.
    pub weights: super::place::Replica,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Excuse {
    Mask,
    Unwritten,
    ReachesNothing,
    SkippedByScaler,
}

/// Harmless values of one kind, counted over the run.
pub struct Dismissal {
    pub at: Ref,
    pub excuse: Excuse,
    pub count: usize,
}

pub type Dismissals = indexmap::IndexMap<(Excuse, u64), Dismissal>;

pub fn dismiss(dismissals: &mut Dismissals, excuse: Excuse, family: u64, at: Ref) {
    dismissals.entry((excuse, family)).or_insert(Dismissal { at, excuse, count: 0 }).count += 1;
}

impl Suspect {
    fn new(at: Ref, source: Option<Source>, arrival: Arrival) -> Self {
        let (reach, repeats, doubts) = Default::default();
        Self { at, source, arrival, reach, dissent: None, repeats, bad_weights: None, skipped_steps: 0, doubts }
    }

    pub fn is_non_finite(&self) -> bool {
        self.source.as_ref().is_some_and(|source| source.badness != Badness::Large)
    }

    pub fn entrance(&self) -> Option<Entrance> {
        self.source.as_ref().map(|source| source.entrance)
    }

    pub fn does(&self, harm: Harm) -> bool {
        self.reach.harms.iter().any(|&(done, _)| done == harm)
    }
}

impl StepSuspects {
    pub fn of(
        step: Step,
        surveys: &[Survey],
        exchanges: &Exchanges,
        dissents: Vec<Dissent>,
        dismissals: &mut Dismissals,
    ) -> Self {
        let origins = Origins::of(surveys, exchanges);
        let at = |index: SourceIx| Ref { unit: surveys[index.0].unit, value: origins.source(index).value };
        let mut harmful = Vec::new();
        let is_unexplained = |&index: &SourceIx| {
            let source = origins.source(index);
            surveys[index.0].has_blind_spots
                && source.entrance == Entrance::Appeared
                && origins.is_harmful(index)
                && source.badness.is_non_finite()
                && origins.arrival(index).is_some()
        };
        // Communication that is not recorded may have taken there what seems to reach nothing on another rank.
        let unexplained = origins.all().find(is_unexplained);
        let may_have_left = |index: SourceIx, source: &Source| {
            unexplained.is_some_and(|other| other.0 != index.0 && surveys[index.0].messages.is_empty())
                && source.entrance == Entrance::Computed
                && source.badness.is_non_finite()
                && !source.was_absorbed
                && source.first_seen.is_some()
        };
        for (index, arrival) in origins.all().filter_map(|index| Some((index, origins.arrival(index)?))) {
            let source = origins.source(index);
            let excuse = match source.entrance {
                _ if origins.is_harmful(index) || may_have_left(index, source) => {
                    harmful.push((index, arrival));
                    continue;
                }
                _ if source.badness == Badness::Large => continue,
                Entrance::Mask => Excuse::Mask,
                Entrance::Unwritten => Excuse::Unwritten,
                _ => Excuse::ReachesNothing,
            };
            dismiss(dismissals, excuse, source.family, at(index));
        }
        harmful.sort_by_key(|&(index, arrival)| {
            let source = origins.source(index);
            (matches!(arrival, Arrival::FromAbsent(_)), source.phase as u8, source.value, index.0)
        });
        remove_consequences(&mut harmful, surveys, &origins);

        let (mut suspects, mut by_code) = (Vec::<Suspect>::new(), HashMap::<u64, usize>::default());
        for &(index, arrival) in &harmful {
            let source = origins.source(index);
            if let Some(&known) = by_code.get(&source.code) {
                suspects[known].repeats.push(surveys[index.0].unit);
            } else if suspects.len() < MAX_LISTED && !suspects.iter().any(|known| covers(known, source)) {
                by_code.insert(source.code, suspects.len());
                let is_bad_weight = |other: &&Source| {
                    other.entrance == Entrance::Weight
                        && other.badness.is_non_finite() == source.badness.is_non_finite()
                };
                let weights = surveys[index.0].sources.iter().filter(is_bad_weight).count();
                let bad_weights =
                    Some(weights).filter(|&count| source.entrance == Entrance::Weight && count > MOST_STRAY_WEIGHTS);
                let suspect = Suspect::new(at(index), Some(source.clone()), arrival);
                suspects.push(Suspect { reach: origins.reach(index), bad_weights, ..suspect });
            }
        }
        add_dissents(&mut suspects, dissents);
        Self {
            step,
            suspects,
            scales_loss: surveys.iter().any(|survey| survey.scales_loss),
            uses_f16: surveys.iter().any(|survey| survey.uses_f16),
            weights: surveys[0].replica,
        }
    }
}

fn covers(known: &Suspect, source: &Source) -> bool {
    known.bad_weights.is_some() && source.entrance == Entrance::Weight
}

/// Removes what an earlier origin explains, though no record links the two.
fn remove_consequences(harmful: &mut Vec<(SourceIx, Arrival)>, surveys: &[Survey], origins: &Origins) {
    let mut first_harm = HashMap::default();
    for index in origins.all().filter(|&index| origins.is_harmful(index)) {
        first_harm.entry(index.0).or_insert(index.1);
    }
    let has_entered = |&&(index, arrival): &&(SourceIx, Arrival)| {
        let source = origins.source(index);
        source.entrance != Entrance::Appeared && (arrival == Arrival::Local || source.badness != Badness::Large)
    };
    let Some(&(leader, _)) = harmful.iter().find(has_entered).or(harmful.first()) else { return };
    harmful.retain(|&(index, arrival)| {
        let (source, survey) = (origins.source(index), &surveys[index.0]);
        // A spike changes the sizes of all that comes after it.
        let comes_later = arrival != Arrival::Local || source.phase as u8 > origins.source(leader).phase as u8;
        let is_an_echo = source.badness == Badness::Large
            && (first_harm.get(&index.0) != Some(&index.1) || (comes_later && index != leader));
        let may_be_received = survey.has_blind_spots
            && source.entrance == Entrance::Appeared
            && (source.phase != Phase::Forward || survey.messages.is_empty())
            && index.0 != leader.0
            && source.phase as u8 >= origins.source(leader).phase as u8;
        !is_an_echo && !may_be_received
    });
}

/// A dissent is either more evidence for an origin, a consequence of one, or an origin itself.
fn add_dissents(suspects: &mut Vec<Suspect>, mut dissents: Vec<Dissent>) {
    dissents.sort_by_key(|dissent| (dissent.odd.value, dissent.odd.unit));
    let mut dissenters = Vec::new();
    for dissent in dissents {
        if dissenters.len() == MAX_LISTED || dissenters.contains(&dissent.odd.unit) {
            continue;
        }
        dissenters.push(dissent.odd.unit);
        let own = suspects.iter().position(|suspect| suspect.at.unit == dissent.odd.unit);
        let is_the_same = |suspect: &Suspect| {
            let seen = suspect.source.as_ref().and_then(|source| source.first_seen).map(|(value, _)| value);
            suspect.at == dissent.odd || seen == Some(dissent.odd.value) || suspect.arrival == Arrival::InTransit
        };
        let suspect = Suspect { dissent: Some(dissent), ..Suspect::new(dissent.odd, None, Arrival::Local) };
        match own {
            Some(own) if is_the_same(&suspects[own]) => suspects[own].dissent = Some(dissent),
            Some(own) if suspects[own].at < dissent.odd => {}
            Some(own) => suspects.insert(own, suspect),
            None => suspects.push(suspect),
        }
    }
}
