//! Notes, and what is missing, gathered over steps and ranks.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use tensortap_format::entry::{Rank, Step};

use crate::read::Unit;

/// Remarks of one kind are counted, and the first is kept as an example.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Remarks(BTreeMap<String, Remark>);

#[derive(Clone, Serialize, Deserialize)]
struct Remark {
    example: String,
    count: u64,
    /// The step, rank and claimant of the example, and how many kinds came before it there. Going by
    /// this and not by arrival makes the order of merging irrelevant.
    place: (Option<(Step, Rank, u32)>, usize),
}

impl Remarks {
    pub fn add(&mut self, kind: &str, example: impl FnOnce() -> String) {
        let place = (None, self.0.len());
        match self.0.get_mut(kind) {
            Some(remark) => remark.count += 1,
            None => _ = self.0.insert(kind.into(), Remark { example: example(), count: 1, place }),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn merge(&mut self, other: Self) {
        for (kind, remark) in other.0 {
            let known = self.0.entry(kind).or_insert_with(|| Remark { count: 0, ..remark.clone() });
            known.count += remark.count;
            if (remark.place, &remark.example) < (known.place, &known.example) {
                (known.place, known.example) = (remark.place, remark.example);
            }
        }
    }

    pub fn placed_in(mut self, unit: &Unit) -> Self {
        for remark in self.0.values_mut() {
            remark.example = format!("{unit} {}", remark.example).trim_end().into();
            remark.place.0 = Some((unit.step, unit.folder.rank, unit.folder.claimant));
        }
        self
    }

    pub fn sentences(&self) -> Vec<String> {
        let sentence = |(kind, Remark { example, count, .. }): (&String, &Remark)| match count {
            _ if example.is_empty() => kind.clone(),
            1 => format!("{kind}: {example}"),
            _ => format!("{kind}: {example}, and {} more", count - 1),
        };
        let mut remarks: Vec<_> = self.0.iter().collect();
        remarks.sort_by_key(|(_, remark)| remark.place);
        remarks.into_iter().map(sentence).collect()
    }
}
