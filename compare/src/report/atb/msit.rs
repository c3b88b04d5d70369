//! The columns of `msit llm compare`: one row for each pair of outputs.

use std::path::Path;

use tensortap_format::entry::{Kind, Role};

use super::{Form, Rows, text};
use crate::align::atb::{is_head, is_prefill, layers};
use crate::align::{GOLDEN, TARGET};
use crate::metrics::{Difference, Relation};
use crate::model::{CallIx, Trace, Value, ValueIx, plain_statistics};
use crate::read::Unit;
use crate::read::atb::names::{Slot, mentions};
use crate::read::atb::{MODELS, is_atb};
use crate::report::cells::{self, Cell};
use crate::report::columns::{Grade, Table};

const BLANK: Cell = Cell::Word("");
const EPSILON: f64 = f32::EPSILON as f64;
const METRICS: [&str; 7] = [
    "cosine_similarity",
    "max_relative_error",
    "mean_relative_error",
    "max_absolute_error",
    "mean_absolute_error",
    "kl_divergence",
    "relative_euclidean_distance",
];

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Level {
    /// The layers, the embedding, the last norm and the head
    Layer,
    /// Each layer's attention and MLP
    Module,
    /// Every operation
    Api,
    /// The head
    Logits,
}

pub fn form(of_statistics: bool) -> Form {
    let described = ["data_path", "op_type", "dtype", "shape", "max_value", "min_value", "mean_value"];
    let described = &described[..if of_statistics { 2 } else { described.len() }];
    let mut headers = vec!["token_id".into(), "data_id".into()];
    headers.extend(["golden", "my"].iter().flat_map(|side| described.iter().map(move |what| format!("{side}_{what}"))));
    if of_statistics {
        let errors = |statistic| ["absolute", "relative"].map(|kind| format!("{statistic}_stat_{kind}_error"));
        headers.extend(["max", "min", "mean", "l2norm"].into_iter().flat_map(errors));
    } else {
        headers.extend(METRICS.into_iter().chain(["cmp_fail_reason"]).map(String::from));
    }
    // The spelling is msit's.
    Form { stem: if of_statistics { "statstics_cmp_report" } else { "msit_cmp_report" }, is_workbook: false, headers }
}

pub fn rows(table: &Table, units: [&Unit; 2], level: Level, of_statistics: bool) -> Rows {
    let (measured, traces) = (table.measured, &table.measured.traces);
    let atb = if is_atb(&traces[TARGET]) { TARGET } else { GOLDEN };
    let (token, layers) = (token(&traces[atb], units[atb]), layers(&traces[atb]));
    let is_wanted = |pair: &[ValueIx; 2]| {
        let (trace, value) = (&traces[atb], &traces[atb][pair[atb]]);
        let is_output = value.role == Role::Output || Slot::of(value).is_some_and(|slot| slot.is_output);
        is_output && trace[value.call].kind != Kind::Operator && level.holds(trace, value.call, &layers)
    };
    let pairs = table.rows().into_iter().filter_map(|[target, golden]| Some([target?, golden?])).filter(is_wanted);
    let row = |(pair, number): ([ValueIx; 2], u32)| {
        let values = [TARGET, GOLDEN].map(|side| &traces[side][pair[side]]);
        let statistics = values.map(|value| value.content().map_or([None; 4], |c| plain_statistics(&c.summary)));
        let difference = measured.difference(pair[TARGET]).expect("it is paired");
        let mut cells = vec![text(&token), Cell::Number(number.into())];
        for side in [GOLDEN, TARGET] {
            let (trace, value) = (&traces[side], values[side]);
            cells.extend([text(data_path(trace, pair[side], &units[side].path)), text(&trace[value.call].class)]);
            if !of_statistics {
                cells.extend([cells::dtype(value).into_owned(), cells::shape(value).into_owned()]);
                cells.extend(statistics[side][..3].iter().map(|number| number.map_or(BLANK, Cell::Number)));
            }
        }
        if of_statistics {
            let both = statistics[TARGET].into_iter().zip(statistics[GOLDEN]).map(|(own, golden)| own.zip(golden));
            cells.extend(both.flat_map(|both| match both.filter(|_| difference.was_compared()) {
                Some((own, golden)) => {
                    [1.0, golden.abs().max(EPSILON)].map(|by| Cell::Number((own - golden).abs() / by))
                }
                None => [BLANK; 2],
            }));
        } else {
            let (numbers, failure) = metrics(values, difference);
            cells.extend(numbers.map(|(_, number)| number.map_or(BLANK, Cell::Number)));
            cells.push(text(failure));
        }
        (cells, Grade::Pass)
    };
    pairs.zip(0..).map(row).collect()
}

