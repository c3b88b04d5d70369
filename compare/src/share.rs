//! A share of a comparison: some of its steps and ranks. Shares can be saved, and merged into the whole.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use tensortap_capture::config::NumberSet;
use tensortap_format::entry::{Rank, Step};
use tensortap_format::layout::{RankFolder, step_folder};

use crate::metrics::Measured;
use crate::read::Unit;
use crate::report::ranges;
use crate::verdict::{Answer, Part};
use crate::{Error, Result};

/// A share file is this line and then CBOR, which unlike JSON keeps NaN and infinity.
/// Another version may judge differently, so its shares are refused.
const FIRST_LINE: &str = concat!("tensortap share ", env!("CARGO_PKG_VERSION"), "\n");

/// By default, everything.
#[derive(Default)]
pub struct Selection {
    pub steps: NumberSet,
    pub ranks: NumberSet,
}

impl Selection {
    pub fn holds(&self, unit: &Unit) -> bool {
        self.holds_place(&Place::of(unit))
    }

    fn holds_place(&self, place: &Place) -> bool {
        self.steps.contains(place.step.0) && self.ranks.contains(place.rank.0.into())
    }
}

/// One process's part of one step.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Place {
    step: Step,
    rank: Rank,
    claimant: u32,
}

impl Place {
    fn of(unit: &Unit) -> Self {
        Self { step: unit.step, rank: unit.folder.rank, claimant: unit.folder.claimant }
    }
}

impl std::fmt::Display for Place {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{}/{}", step_folder(self.step), RankFolder { rank: self.rank, claimant: self.claimant })
    }
}

#[derive(Default, Serialize, Deserialize)]
pub struct Share {
    pub part: Part,
    /// The paths as text, since JSON and CBOR hold only UTF-8.
    pub reports: Vec<String>,
    compared: BTreeSet<Place>,
    /// All that the dumps held, selected or not.
    present: BTreeSet<Place>,
    /// The only sign of ranks that are on another node's disk. 0 if unknown.
    world_size: u32,
    mapping_labels: Vec<String>,
    pub had_noise_run: bool,
    /// An entry may match in one step or rank alone, so only the whole can say that it matches nothing.
    matched_entries: BTreeSet<usize>,
}

impl Share {
    pub fn new<'a>(present: impl Iterator<Item = &'a Unit>, mapping_labels: &[String]) -> Self {
        Self { present: present.map(Place::of).collect(), mapping_labels: mapping_labels.into(), ..Self::default() }
    }

    pub fn of_unit(unit: &Unit, measured: &Measured, part: Part) -> Self {
        Self {
            part,
            compared: [Place::of(unit)].into(),
            world_size: measured.traces.iter().map(|trace| trace.header.world_size).max().unwrap_or(0),
            matched_entries: measured.alignment.matched_entries().clone(),
            ..Self::default()
        }
    }

    pub fn add(&mut self, other: Self) {
        self.part.merge(other.part);
        self.reports.extend(other.reports);
        self.compared.extend(other.compared);
        self.present.extend(other.present);
        self.world_size = self.world_size.max(other.world_size);
        self.matched_entries.extend(other.matched_entries);
    }

    /// How many of the dumps' pairs of step and rank it holds, and of how many.
    pub fn extent(&self) -> String {
        format!("{} of the {} rank folders", self.compared.len(), self.present.len())
    }

    pub fn save(&self, path: &Path) -> Result<()> {
        let mut bytes = Vec::from(FIRST_LINE);
        ciborium::into_writer(self, &mut bytes).map_err(io::Error::other).map_err(Error::at(path))?;
        crate::report::file::save(path, &bytes)
    }

    fn read(path: &Path) -> Result<Self> {
        let bytes = fs::read(path).map_err(Error::at(path))?;
        let body = bytes.strip_prefix(FIRST_LINE.as_bytes());
        let body = body.ok_or_else(|| Error::malformed(path, "it was not written by this version's --save-share"))?;
        ciborium::from_reader(body).map_err(|_| Error::malformed(path, "the share is cut short or corrupt"))
    }

    /// Whatever `expected` holds and no share does counts as missing data.
    pub fn merge(paths: &[PathBuf], expected: &Selection) -> Result<Self> {
        let mut shares = paths.iter().map(|path| Ok((path, Self::read(path)?))).collect::<Result<Vec<_>>>()?;
        shares.sort_by_key(|(_, share)| share.compared.first().map(|place| (place.rank, place.step)));
        let mut whole = Self::default();
        let mut holders = BTreeMap::new();
        let first = shares.first().map(|(path, share)| (*path, share.mapping_labels.clone()));
        let (first, mapping_labels) = first.ok_or_else(|| Error::Usage("give the shares to merge".into()))?;
        if shares.iter().any(|(_, share)| share.had_noise_run != shares[0].1.had_noise_run) {
            return Err(Error::Usage("some of the shares were made with --noise and some without".into()));
        }
        for (path, share) in shares {
            if share.mapping_labels != mapping_labels {
                return Err(Error::malformed(
                    path,
                    format!("it was made with other mappings than {}", first.display()),
                ));
            }
            for place in &share.compared {
                if let Some(other) = holders.insert(*place, path) {
                    let problem =
                        format!("{place} is in {} too; each step of a rank belongs in one share", other.display());
                    return Err(Error::malformed(path, problem));
                }
            }
            whole.add(share);
        }
        whole.mapping_labels = mapping_labels;
        whole.note_absent(expected);
        Ok(whole)
    }

    fn note_absent(&mut self, expected: &Selection) {
        for place in self.present.difference(&self.compared).filter(|place| expected.holds_place(place)) {
            self.part.add_missing("steps or ranks that no share holds", place.to_string());
        }
        let seen: BTreeSet<_> = self.present.iter().map(|place| place.rank).collect();
        let ranks = (0..self.world_size.max(seen.last().map_or(0, |last| last.0))).map(Rank);
        for rank in ranks.filter(|rank| !seen.contains(rank) && expected.ranks.contains(rank.0.into())) {
            let kind = "ranks that no share saw (if they were not recorded, name the others with --rank)";
            self.part.add_missing(kind, RankFolder::first(rank).to_string());
        }
    }

    pub fn answer(mut self) -> Answer {
        if self.compared.is_empty() && !self.present.is_empty() {
            let steps = ranges("step", self.present.iter().map(|place| place.step.0));
            let ranks = ranges("rank", self.present.iter().map(|place| place.rank.0.into()));
            let kind = format!("--rank and --step select {}, which are of {steps} and {ranks}", self.extent());
            self.part.add_missing(&kind, String::new());
        } else if self.compared.len() < self.present.len() {
            self.part.add_note(&format!("only {} were compared", self.extent()));
        }
        for (_, label) in self.mapping_labels.iter().enumerate().filter(|(id, _)| !self.matched_entries.contains(id)) {
            self.part.add_note(&format!("{label} matches nothing"));
        }
        self.part.answer(self.reports)
    }
}
