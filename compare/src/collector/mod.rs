//! Comparing two roots of the verl collector: each stage's layer dump and the key data, in the order in which they ran.

mod judge;
pub mod rows;

use std::collections::{BTreeMap, BTreeSet};

use tensortap_capture::config::NumberSet;
use tensortap_format::entry::Step;

use crate::Result;
use crate::align::{GOLDEN, SIDE_NAMES};
use crate::metrics::Evidence;
use crate::read::Dump;
use crate::read::collector::Root;
use crate::read::stage::Stage;
use crate::report::percent;
use crate::share::Selection;
use crate::verdict::{Answer, Culprit, Part, Sensitivity, Verdict};
use judge::{Judge, bfloat16_allowance};
use rows::{Row, Rows};

/// Compares one stage's dumps, given the noise run's too. With a stage, it writes that stage's rows.
pub type CompareLayers<'a> = &'a dyn Fn([&Dump; 2], Option<&Dump>, &Selection, Option<Stage>) -> Result<Answer>;

pub struct RootComparison<'a> {
    pub roots: [&'a Root; 2],
    pub noise: Option<&'a Root>,
    pub selection: &'a Selection,
    pub compare_layers: CompareLayers<'a>,
}

pub struct RootAnswer {
    pub answer: Answer,
    /// Of the culprit.
    pub place: Place,
    /// Of each layer dump.
    pub verdicts: BTreeMap<Stage, Verdict>,
    pub key_data: Rows,
}

#[derive(Clone, Copy, Default)]
pub struct Place {
    pub stage: Option<Stage>,
    pub is_key_data: bool,
}

impl Place {
    /// Within a stage, the layers come before the key data that they make. Tags of no stage come last.
    fn order(self) -> impl Ord {
        (self.stage.is_none(), self.stage, self.is_key_data)
    }
}

