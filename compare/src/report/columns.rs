//! One row for each value: msprobe's columns for the mode, then ours. All are views of the one metrics pass.

use std::borrow::Cow;

use tensortap_format::entry::{Content, Step};

use crate::align::{GOLDEN, TARGET};
use crate::metrics::{Difference, Elementwise, Measured, Relation};
use crate::model::{Datum, Trace, Value, ValueIx};
use crate::verdict::{Judgement, Standing};

const FIRST: &str = "NPU Name,Bench Name,NPU Dtype,Bench Dtype,NPU Tensor Shape,Bench Tensor Shape,NPU Requires_grad,Bench Requires_grad";
const STATISTIC_ERRORS: &str =
    "Max diff,Min diff,Mean diff,L2norm diff,MaxRelativeErr,MinRelativeErr,MeanRelativeErr,NormRelativeErr";
const TENSOR_ERRORS: &str =
    "Cosine,EucDist,MaxAbsErr,MaxRelativeErr,One Thousandth Err Ratio,Five Thousandths Err Ratio";
const STATISTICS: &str = "NPU max,NPU min,NPU mean,NPU l2norm,Bench max,Bench min,Bench mean,Bench l2norm";
const CHECKSUMS: &str = "NPU MD5,BENCH MD5";
const LAST: &str = "Requires_grad Consistent,Result,Err_message,NPU_Stack_Info";
const OURS: &str = "Relative L2 Error,Expected Round-off,Allowed Error,Origin,Step,Module,Phase";
const ABSENT: Cell = Cell::Word("N/A");

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    Statistics,
    Tensor,
    Checksum,
}

#[derive(Clone)]
pub enum Cell<'a> {
    /// From the dump, so it must never be taken for a formula.
    Text(Cow<'a, str>),
    Word(&'static str),
    Number(f64),
    Percent(f64),
}

/// The rows of one step of one rank.
pub struct Table<'a> {
    pub measured: &'a Measured,
    pub judgement: &'a Judgement,
    pub step: Step,
}

impl Mode {
    pub fn headers(self) -> Vec<&'static str> {
        let groups: &[&str] = match self {
            Self::Statistics => &[FIRST, STATISTIC_ERRORS, STATISTICS, LAST, OURS],
            Self::Tensor => &[FIRST, TENSOR_ERRORS, STATISTICS, LAST, "Data_name", OURS],
            Self::Checksum => &[FIRST, CHECKSUMS, LAST, OURS],
        };
        groups.iter().flat_map(|group| group.split(',')).collect()
    }
}

impl<'a> Table<'a> {
    pub fn mode(&self) -> Mode {
        let on_both = |has: fn(&Value) -> bool| {
            let with_values = self.measured.traces.iter().filter(|trace| !trace.values.is_empty());
            with_values.map(|trace| trace.values.iter().any(has)).min().unwrap_or(false)
        };
        if on_both(|value| value.tensor().is_some_and(|tensor| tensor.numbers.stored.is_some())) {
            Mode::Tensor
        } else if on_both(|value| value.content().is_some_and(|content| content.checksum.is_some())) {
            Mode::Checksum
        } else {
            Mode::Statistics
        }
    }

    /// The target's values in time order, then those that only the golden run has.
    pub fn rows(&self) -> Vec<[Option<ValueIx>; 2]> {
        let (traces, values) = (&self.measured.traces, &self.measured.alignment.values);
        let targets = traces[TARGET].value_indices().map(|value| [Some(value), values.of(TARGET, value)]);
        let lone = traces[GOLDEN].value_indices().filter(|&value| values.of(GOLDEN, value).is_none());
        targets.chain(lone.map(|value| [None, Some(value)])).collect()
    }

