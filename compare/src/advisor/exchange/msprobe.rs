//! msprobe records a communication's arguments as the program wrote them, and all of them again as its output.

use foldhash::HashMap;
use tensortap_format::entry::Role;

use super::message::{Key, Message, Route, members};
use crate::model::{CallIx, Datum, Text, Trace, ValueIx};

/// The keywords under which a buffer to receive into may be passed.
const BUFFERS: [&str; 4] = ["output", "output_tensor", "tensor_list", "gather_list"];

type Counts = HashMap<(Route, Text), i64>;

struct Arguments<'a> {
    trace: &'a Trace,
    call: CallIx,
    /// Leads to one `P2POp` of a batch.
    prefix: &'a str,
}

pub fn messages(trace: &Trace, call: CallIx, counts: &mut Counts) -> Vec<Message> {
    let name = trace[call].name.trim_start_matches("Distributed.");
    if name != "batch_isend_irecv" {
        return Arguments { trace, call, prefix: "" }.message(name, counts).into_iter().collect();
    }
    let operations = trace.values_of(call, Role::Input).filter_map(|value| match &trace[value].datum {
        Datum::Text(name) => Some((trace[value].slot.strip_suffix("op")?, name)),
        _ => None,
    });
    operations.filter_map(|(prefix, name)| Arguments { trace, call, prefix }.message(name, counts)).collect()
}

impl Arguments<'_> {
    /// With the first part of each slot.
    fn all(&self, role: Role) -> impl Iterator<Item = (ValueIx, &str)> {
        // Outputs go by position even where the list was passed by keyword.
        let prefix = self.prefix.split_once('.').map_or("", |(_, rest)| rest);
        self.trace.values_of(self.call, role).filter_map(move |value| {
            let slot = &*self.trace[value].slot;
            let slot = if prefix.is_empty() { slot } else { slot.split_once('.')?.1.strip_prefix(prefix)? };
            Some((value, slot.split('.').next()?))
        })
    }

    fn tensors(&self, role: Role, is_wanted: impl Fn(&str) -> bool) -> Vec<ValueIx> {
        let tensors = self.all(role).filter(|&(value, slot)| self.trace[value].tensor().is_some() && is_wanted(slot));
        tensors.map(|(value, _)| value).collect()
    }

    fn number(&self, slots: &[&str]) -> Option<i64> {
        self.all(Role::Input).find_map(|(value, slot)| match self.trace[value].datum {
            Datum::Int(number) if slots.contains(&slot) => Some(number),
            _ => None,
        })
    }

    fn group(&self) -> Text {
        let group = self.all(Role::Input).find_map(|(value, _)| match &self.trace[value].datum {
            Datum::Text(text) if text.starts_with('[') => Some(text.clone()),
            _ => None,
        });
        group.unwrap_or_default()
    }

    fn message(&self, name: &str, counts: &mut Counts) -> Option<Message> {
        let name = match name {
            "isend" => "send",
            "irecv" => "recv",
            name => name,
        };
        let (own, group) = (self.trace.header.rank.0, self.group());
        let position = if matches!(name, "gather" | "scatter") { "2" } else { "1" };
        let within_group = self
            .number(&["group_src", "group_dst"])
            .map(|rank| members(&group).nth(rank as usize).unwrap_or(rank as u32));
        let peer = self.number(&[position, "src", "dst", "peer"]).map(|rank| rank as u32).or(within_group);
        let tag = self.number(&["3", "tag"]).unwrap_or_default();
        let is_root = peer.unwrap_or_default() == own;

        let is_in_place = matches!(name, "all_reduce" | "reduce" | "broadcast" | "recv");
        let sends = name != "recv" && (is_root || !matches!(name, "broadcast" | "scatter"));
        let receives = name != "send" && (is_root || !matches!(name, "reduce" | "gather"));
        let sent = self
            .tensors(Role::Input, |slot| sends && !BUFFERS.contains(&slot) && !(name == "scatter" && slot == "tensor"));
        let buffer = if name == "gather" { "1" } else { "0" };
        // It reads a batch's buffers at once, before anything has arrived.
        let is_read = receives && self.prefix.is_empty();
        let received = self.tensors(Role::Output, |slot| is_read && (is_in_place || slot == buffer));

        let (route, channel) = match name {
            "send" => (Route::Direct { from: Some(own), to: peer?, tag }, ""),
            "recv" => (Route::Direct { from: peer, to: own, tag }, ""),
            _ => (Route::Group(group), name),
        };
        let sequence = *counts.entry((route.clone(), channel.into())).and_modify(|count| *count += 1).or_default();
        Message::new(self.trace, self.call, name, Key { route, channel: channel.into(), sequence }, [sent, received])
    }
}
