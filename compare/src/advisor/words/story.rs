//! What happened before and after an origin, in order.

use serde::Serialize;
use tensortap_format::entry::{Rank, Role, Step};

use super::Traces;
use super::numbers::{faults, number};
use crate::Result;
use crate::advisor::Ref;
use crate::advisor::place::Places;
use crate::advisor::sizes::size_of;
use crate::advisor::spread::{Badness, Harm};
use crate::advisor::suspects::Suspect;
use crate::report::ranges;

const MAX_EARLIER_STEPS: usize = 6;
const MAX_HOPS: usize = 6;
/// With more room than this below the dtype's end, an earlier size says nothing of an overflow.
const AMPLE_HEADROOM: f64 = 64.0;

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Turn {
    Headroom,
    Origin,
    FirstInf,
    FirstNan,
    Passes,
    Sent,
    Harm,
}

#[derive(Serialize)]
pub struct Event {
    pub turn: Turn,
    pub step: Step,
    pub rank: Rank,
    pub name: String,
    pub what: String,
    /// For a communication, the ranks that it first took the value to.
    pub to: Vec<Rank>,
}

pub fn of(suspect: &Suspect, traces: &mut Traces) -> Result<Vec<Event>> {
    let Some(source) = &suspect.source else { return Ok(Vec::new()) };
    let (reach, own) = (&suspect.reach, |value| Ref { unit: suspect.at.unit, value });
    let mut turns = vec![(suspect.at, Turn::Origin, "born", &[][..])];
    turns.extend(reach.first_inf.map(|at| (at, Turn::FirstInf, "the first Inf", &[][..])));
    turns.extend(reach.first_nan.map(|at| (at, Turn::FirstNan, "the first NaN", &[][..])));
    turns.extend(
        reach
            .harms
            .iter()
            .filter(|&&(harm, at)| harm != Harm::Spike || at != suspect.at)
            .map(|&(harm, at)| (at, Turn::Harm, reaches(harm), &[][..])),
    );
    turns.extend(reach.hops.iter().take(MAX_HOPS).map(|hop| (hop.sent, Turn::Sent, "", &hop.to[..])));
    let passed: Vec<_> =
        source.path.iter().map(|&value| own(value)).filter(|&at| turns.iter().all(|turn| turn.0 != at)).collect();
    turns.extend(passed.into_iter().map(|at| (at, Turn::Passes, "passes", &[][..])));
    // Each rank's events come after the hop that reached it.
    let arrival = |at: Ref| reach.hops.iter().position(|hop| hop.to.contains(&at.unit));
    turns.sort_by_key(|&(at, ..)| (arrival(at), at));

    let mut events = headroom(suspect, traces)?;
    let mut last = None;
    for (at, turn, what, to) in turns {
        let (trace, unit) = (traces.holding(at)?, traces.unit(at.unit));
        let to: Vec<_> = to.iter().map(|&unit| traces.unit(unit).folder.rank).collect();
        let what = match turn {
            Turn::Sent => format!("sent to {}", ranges("rank", to.iter().map(|rank| rank.0.into()))),
            Turn::Passes => what.into(),
            _ => format!("{what}: {}", faults(&trace, at.value)),
        };
        let is_told = last.replace(at) == Some(at) && matches!(turn, Turn::FirstInf | Turn::FirstNan);
        if let Some(origin) = events.last_mut().filter(|_| is_told) {
            origin.what = format!("born, {what}");
            continue;
        }
        let name = match trace[at.value].role {
            Role::Output if turn == Turn::Harm && trace[at.value].slot.parse::<u32>().is_err() => {
                trace.value_name(at.value)
            }
            _ => trace.record_name_of(at.value),
        };
        events.push(Event { turn, step: unit.step, rank: unit.folder.rank, name, what, to });
    }
    Ok(events)
}

fn reaches(harm: Harm) -> &'static str {
    match harm {
        Harm::Spike => "far above its usual size",
        Harm::Loss => "reaches the loss",
        Harm::Output => "reaches the model's output",
        Harm::Gradient => "reaches the gradients",
        Harm::Weight => "reaches the weights",
    }
}

/// The size of the origin's place in the steps before an overflow.
fn headroom(suspect: &Suspect, traces: &mut Traces) -> Result<Vec<Event>> {
    let (trace, value, mut events) = (traces.holding(suspect.at)?, suspect.at.value, Vec::new());
    let limit = trace[value].content().and_then(|content| Some((content.dtype, content.dtype.float_limits()?.largest)));
    let Some((dtype, limit)) = limit.filter(|_| Badness::of(&trace[value]).is_some()) else { return Ok(events) };
    let place = Places::of(&trace).at(value);
    for unit in traces.before(suspect.at.unit).take(MAX_EARLIER_STEPS) {
        let earlier = traces.read(unit)?;
        let size = Places::of(&earlier).find(place).and_then(|then| size_of(earlier[then].content()?)).map(f64::from);
        let Some(size) = size.filter(|size| !events.is_empty() || limit / size < AMPLE_HEADROOM) else { break };
        let what = format!(
            "headroom {}x: values up to {}, and {dtype} ends at {}",
            number(limit / size),
            number(size),
            number(limit)
        );
        let (unit, name) = (traces.unit(unit), trace.record_name_of(value));
        events.push(Event {
            turn: Turn::Headroom,
            step: unit.step,
            rank: unit.folder.rank,
            name,
            what,
            to: Vec::new(),
        });
    }
    events.reverse();
    Ok(events)
}
