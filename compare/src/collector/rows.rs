//! Pairing and measuring the key data of two runs.

use std::collections::BTreeMap;

use indexmap::IndexMap;
use rayon::prelude::*;
use serde::Serialize;
use tensortap_format::Shape;
use tensortap_format::entry::{Rank, Role, Step};
use tensortap_format::layout::RankFolder;

use crate::Result;
use crate::align::SIDE_NAMES;
use crate::metrics::agreement::Agreement;
use crate::model::{Datum, Numbers, Text, Trace};
use crate::read::stage::Stage;
use crate::read::{Contents, Piece};
use crate::share::Selection;

/// Only where this tag is do the others mean what they mean in verl.
const RESPONSES: &str = "responses";

#[derive(Default)]
pub struct Rows {
    /// In the order in which they were computed.
    pub rows: Vec<Row>,
    pub missing: Vec<String>,
    pub notes: Vec<String>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Key {
    pub tag: Text,
    pub micro_step: u64,
    /// The index in a list or the key in a dict; 0 for a tensor alone.
    pub id: Text,
}

pub struct Row {
    pub step: Step,
    pub folder: RankFolder,
    pub stage: Option<Stage>,
    pub key: Key,
    pub shapes: [Option<Shape>; 2],
    /// `None` if a side lacks it.
    pub agreement: Option<Agreement>,
    /// The larger of the two.
    pub norm: f64,
    /// Of the coarser dtype.
    pub roundoff: f64,
}

#[derive(Serialize)]
pub struct FirstDifference {
    pub step: Step,
    pub stage: Option<Stage>,
    pub key: Text,
    pub rank: Rank,
    pub micro_step: u64,
    pub id: Text,
    /// The first and the last axis of `index`. With one axis there is only a token.
    pub sample: Option<u64>,
    pub token: Option<u64>,
    pub index: Shape,
    pub description: String,
}

impl Rows {
    pub fn of(sides: [&Contents; 2], selection: &Selection) -> Result<Self> {
        let mut pairs = BTreeMap::<_, [Option<&Piece>; 2]>::new();
        let mut whole = Self::default();
        for (side, contents) in sides.into_iter().enumerate() {
            whole.notes.extend(contents.notes.iter().cloned());
            for piece in contents.pieces.iter().filter(|piece| selection.holds(&piece.unit)) {
                pairs.entry((piece.unit.step, piece.unit.folder)).or_default()[side] = Some(piece);
            }
        }
        for part in pairs.into_par_iter().map(|(place, pair)| Self::of_unit(place, pair)).collect::<Vec<_>>() {
            let part = part?;
            whole.rows.extend(part.rows);
            whole.missing.extend(part.missing);
        }
        if whole.rows.iter().any(|row| &*row.key.tag == RESPONSES) {
            whole.rows.iter_mut().for_each(|row| row.stage = Stage::of_tag(&row.key.tag).map(|(stage, _)| stage));
            whole.rows.sort_by_cached_key(|row| (row.step, row.stage.is_none(), Stage::of_tag(&row.key.tag)));
        }
        for (side, name) in SIDE_NAMES.into_iter().enumerate() {
            let mut lone = whole.rows.iter().filter(|row| row.shapes[1 - side].is_none());
            if let Some(first) = lone.next() {
                let more = Some(lone.count()).filter(|&count| count > 0).map(|count| format!(", and {count} more"));
                whole.missing.push(format!("key data in the {name} only: {first}{}", more.unwrap_or_default()));
            }
        }
        Ok(whole)
    }

