//! One row for each value: msprobe's columns for the mode, then ours. All are views of the one metrics pass.

use std::io::{self, Write};

use foldhash::HashMap;
use tensortap_format::entry::Step;

use super::cells::{self, ABSENT, Cell};
use super::errors::{statistic_errors, tensor_errors};
use super::terminal::plain;
use crate::align::{GOLDEN, TARGET};
use crate::metrics::{Difference, Measured, Relation};
use crate::model::{Frame, Trace, Value, ValueIx};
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

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    Statistics,
    Tensor,
    Checksum,
}

/// The rows of one step of one rank.
pub struct Table<'a> {
    pub(super) measured: &'a Measured,
    pub(super) judgement: &'a Judgement,
    step: Step,
    /// The text of each distinct stack of the target, by the [`address`] of its source.
    stacks: HashMap<usize, String>,
}

/// The target's value and the golden run's.
pub type Row = [Option<ValueIx>; 2];

#[derive(Clone, Copy)]
pub enum Grade {
    Pass,
    Warning,
    Error,
}

impl Grade {
    fn name(self) -> &'static str {
        match self {
            Self::Pass => "pass",
            Self::Warning => "warning",
            Self::Error => "error",
        }
    }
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
    pub fn new(measured: &'a Measured, judgement: &'a Judgement, step: Step) -> Self {
        let mut stacks = HashMap::default();
        for stack in measured.target().calls.iter().map(|call| &call.stack) {
            if let Some(source) = stack.source() {
                stacks.entry(address(source)).or_insert_with(|| cells::stack_text(stack));
            }
        }
        Self { measured, judgement, step, stacks }
    }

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
    pub fn rows(&self) -> Vec<Row> {
        Self::rows_of(self.measured)
    }

    pub(super) fn rows_of(measured: &Measured) -> Vec<Row> {
        let (traces, values) = (&measured.traces, &measured.alignment.values);
        let targets = traces[TARGET].value_indices().map(|value| [Some(value), values.of(TARGET, value)]);
        let lone = traces[GOLDEN].value_indices().filter(|&value| values.of(GOLDEN, value).is_none());
        targets.chain(lone.map(|value| [None, Some(value)])).collect()
    }

    /// One line for each of the target's tensors.
    pub fn log(&self, place: &str, out: &mut impl Write) -> io::Result<()> {
        let target = self.measured.target();
        for value in target.value_indices().filter(|&value| target[value].tensor().is_some()) {
            let (.., origin) = Self::outcome(self.judgement, [Some(value), None], self.measured.difference(value));
            writeln!(out, "{place} {}: {origin}", plain(&target.value_name(value)))?;
        }
        Ok(())
    }

    pub fn fill(&'a self, mode: Mode, row: Row, cells: &mut Vec<Cell<'a>>) -> Grade {
        let traces = &self.measured.traces;
        let values = [TARGET, GOLDEN].map(|side| row[side].map(|value| &traces[side][value]));
        let difference = row[TARGET].and_then(|value| self.measured.difference(value));
        let on_each = |cell: fn(&'a Value) -> Cell<'a>| values.map(|value| value.map_or(ABSENT, cell));
        let statistics = values.map(|value| value.map_or([ABSENT; 4], cells::statistics));
        let requires_grad = on_each(cells::requires_grad);
        let is_consistent = requires_grad[TARGET] == requires_grad[GOLDEN];

        cells.clear();
        cells.extend(
            [TARGET, GOLDEN]
                .map(|side| row[side].map_or(ABSENT, |value| Cell::Text(traces[side].value_name(value).into()))),
        );
        cells.extend(on_each(cells::dtype));
        cells.extend(on_each(cells::shape));
        cells.extend(requires_grad);
        match mode {
            Mode::Statistics => {
                let errors = [0, 1, 2, 3].map(|at| statistic_errors(&statistics[TARGET][at], &statistics[GOLDEN][at]));
                cells.extend(errors.each_ref().map(|[absolute, _]| absolute.clone()));
                cells.extend(errors.map(|[_, relative]| relative));
            }
            Mode::Tensor => cells.extend(tensor_errors(values[TARGET].and_then(Value::content), difference)),
            Mode::Checksum => cells.extend(on_each(cells::checksum)),
        }
        if mode != Mode::Checksum {
            statistics.into_iter().for_each(|side| cells.extend(side));
        }
        let (grade, message, origin) = Self::outcome(self.judgement, row, difference);
        let stack = row[TARGET].and_then(|value| self.stacks.get(&address(source(&traces[TARGET], value)?)));
        cells.extend([
            Cell::truth(is_consistent),
            Cell::Word(grade.name()),
            Cell::Word(message),
            stack.map_or(ABSENT, |text| Cell::Text(text.into())),
        ]);
        if mode == Mode::Tensor {
            cells.push(cells::file_names(values));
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
        grade
    }

    pub fn grade(&self, row: Row) -> Grade {
        Self::outcome(self.judgement, row, row[TARGET].and_then(|value| self.measured.difference(value))).0
    }

    /// `Result`, `Err_message` and `Origin`. They follow our verdict and not msprobe's thresholds.
    pub(super) fn outcome(
        judgement: &Judgement,
        row: Row,
        difference: Option<&Difference>,
    ) -> (Grade, &'static str, &'static str) {
        let (Some(value), Some(difference)) = (row[TARGET], difference) else {
            return match row[TARGET] {
                Some(_) => (Grade::Warning, r#"["warning: the golden run has no such value"]"#, "target only"),
                None => (Grade::Warning, r#"["warning: the target has no such value"]"#, "golden only"),
            };
        };
        match judgement.ruling(value).standing {
            Standing::Identical => (Grade::Pass, "[]", "identical"),
            Standing::Rounding => (Grade::Pass, "[]", "rounding"),
            Standing::Inherited => (Grade::Warning, r#"["warning: the error was introduced earlier"]"#, "inherited"),
            Standing::Introduced => {
                (Grade::Error, r#"["error: neither the inputs nor rounding explain the error"]"#, "introduced")
            }
            Standing::NotCompared if difference.relation == Relation::ShapesDiffer => {
                (Grade::Warning, r#"["warning: the shapes differ"]"#, "not compared")
            }
            Standing::NotCompared => (Grade::Warning, r#"["warning: the values cannot be compared"]"#, "not compared"),
        }
    }
}

/// Where a value's record was called from. Like msprobe, only a record's first row has it.
fn source(trace: &Trace, value: ValueIx) -> Option<&Frame> {
    let call = &trace[trace[value].call];
    (call.values.first() == Some(&value)).then(|| call.stack.source()).flatten()
}

/// Stacks share their frames, so a frame's address stands for the whole stack from there outwards.
fn address(frame: &Frame) -> usize {
    std::ptr::from_ref(frame).addr()
}
