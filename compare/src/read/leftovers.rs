//! A new run moves aside only its own ranks. Those that it does not have stay behind, and must not pass for its.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use tensortap_format::entry::Header;
use tensortap_format::layout::RankFolder;

use super::{Unit, find_units, native, subfolders};

/// Removes the units of ranks that belong to an earlier run, and returns a note for each such rank.
pub fn remove(root: &Path, units: &mut Vec<Unit>) -> Vec<String> {
    let current = headers(units);
    // A further claimant of a rank began while that rank was running, so it begins no run.
    let first_claimants = current.iter().filter(|(folder, _)| folder.claimant == 1).map(|(_, header)| header);
    let Some(newest) = first_claimants.max_by_key(|header| header.opened_at) else { return Vec::new() };
    let last_aside =
        subfolders(root, |name| name.strip_prefix("earlier")?.parse::<u32>().ok()).ok().and_then(|mut all| all.pop());
    let aside =
        last_aside.and_then(|(_, path)| find_units(&path).ok()).map(|(_, units)| headers(&units)).unwrap_or_default();
    // One rank that was moved tells when each of the two runs began.
    let beginnings =
        aside.iter().find_map(|(folder, earlier)| Some((earlier.opened_at, current.get(folder)?.opened_at)));

    let mut left = BTreeSet::new();
    for (folder, header) in &current {
        let of_another_world = header.world_size != newest.world_size && header.rank.0 >= newest.world_size.max(1);
        let nearer_the_earlier_run = beginnings
            .is_some_and(|(earlier, later)| header.opened_at.abs_diff(earlier) < header.opened_at.abs_diff(later));
        if of_another_world || (nearer_the_earlier_run && !aside.contains_key(folder)) {
            left.insert(*folder);
        }
    }
    units.retain(|unit| !left.contains(&unit.folder));
    left.iter()
        .map(|folder| format!("{folder} in {} was left by an earlier run, and is ignored", root.display()))
        .collect()
}

fn headers(units: &[Unit]) -> BTreeMap<RankFolder, Header> {
    let one_each: BTreeMap<_, _> = units.iter().map(|unit| (unit.folder, unit)).collect();
    one_each.into_iter().filter_map(|(folder, unit)| Some((folder, native::read_header(&unit.path).ok()?))).collect()
}
