//! Cutting a fused linear layer into the layers that it stands for. Each rank's own shard is cut, before shards are joined.

use std::ops::Range;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use tensortap_format::entry::{Kind, Role};

use super::names::{child, leaf, sibling};
use super::table::{CallKey, Entry, Site, Table};
use super::{NEEDS_TENSORS, Overrides, Said};
use crate::Result;
use crate::align::{GOLDEN, SIDE_NAMES, TARGET};
use crate::model::{Numbers, Text};

const QKV: &[&str] = &["q_proj", "k_proj", "v_proj"];
const GATE_UP: &[&str] = &["gate_proj", "up_proj"];
const FUSED: [(&str, &[&str]); 4] =
    [("qkv_proj", QKV), ("linear_qkv", QKV), ("gate_up_proj", GATE_UP), ("linear_fc1", GATE_UP)];

/// Each part's name, and its rows of the weight.
type Cut = Vec<(String, Vec<Range<u64>>)>;

fn parts_of(name: &str) -> Option<&'static [&'static str]> {
    FUSED.iter().find(|(fused, _)| *fused == name).map(|(_, parts)| *parts)
}

pub fn is_known(name: &str) -> bool {
    FUSED.iter().any(|(fused, parts)| *fused == name || parts.contains(&name))
}

/// Whether `name` is a fused module that does the work of `other`.
pub fn replaces(name: &str, other: &str) -> bool {
    parts_of(name).is_some_and(|parts| parts.contains(&other) || parts_of(other) == Some(parts))
}

/// Says whether a side has a fused module that the other lacks.
pub fn split(tables: &mut [Table; 2], overrides: &Overrides, said: &mut Said) -> Result<bool> {
    let (mut cuts, mut differ) = ([HashMap::default(), HashMap::default()], false);
    for side in [TARGET, GOLDEN] {
        let (table, other) = (&tables[side], &tables[1 - side]);
        for (key, node) in table.calls.iter().filter(|(key, _)| key.kind == Kind::Module && key.pass + key.repeat == 0)
        {
            let given = overrides.fused.get(leaf(&key.path)).map(|parts| parts.iter().map(|part| &**part).collect());
            let Some(parts): Option<Vec<&str>> = given.or_else(|| parts_of(leaf(&key.path)).map(Vec::from)) else {
                continue;
            };
            let Some(weight) = table.parameter(&key.path, "weight") else { continue };
            let namesake = other.parameter(&key.path, "weight");
            differ |= namesake.is_none();
            let is_stored = weight.stored.is_some() && namesake.is_none_or(|other| other.stored.is_some());
            let rows = weight.content.shape.first().copied().unwrap_or(0);
            let cut = is_stored.then(|| cut([table, other], &key.path, rows, &parts, overrides)).flatten();
            match (cut, namesake) {
                (_, Some(other)) if other.content.shape == weight.content.shape => {}
                (Some(cut), _) => {
                    let kind =
                        format!("the {}'s {} was cut into {}", SIDE_NAMES[side], leaf(&key.path), parts.join(", "));
                    said.note(kind, &node.name);
                    cuts[side].insert(key.path.clone(), cut);
                }
                (None, None) if !is_stored => {
                    // The module around it covers its output, but nothing covers its weight's gradient.
                    let kind = format!("to compare fused modules, {NEEDS_TENSORS}");
                    if table.has_gradients() { said.miss(kind, &node.name) } else { said.note(kind, &node.name) }
                }
                // Statistics have no order, and Megatron's groups keep theirs.
                (None, Some(_)) if !is_stored || leaf(&key.path) == "linear_qkv" => {}
                (None, _) => {
                    said.miss("the sizes of a fused module's parts are unknown; see --layout_mapping", &node.name);
                    cuts[side].insert(key.path.clone(), Cut::new());
                }
            }
        }
    }
    tables.iter_mut().zip(&cuts).try_for_each(|(table, cuts)| apply(table, cuts))?;
    Ok(differ)
}