    fn of_unit((step, folder): (Step, RankFolder), pair: [Option<&Piece>; 2]) -> Result<Self> {
        let [target, golden] = pair.map(|piece| piece.map_or_else(|| Ok(Trace::default()), Piece::read));
        let (traces, mut missing) = ([target?, golden?], Vec::new());
        let mut paired = IndexMap::<Key, [Option<&Numbers>; 2]>::new();
        for (side, trace) in traces.iter().enumerate() {
            let mut lacks = |why: &str| {
                missing.push(format!("key data of the {} is incomplete: step{step}/{folder} ({why})", SIDE_NAMES[side]))
            };
            trace.gaps.iter().for_each(|gap| lacks(gap));
            for (key, datum) in keyed(trace) {
                let Datum::Tensor(tensor) = datum else {
                    lacks(&format!("{}: {datum}", key.tag));
                    continue;
                };
                if tensor.numbers.stored.is_none() && trace.gaps.is_empty() {
                    lacks(&format!("{} has only statistics", key.tag));
                }
                if paired.entry(key.clone()).or_default()[side].replace(&tensor.numbers).is_some() {
                    lacks(&format!(
                        "{} was saved twice as micro step {}, and the last is used",
                        key.tag, key.micro_step
                    ));
                }
            }
        }
        let mut rows = Vec::new();
        for (key, sides) in paired {
            let contents = || sides.iter().flatten().map(|numbers| &numbers.content);
            let limits = contents().filter_map(|content| content.dtype.float_limits());
            let agreement = measure(sides).unwrap_or_else(|error| {
                missing.push(format!("key data is damaged: {error}"));
                None
            });
            rows.push(Row {
                step,
                folder,
                stage: None,
                key,
                shapes: sides.map(|numbers| Some(numbers?.content.shape.clone())),
                agreement,
                norm: contents().map(|content| content.summary.norm).fold(0.0, f64::max),
                roundoff: limits.map(|limits| limits.unit_roundoff).fold(0.0, f64::max),
            });
        }
        Ok(Self { rows, missing, notes: Vec::new() })
    }

    pub fn first_difference(&self) -> Option<FirstDifference> {
        self.rows.iter().find_map(Row::difference)
    }
}

impl Row {
    pub fn differs(&self) -> bool {
        self.agreement.as_ref().is_some_and(|agreement| agreement.first_mismatch.is_some())
    }

    pub fn difference(&self) -> Option<FirstDifference> {
        let mismatch = self.agreement.as_ref()?.first_mismatch.as_ref()?;
        let index = mismatch.index.clone();
        let (sample, token) = (index.first().copied().filter(|_| index.len() > 1), index.last().copied());
        let named = [("sample", sample), ("token", token)].map(|(name, at)| at.map(|at| format!(", {name} {at}")));
        let place: String = named.into_iter().flatten().collect();
        let [target, golden] = self.shapes.each_ref().map(|shape| shape.as_deref().unwrap_or_default());
        let what = match mismatch.values {
            Some([target, golden]) => format!("{target} against {golden}"),
            None => format!("the shapes are {target:?} and {golden:?}"),
        };
        let (Key { tag, micro_step, id }, description) = (self.key.clone(), format!("{self}{place}: {what}"));
        let (step, stage, rank) = (self.step, self.stage, self.folder.rank);
        Some(FirstDifference { step, stage, key: tag, rank, micro_step, id, sample, token, index, description })
    }
}

impl std::fmt::Display for Row {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "step {}, ", self.step)?;
        self.stage.map_or(Ok(()), |stage| write!(f, "{}, ", stage.name()))?;
        f.write_str(&self.key.tag)?;
        let details = [
            ("id", self.key.id.to_string()),
            ("rank", self.folder.rank.to_string()),
            ("micro step", self.key.micro_step.to_string()),
        ];
        details.iter().filter(|(_, value)| value != "0").try_for_each(|(name, value)| write!(f, ", {name} {value}"))
    }
}

fn keyed(trace: &Trace) -> impl Iterator<Item = (Key, &Datum)> {
    trace.call_indices().flat_map(move |call| {
        let given = trace.values_of(call, Role::Attribute).find_map(|value| match trace[value].datum {
            Datum::Int(micro_step) => Some(micro_step as u64),
            _ => None,
        });
        let micro_step = given.unwrap_or(trace[call].ordinal.into());
        // ModelArts's guide has the singular.
        let tag = if &*trace[call].name == "response" { RESPONSES.into() } else { trace[call].name.clone() };
        let outputs = trace.values_of(call, Role::Output).map(|value| &trace[value]);
        outputs.map(move |value| (Key { tag: tag.clone(), micro_step, id: value.slot.clone() }, &value.datum))
    })
}

/// `None` unless both sides are stored.
fn measure(sides: [Option<&Numbers>; 2]) -> Result<Option<Agreement>> {
    let [Some(target), Some(golden)] = sides else { return Ok(None) };
    Numbers::read_both([target, golden], Agreement::of)
}