    pub fn fill(&self, mode: Mode, row: [Option<ValueIx>; 2], cells: &mut Vec<Cell<'a>>) {
        let traces = &self.measured.traces;
        let values = [TARGET, GOLDEN].map(|side| row[side].map(|value| &traces[side][value]));
        let difference = row[TARGET].and_then(|value| self.measured.difference(value));
        let on_each = |cell: fn(&'a Value) -> Cell<'a>| values.map(|value| value.map_or(ABSENT, cell));
        let statistics = values.map(|value| value.map_or([None; 4], statistics));

        cells.clear();
        cells.extend(
            [TARGET, GOLDEN]
                .map(|side| row[side].map_or(ABSENT, |value| Cell::Text(traces[side].value_name(value).into()))),
        );
        cells.extend(on_each(dtype).into_iter().chain(on_each(shape)).chain(on_each(requires_grad)));
        match mode {
            Mode::Statistics => statistic_errors(statistics, difference, cells),
            Mode::Tensor => cells.extend(tensor_errors(values[TARGET].and_then(Value::content), difference)),
            Mode::Checksum => cells.extend(on_each(checksum)),
        }
        if mode != Mode::Checksum {
            for (value, statistics) in values.into_iter().zip(statistics) {
                cells.extend(
                    statistics.map(|number| number.map_or_else(|| value.map_or(ABSENT, as_text), Cell::Number)),
                );
            }
        }
        let grads = values.map(|value| value.map(|value| value.tensor().map(|tensor| tensor.requires_grad)));
        cells.push(truth(grads[TARGET] == grads[GOLDEN]));
        let (result, message, origin) = self.outcome(row, difference);
        cells.extend([result, message].map(Cell::Word));
        cells.push(row[TARGET].map_or(ABSENT, |value| stack(&traces[TARGET], value)));
        if mode == Mode::Tensor {
            let [target, golden] = values.map(|value| value.and_then(file_name).unwrap_or("-1".into()));
            cells.push(Cell::Text(format!("['{target}', '{golden}']").into()));
        }

        let ruling = row[TARGET]
            .map(|value| self.judgement.ruling(value))
            .filter(|ruling| ruling.standing != Standing::NotCompared);
        let ours = ruling
            .zip(difference)
            .map(|(ruling, difference)| [difference.relative(), ruling.roundoff, ruling.allowed].map(Cell::Number));
        cells.extend(ours.unwrap_or([ABSENT; 3]));
        cells.extend([Cell::Word(origin), Cell::Number(self.step.0 as f64)]);
        let (trace, value) =
            traces.iter().zip(row).find_map(|(trace, value)| Some((trace, value?))).expect("a row has a side");
        cells.extend([
            Cell::Text(trace.module_path(trace[value].call).into()),
            Cell::Word(trace.phase_of(value).name()),
        ]);
    }

    /// `Result`, `Err_message` and `Origin`. They follow our verdict and not msprobe's thresholds.
    fn outcome(
        &self,
        row: [Option<ValueIx>; 2],
        difference: Option<&Difference>,
    ) -> (&'static str, &'static str, &'static str) {
        let (Some(value), Some(difference)) = (row[TARGET], difference) else {
            return match row[TARGET] {
                Some(_) => ("warning", r#"["warning: the golden run has no such value"]"#, "target only"),
                None => ("warning", r#"["warning: the target has no such value"]"#, "golden only"),
            };
        };
        match self.judgement.ruling(value).standing {
            Standing::Identical => ("pass", "[]", "identical"),
            Standing::Rounding => ("pass", "[]", "rounding"),
            Standing::Inherited => ("warning", r#"["warning: the error was introduced earlier"]"#, "inherited"),
            Standing::Introduced => {
                ("error", r#"["error: neither the inputs nor rounding explain the error"]"#, "introduced")
            }
            Standing::NotCompared if difference.relation == Relation::ShapesDiffer => {
                ("warning", r#"["warning: the shapes differ"]"#, "not compared")
            }
            Standing::NotCompared => ("warning", r#"["warning: the values cannot be compared"]"#, "not compared"),
        }
    }
}

fn truth(value: bool) -> Cell<'static> {
    Cell::Word(if value { "True" } else { "False" })
}

fn dtype(value: &Value) -> Cell<'_> {
    match &value.datum {
        Datum::Tensor(tensor) => Cell::Text(format!("torch.{}", tensor.numbers.content.dtype).into()),
        Datum::Bool(_) => Cell::Word("<class 'bool'>"),
        Datum::Int(_) => Cell::Word("<class 'int'>"),
        Datum::Float(_) => Cell::Word("<class 'float'>"),
        Datum::Text(_) => Cell::Word("<class 'str'>"),
        Datum::Unreadable(_) => ABSENT,
    }
}

fn shape(value: &Value) -> Cell<'_> {
    value.content().map_or(Cell::Word("[]"), |content| Cell::Text(format!("{:?}", &content.shape[..]).into()))
}

fn requires_grad(value: &Value) -> Cell<'_> {
    value.tensor().map_or(Cell::Word("None"), |tensor| truth(tensor.requires_grad))
}

fn checksum(value: &Value) -> Cell<'_> {
    value
        .content()
        .and_then(|content| content.checksum)
        .map_or(ABSENT, |checksum| Cell::Text(checksum.to_string().into()))
}

fn as_text(value: &Value) -> Cell<'_> {
    if value.tensor().is_some() { Cell::Word("None") } else { Cell::Text(value.datum.to_string().into()) }
}

fn file_name(value: &Value) -> Option<Cow<'_, str>> {
    Some(value.tensor()?.numbers.stored.as_ref()?.file.path().file_name()?.to_string_lossy())
}