impl Level {
    fn holds(self, trace: &Trace, index: CallIx, layers: &[CallIx]) -> bool {
        let call = &trace[index];
        match self {
            Self::Layer => call.parent.is_none(),
            Self::Module => {
                call.parent.is_some_and(|layer| layers.contains(&layer)) && mentions(&call.class, &["attention", "mlp"])
            }
            Self::Api => true,
            Self::Logits => call.parent.is_none() && is_head(&call.class),
        }
    }
}

/// With a model each for prefill and decode, msit takes folder 0 for the warm-up, and the next prefill for token 0.
fn token(trace: &Trace, unit: &Unit) -> String {
    let has_two_models = trace.facts.get(MODELS).is_some_and(|count| count == "2");
    match unit.step.0 {
        0 if has_two_models => "warmup".into(),
        1 if has_two_models && trace.roots.iter().any(|&root| is_prefill(&trace[root].class)) => "0".into(),
        step => step.to_string(),
    }
}

/// Where msit's probe puts the tensor, whoever made this dump.
fn data_path(trace: &Trace, index: ValueIx, folder: &Path) -> String {
    let (value, folder) = (&trace[index], folder.components().as_path().display());
    match Slot::of(value).filter(|_| is_atb(trace)) {
        Some(slot) => format!("{folder}/{}/{}/{}.bin", trace[value.call].name, slot.folder(), slot.stem()),
        None => format!("{folder}/{}", trace.value_name(index)),
    }
}

/// Each metric by its name, and why some are missing.
pub fn metrics(values: [&Value; 2], difference: &Difference) -> ([(&'static str, Option<f64>); 7], String) {
    let contents = values.map(Value::content);
    let mut failures = Vec::new();
    match difference.relation {
        Relation::ShapesDiffer => failures.push("data shape doesn't match.".into()),
        Relation::Incomparable => {
            let [own, golden] = values.map(|value| &value.datum);
            let why = if contents.iter().all(Option::is_some) { "have no common scale" } else { "cannot be compared" };
            failures.push(format!("golden_data ({golden}) and my_data ({own}) {why}."));
        }
        _ => {}
    }
    for (side, name) in [(GOLDEN, "golden"), (TARGET, "my")] {
        if contents[side].is_some_and(|content| content.summary.non_finite() > 0) {
            failures.push(format!("{name}_data includes NAN or inf."));
        }
    }
    let numbers = match difference.elementwise {
        _ if !failures.is_empty() => [None; 7],
        Some(all) => {
            let (count, sums) = (all.count.max(1) as f64, all.msit);
            let norms = [all.target_squares, all.golden_squares].map(f64::sqrt);
            let cosine = match norms.map(|norm| norm == 0.0) {
                [false, false] => (all.dot / norms[0] / norms[1] * 1e10).round() / 1e10,
                [own, golden] => f64::from(own && golden),
            };
            let distance = if norms[1] > EPSILON { all.error_squares.sqrt() / norms[1] } else { 0.0 };
            let (relative, absolute) = (sums.relative / count, sums.absolute / count);
            [cosine, sums.max_relative, relative, sums.max_absolute, absolute, sums.kl_divergence(), distance].map(Some)
        }
        None => {
            failures.push("a dump has statistics only, so the distance is an estimate.".into());
            [None, None, None, None, None, None, Some(difference.relative())]
        }
    };
    (std::array::from_fn(|at| (METRICS[at], numbers[at])), failures.join(" "))
}