impl RootComparison<'_> {
    pub fn run(&self) -> Result<RootAnswer> {
        let mut whole = Answer { missing: Vec::new(), ..Part::default().answer(Vec::new()) };
        let (mut verdicts, mut suspects) = (BTreeMap::new(), Vec::new());
        self.note_absent_stages(&mut whole);
        for (stage, dumps) in self.paired_stages() {
            let noise = self.noise.and_then(|noise| noise.stages.get(&stage));
            let mut answer = (self.compare_layers)(dumps, noise, self.selection, Some(stage))?;
            verdicts.insert(stage, answer.verdict);
            let ranking = std::mem::take(&mut answer.ranking);
            suspects.extend(
                answer
                    .culprit
                    .take()
                    .map(|culprit| (culprit, Place { stage: Some(stage), is_key_data: false }, ranking)),
            );
            add_stage(&mut whole, stage, answer);
        }
        let key_data = Rows::of(self.roots.map(|root| &root.key_data), self.selection)?;
        add_key_data(&mut whole, &key_data);
        suspects.extend(self.culprit_in(&key_data.rows)?.map(|(culprit, place)| (culprit, place, Vec::new())));
        if whole.coverage.tensors_compared == 0 && whole.missing.is_empty() {
            whole.missing.push("no tensor was compared: the roots hold no step that was selected".into());
        }

        let mut place = Place::default();
        if let Some((culprit, found_in, ranking)) =
            suspects.into_iter().min_by_key(|(culprit, place, _)| (culprit.step, place.order()))
        {
            (whole.culprit, place, whole.ranking) = (Some(culprit), found_in, ranking);
        }
        let differing = key_data.rows.iter().find(|row| row.differs());
        let differs = differing.is_some() || verdicts.values().any(|verdict| *verdict != Verdict::Identical);
        whole.verdict = Verdict::of(whole.culprit.is_some(), !whole.missing.is_empty(), differs);
        if whole.culprit.is_none() && self.noise.is_none() && differing.is_some_and(|row| row.stage.is_some()) {
            let allowed = percent(bfloat16_allowance());
            whole.notes.push(format!("key data may differ by {allowed}, as in bfloat16; --noise measures it"));
        }
        Ok(RootAnswer { answer: whole, place, verdicts, key_data })
    }

    fn paired_stages(&self) -> impl Iterator<Item = (Stage, [&Dump; 2])> {
        let [target, golden] = self.roots;
        target.stages.iter().filter_map(|(stage, dump)| Some((*stage, [dump, golden.stages.get(stage)?])))
    }

    fn note_absent_stages(&self, whole: &mut Answer) {
        for (side, name) in SIDE_NAMES.into_iter().enumerate() {
            let (root, other) = (self.roots[side], self.roots[1 - side]);
            whole.missing.extend(root.manifest.gaps.iter().map(|gap| format!("the {name} is incomplete: {gap}")));
            for stage in root.stages.keys().filter(|stage| !other.stages.contains_key(stage)) {
                if *stage == Stage::Generate && other.manifest.was_replayed {
                    whole.notes.push(format!("generation was not compared, as only the {name} ran it"));
                } else {
                    whole.missing.push(format!("{} has a layer dump in the {name} only", stage.name()));
                }
            }
        }
    }

    fn culprit_in(&self, rows: &[Row]) -> Result<Option<(Culprit, Place)>> {
        let Some(first) = rows.iter().position(Row::differs) else { return Ok(None) };
        let noise = self.noise.map(|noise| Rows::of([&noise.key_data, &self.roots[GOLDEN].key_data], self.selection));
        let noise = noise.transpose()?;
        let (step, stage) = (rows[first].step, rows[first].stage);
        let is_exact = stage.map_or(Ok(false), |stage| self.is_exact_until(step, stage, &rows[..first]))?;
        let judge = Judge::new(is_exact.then_some((step, stage)), noise.as_ref().map_or(&[], |noise| &noise.rows));
        Ok(rows[first..]
            .iter()
            .find_map(|row| Some((judge.culprit(row)?, Place { stage: row.stage, is_key_data: true }))))
    }

    /// Whether a model has run up to the end of this stage, and gave the same bits in both runs wherever it was seen.
    fn is_exact_until(&self, step: Step, stage: Stage, equal_rows: &[Row]) -> Result<bool> {
        // A replayed rollout is equal whatever the machine, and so are rewards by a rule.
        let is_from_a_model = |row: &Row| !matches!(row.stage, None | Some(Stage::Generate | Stage::Advantage));
        let mut is_exact =
            equal_rows.iter().any(|row| is_from_a_model(row) && row.agreement.is_some() && row.norm > 0.0);
        for (earlier, dumps) in self.paired_stages() {
            let units = dumps[GOLDEN].units.iter().filter(|unit| self.selection.holds(unit));
            let steps: BTreeSet<_> = units.map(|unit| unit.step).filter(|&at| (at, earlier) <= (step, stage)).collect();
            if steps.is_empty() {
                continue;
            }
            let steps = NumberSet::try_from(steps.into_iter().map(|step| step.0.into()).collect::<Vec<_>>());
            let selection = Selection { steps: steps.expect("they are numbers"), ranks: self.selection.ranks.clone() };
            if (self.compare_layers)(dumps, None, &selection, None)?.verdict != Verdict::Identical {
                return Ok(false);
            }
            is_exact = true;
        }
        Ok(is_exact)
    }
}

fn add_stage(whole: &mut Answer, stage: Stage, answer: Answer) {
    let placed = |remark: String| format!("{}: {remark}", stage.name());
    whole.missing.extend(answer.missing.into_iter().map(placed));
    whole.notes.extend(answer.notes.into_iter().map(placed));
    whole.coverage.add(answer.coverage);
    whole.evidence = whole.evidence.into_iter().chain(answer.evidence).min();
    whole.sensitivity = whole.sensitivity.into_iter().chain(answer.sensitivity).reduce(Sensitivity::worse);
    whole.reports.extend(answer.reports);
}

fn add_key_data(whole: &mut Answer, key_data: &Rows) {
    whole.missing.extend(key_data.missing.iter().cloned());
    whole.notes.extend(key_data.notes.iter().cloned());
    let coverage = &mut whole.coverage;
    for row in &key_data.rows {
        let count = match (&row.shapes, &row.agreement) {
            ([_, None], _) => &mut coverage.target_only,
            ([None, _], _) => &mut coverage.golden_only,
            (_, None) => &mut coverage.incomparable,
            (_, Some(_)) => &mut coverage.tensors_compared,
        };
        *count += 1;
        coverage.paired += u64::from(row.shapes.iter().all(Option::is_some));
        whole.evidence = whole.evidence.or(row.agreement.as_ref().map(|_| Evidence::Elements));
    }
}
