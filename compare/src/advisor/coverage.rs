//! What a step's dump lacks.

use super::exchange::Exchanges;
use super::survey::Survey;
use crate::report::ranges;

#[derive(Default)]
pub struct Lacks {
    /// Values are absent, so a fault could be among them.
    pub data: Vec<String>,
    /// Every value that the user asked for is there, but a bad one cannot be followed everywhere.
    pub links: Vec<String>,
}

impl Lacks {
    /// `is_one_rank` if the user named a single rank's folder.
    pub fn of(surveys: &[Survey], exchanges: &Exchanges, is_one_rank: bool) -> Self {
        let mut lacks = Self::default();
        if !exchanges.missing_ranks.is_empty() {
            let absent =
                format!("the dump lacks {}", ranges("rank", exchanges.missing_ranks.iter().map(|&rank| rank.into())));
            if is_one_rank { &mut lacks.links } else { &mut lacks.data }.push(absent);
        }
        let ranks = |has: &dyn Fn(&Survey) -> bool| {
            ranges("rank", surveys.iter().filter(|&survey| has(survey)).map(|survey| survey.folder.rank.0.into()))
        };
        if let Some(gap) = surveys.iter().find_map(|survey| survey.gaps.first()) {
            lacks.data.push(format!("the dump of {} is incomplete: {gap}", ranks(&|survey| !survey.gaps.is_empty())));
        }
        if surveys.iter().any(|survey| survey.is_filtered) {
            lacks.links.push("the config left some calls out of the dump".into());
        }
        let mut unpaired = exchanges.all.iter().filter_map(|exchange| {
            let absent = exchange.absent.filter(|rank| exchanges.missing_ranks.binary_search(rank).is_err());
            (exchange.is_mismatched || absent.is_some()).then_some((exchange, absent))
        });
        if let Some((exchange, absent)) = unpaired.next() {
            let (unit, message) = exchange.parties[0];
            let problem = absent.map_or("the ranks differ in the kind or the length of the call".into(), |rank| {
                format!("rank {rank} has no such call")
            });
            let more = Some(unpaired.count()).filter(|&count| count > 0).map(|count| format!(" (and {count} more)"));
            let (name, number, rank) = (&message.name, message.key.sequence, surveys[unit].folder.rank);
            lacks.links.push(format!(
                "{name} number {number} of its group on rank {rank} is mismatched: {problem}{}",
                more.unwrap_or_default()
            ));
        }
        lacks
    }
}
