//! The values that one log gives for its metrics.

use indexmap::IndexMap;
use serde::Serialize;

use crate::logs::serialize_float;

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Format {
    Verl,
    Megatron,
    Trainer,
}

#[derive(Clone, Copy, Serialize)]
pub struct Point {
    pub step: u64,
    #[serde(serialize_with = "serialize_float")]
    pub value: f64,
    /// How far printing may have moved the value.
    #[serde(skip)]
    pub rounding: f64,
}

impl Point {
    pub fn has_value_of(&self, other: &Self) -> bool {
        self.value == other.value || (self.value.is_nan() && other.value.is_nan())
    }
}

pub struct Curves {
    pub format: Format,
    /// Each by rising step.
    pub series: IndexMap<String, Vec<Point>, foldhash::fast::RandomState>,
    /// The first step that was logged again with other values.
    pub redone_from: Option<u64>,
}

impl Curves {
    pub fn new(format: Format) -> Self {
        Self { format, series: IndexMap::default(), redone_from: None }
    }

    /// A resumed run replaces what its earlier attempt logged from that step on. Another rank's copy changes nothing.
    pub fn add(&mut self, name: &str, point: Point) {
        let index = self.series.get_index_of(name);
        let index = index.unwrap_or_else(|| self.series.insert_full(name.into(), Vec::new()).0);
        let points = &mut self.series[index];
        if points.last().is_some_and(|last| last.step >= point.step) {
            let place = points.partition_point(|earlier| earlier.step < point.step);
            if points[place].step == point.step && points[place].has_value_of(&point) {
                return;
            }
            points.truncate(place);
            self.redone_from = Some(self.redone_from.map_or(point.step, |step| step.min(point.step)));
        }
        points.push(point);
    }

    pub fn len(&self) -> usize {
        self.series.values().map(Vec::len).sum()
    }
}

pub fn at(points: &[Point], step: u64) -> Option<Point> {
    points.binary_search_by_key(&step, |point| point.step).ok().map(|index| points[index])
}

/// The usual distance between steps.
pub fn interval(steps: impl Iterator<Item = u64> + Clone) -> Option<u64> {
    let mut gaps: Vec<_> = steps.clone().zip(steps.skip(1)).filter(|(a, b)| a < b).map(|(a, b)| b - a).collect();
    let middle = gaps.len() / 2;
    (!gaps.is_empty()).then(|| *gaps.select_nth_unstable(middle).1)
}