fn cut([table, other]: [&Table; 2], path: &str, rows: u64, parts: &[&str], overrides: &Overrides) -> Option<Cut> {
    let weight =
        |table: &Table, name: &str| Some(table.parameter(&sibling(path, name), "weight")?.content.shape.clone());
    let width_of = |name| weight(table, name)?.get(1).copied();
    let separate: Option<Vec<u64>> = parts.iter().map(|part| weight(other, part)?.first().copied()).collect();
    let total: u64 = separate.iter().flatten().sum();
    // A rank may hold a copy of a key's head, so the other run's proportions come last.
    let sizes = match (separate, width_of("o_proj"), width_of("down_proj")) {
        (Some(sizes), ..) if total == rows => sizes,
        (_, Some(queries), _) if parts == QKV && queries < rows => {
            vec![queries, (rows - queries) / 2, (rows - queries) / 2]
        }
        (_, _, Some(width)) if parts == GATE_UP && width == rows => {
            return Some(vec![("up_proj".into(), std::iter::once(0..rows).collect())]);
        }
        _ if parts == GATE_UP => vec![rows / 2; 2],
        (sizes, ..) => sizes?.iter().map(|size| size.checked_mul(rows)?.checked_div(total)).collect::<Option<_>>()?,
    };
    // Megatron keeps each key and value beside the queries that use it.
    let groups = if leaf(path) == "linear_qkv" {
        sizes.last()?.checked_div(head_size([table, other], path, overrides)?)?
    } else {
        1
    };
    if groups == 0 || sizes.iter().sum::<u64>() != rows || sizes.iter().any(|size| size % groups != 0) {
        return None;
    }
    let mut start = 0;
    let part = |(name, size): (&&str, &u64)| {
        let first = start;
        start += size / groups;
        (name.to_string(), (0..groups).map(|group| group * (rows / groups)).map(|at| at + first..at + start).collect())
    };
    Some(parts.iter().zip(&sizes).map(part).collect())
}

fn head_size(tables: [&Table; 2], path: &str, overrides: &Overrides) -> Option<u64> {
    let queries = tables[0].value(&sibling(path, "attn"), Role::Input, "0").filter(|own| own.content.shape.len() > 2);
    let recorded = queries.or_else(|| tables[0].parameter(&sibling(path, "q_norm"), "weight"));
    overrides.head_size.map(u64::from).or(recorded.map(|numbers| numbers.width()))
}

fn apply(table: &mut Table, cuts: &HashMap<Text, Cut>) -> Result<()> {
    let is_result =
        |site: &Site| matches!(site.role, Role::Output | Role::GradOutput) && cuts.contains_key(&site.call.path);
    let results = table.entries.iter().filter(|(site, _)| is_result(site));
    let results: HashSet<_> = results.filter_map(|(_, entry)| entry.first().map(Arc::as_ptr)).collect();
    for (site, entry) in std::mem::take(&mut table.entries) {
        let (path, slot) = if site.is_update() {
            site.slot.rsplit_once('.').unwrap_or_default()
        } else {
            (&*site.call.path, &*site.slot)
        };
        let Some(cut) = cuts.get(path).filter(|_| site.role != Role::Attribute) else {
            // The next module may be handed the uncut result.
            if !entry.first().is_some_and(|first| results.contains(&Arc::as_ptr(first))) {
                table.entries.insert(site, entry);
            }
            continue;
        };
        let rows: u64 = cut.iter().flat_map(|(_, spans)| spans).map(|span| span.end - span.start).sum();
        for (name, spans) in cut {
            let mut own = site.clone();
            if site.is_update() {
                own.slot = child(&sibling(path, name), slot).into();
            } else {
                own.call = CallKey { path: sibling(path, name).into(), ..site.call.clone() };
                let node = table.calls[&site.call].clone();
                table.calls.insert(own.call.clone(), node);
            }
            let part = match site.role {
                // The parts' gradients add up to this, and the layer before shows their sum.
                Role::GradInput => None,
                Role::Input if !site.is_update() => Some(entry.clone()),
                _ => part_of(&entry, site.is_activation(), rows, name, spans)?,
            };
            table.entries.extend(part.map(|part| (own, part)));
        }
        // What cannot be cut, such as a norm's weight inside the layer, stays as it is.
        if !site.is_activation() && !matches!(slot, "weight" | "bias") {
            table.entries.insert(site, entry);
        }
    }
    Ok(())
}

fn part_of(entry: &Entry, is_activation: bool, rows: u64, name: &str, spans: &[Range<u64>]) -> Result<Option<Entry>> {
    let part = |numbers: Arc<Numbers>| {
        let axis = if is_activation { numbers.content.shape.len().checked_sub(1)? } else { 0 };
        (numbers.content.shape.get(axis) == Some(&rows)).then(|| numbers.selected(axis, spans))?
    };
    let parts = entry.tensors().and_then(|tensors| tensors.into_iter().map(part).collect::<Option<Result<Vec<_>>>>());
    Ok(parts.transpose()?.map(|parts| Entry {
        label: format!("{}[{name}]", entry.label).into(),
        pieces: entry.pieces.iter().zip(parts).map(|(piece, part)| piece.with(part)).collect(),
        ..entry.clone()
    }))
}
