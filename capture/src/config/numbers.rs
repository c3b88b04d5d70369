use std::fmt;
use std::ops::RangeInclusive;

use serde::Deserialize;
use serde_json::Value as Json;

/// Steps or ranks, written as a list such as `[0, "3", "10-20"]`. An empty list selects all.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(try_from = "Vec<Json>")]
pub struct NumberSet(Vec<RangeInclusive<u64>>);

impl NumberSet {
    pub fn contains(&self, number: u64) -> bool {
        self.0.is_empty() || self.0.iter().any(|range| range.contains(&number))
    }

    pub fn lowest(&self) -> u64 {
        self.0.iter().map(|range| *range.start()).min().unwrap_or(0)
    }
}

impl TryFrom<Vec<Json>> for NumberSet {
    type Error = String;

    fn try_from(items: Vec<Json>) -> Result<Self, String> {
        let parse = |item: &Json| {
            let text = item.as_str().map_or_else(|| item.to_string(), str::to_owned);
            let (first, last) = text.split_once('-').unwrap_or((&text, &text));
            Some(first.trim().parse().ok()?..=last.trim().parse().ok()?).filter(|range| !range.is_empty())
        };
        let problem = |item: &Json| format!("{item} is neither a number from 0 nor a rising range such as \"0-5\"");
        items.iter().map(|item| parse(item).ok_or_else(|| problem(item))).collect::<Result<_, _>>().map(Self)
    }
}

impl fmt::Display for NumberSet {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let spell = |range: &RangeInclusive<u64>| match (range.start(), range.end()) {
            (first, last) if first == last => first.to_string(),
            (first, last) => format!("{first}-{last}"),
        };
        write!(f, "[{}]", self.0.iter().map(spell).collect::<Vec<_>>().join(", "))
    }
}
