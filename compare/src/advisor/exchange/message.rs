//! One rank's part in one communication, from either tool's record of it.

use foldhash::HashMap;
use tensortap_format::entry::{Kind, Role};

use super::balance::{Balance, Kept};
use super::msprobe;
use crate::advisor::fingerprint::Fingerprint;
use crate::advisor::spread::Badness;
use crate::model::{CallIx, Datum, Text, Trace, ValueIx};

pub const SENT: usize = 0;
pub const RECEIVED: usize = 1;

/// Equal on all ranks that take part in the same communication.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key {
    pub route: Route,
    /// Tells apart the groups of the same members, or msprobe's kinds of call.
    pub channel: Text,
    pub sequence: i64,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Route {
    /// As either tool spells the members. Empty for all ranks.
    Group(Text),
    /// `from` is unknown for a receive from any rank.
    Direct { from: Option<u32>, to: u32, tag: i64 },
}

pub struct Message {
    pub key: Key,
    /// As in `torch.distributed`.
    pub name: Text,
    /// Any value of the call, to name it by.
    pub anchor: ValueIx,
    pub values: [Vec<ValueIx>; 2],
    pub prints: [Fingerprint; 2],
    /// The source of the worst value, and how bad that is.
    pub bad: [Option<(u32, Badness)>; 2],
    /// The largest number that its dtype holds.
    pub limit: f32,
    pub balance: Option<Box<Balance>>,
}

impl Message {
    pub fn all_of(trace: &Trace) -> Vec<Self> {
        let (mut messages, mut counts) = (Vec::new(), HashMap::default());
        for call in trace.call_indices().filter(|&call| trace[call].kind == Kind::Collective) {
            if trace.is_msprobes() {
                messages.extend(msprobe::messages(trace, call, &mut counts));
            } else {
                messages.extend(native(trace, call));
            }
        }
        messages
    }

    pub fn new(trace: &Trace, call: CallIx, name: &str, key: Key, values: [Vec<ValueIx>; 2]) -> Option<Self> {
        let contents = |side: usize| values[side].iter().filter_map(|&value| trace[value].content());
        let limits = contents(SENT).chain(contents(RECEIVED)).find_map(|content| content.dtype.float_limits());
        Some(Self {
            key,
            name: name.into(),
            anchor: *values[RECEIVED].first().or(values[SENT].first()).or(trace[call].values.first())?,
            prints: [SENT, RECEIVED].map(|side| Fingerprint::of(contents(side))),
            limit: limits.map_or(f32::MAX, |limits| limits.largest as f32),
            values,
            bad: [None; 2],
            balance: None,
        })
    }

    /// Whether all who receive get the same.
    pub fn replicates(&self) -> bool {
        matches!(self.key.route, Route::Direct { .. })
            || ["all_reduce", "all_gather", "broadcast"].iter().any(|name| self.name.contains(name))
    }
}

fn native(trace: &Trace, call: CallIx) -> Option<Message> {
    let number = |name| if let Some(Datum::Int(number)) = trace.attribute(call, name) { Some(*number) } else { None };
    let text = |name| if let Some(Datum::Text(text)) = trace.attribute(call, name) { Some(text.clone()) } else { None };
    let (name, own) = (trace[call].name.strip_prefix("Distributed.")?, trace.header.rank.0);
    let (peer, tag) = (number("peer").map(|peer| peer as u32), number("tag").unwrap_or_default());
    let route = match name {
        "send" => Route::Direct { from: Some(own), to: peer?, tag },
        "recv" => Route::Direct { from: peer, to: own, tag },
        _ => Route::Group(text("group")?),
    };
    let key = Key {
        route,
        channel: text("group_name").unwrap_or_default(),
        sequence: number("sequence").unwrap_or_default(),
    };
    let values = [Role::Input, Role::Output].map(|role| trace.values_of(call, role).collect());
    let message = Message::new(trace, call, name, key, values)?;
    let contents = message.values.each_ref().map(|values| values.iter().filter_map(|&value| trace[value].content()));
    let balance = Kept::by(name, text("reduction").as_deref()).and_then(|kept| Balance::of(kept, contents));
    Some(Message { balance: balance.filter(|_| !trace.header.filtered).map(Box::new), ..message })
}

/// From `0,2,5`, `[0, 2, 5]` or `first-last/distance`.
pub fn members(spelled: &str) -> impl Iterator<Item = u32> {
    let range = |text: &str| {
        let (ends, distance) = text.split_once('/').unwrap_or((text, "1"));
        let (first, last) = ends.split_once('-').unwrap_or((ends, ends));
        let distance = distance.parse().ok().filter(|&distance| distance > 0)?;
        Some((first.parse::<u32>().ok()?..=last.parse().ok()?).step_by(distance))
    };
    spelled.split(['[', ']', ',', ' ']).filter_map(range).flatten().take(super::MAX_RANKS as usize)
}