/// On a record's first row only.
fn stack(trace: &Trace, value: ValueIx) -> Cell<'_> {
    let call = &trace[trace[value].call];
    let source = call.stack.source().filter(|_| call.values.first() == Some(&value));
    source.map_or(Cell::Word("None"), |frame| Cell::Text(frame.to_string().into()))
}

/// Max, min, mean and norm as msprobe gives them, where a NaN or Inf spoils the statistic.
fn statistics(value: &Value) -> [Option<f64>; 4] {
    match &value.datum {
        Datum::Tensor(tensor) => crate::model::plain_statistics(&tensor.numbers.content.summary),
        Datum::Int(number) => [Some(*number as f64); 4],
        Datum::Float(number) => [Some(*number); 4],
        _ => [None; 4],
    }
}

fn statistic_errors(statistics: [[Option<f64>; 4]; 2], difference: Option<&Difference>, cells: &mut Vec<Cell>) {
    let both = |word| [Cell::Word(word), Cell::Word(word)];
    let errors: [_; 4] =
        std::array::from_fn(|index| match (statistics[TARGET][index], statistics[GOLDEN][index], difference) {
            (.., None) => both("N/A"),
            (Some(a), Some(b), _) if a == b || (a.is_nan() && b.is_nan()) => both("0"),
            (Some(a), Some(b), _) if a.is_nan() || b.is_nan() => both("Nan"),
            (Some(a), Some(b), _) if a.is_infinite() || b.is_infinite() => both(if a > b { "inf" } else { "-inf" }),
            (Some(a), Some(0.0), _) => [Cell::Number(a), Cell::Word("inf")],
            (Some(a), Some(b), _) => [Cell::Number(a - b), Cell::Percent(((a - b) / b).abs() * 100.0)],
            (None, None, Some(difference))
                if difference.relation != Relation::Unequal
                    && (difference.distance == 0.0 || difference.norm() != 1.0) =>
            {
                both("0")
            }
            _ => both("Diff"),
        });
    cells.extend((0..2).flat_map(|half| errors.each_ref().map(|pair| pair[half].clone())));
}

fn tensor_errors<'a>(content: Option<&Content>, difference: Option<&Difference>) -> [Cell<'a>; 6] {
    let rounded = |number: f64, decimals: i32| {
        let scaled = number * 10f64.powi(decimals);
        Cell::Number(if scaled.abs() < 2f64.powi(52) { scaled.round() / 10f64.powi(decimals) } else { number })
    };
    let word = match difference {
        None | Some(Difference { relation: Relation::NonFinite, .. }) => "N/A",
        Some(Difference { relation: Relation::ShapesDiffer, .. }) => "shape unmatched",
        _ => "unsupported",
    };
    let measured = difference
        .and_then(|difference| difference.elementwise)
        .filter(|all| all.count > 0 && all.non_finite_mismatches == 0);
    let Some(all @ Elementwise { count, .. }) = measured else { return std::array::from_fn(|_| Cell::Word(word)) };
    let (max_absolute, max_relative) = (rounded(all.max_absolute, 12), rounded(all.max_relative, 12));
    if content.is_some_and(|content| content.elements() == 1) {
        let unsupported = || Cell::Word("unsupported");
        return [unsupported(), unsupported(), max_absolute, max_relative, unsupported(), unsupported()];
    }
    let norms = [all.target_squares, all.golden_squares].map(f64::sqrt);
    let cosine = match (norms.map(|norm| norm <= f64::EPSILON), all.dot / norms[0] / norms[1]) {
        ([true, true], _) => Cell::Number(1.0),
        ([false, false], cosine) => rounded(cosine, if cosine > 0.9999 { 6 } else { 12 }),
        _ => Cell::Word("Nan"),
    };
    let share = |within: u64| rounded(within as f64 / count as f64, 12);
    let distance = Cell::Number(all.error_squares.sqrt());
    [cosine, distance, max_absolute, max_relative, share(all.within_thousandth), share(all.within_five_thousandths)]
}
