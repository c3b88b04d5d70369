//! The columns of `msprobe compare -m atb`: one row for each pair of tensors.

use super::{Form, Rows, text};
use crate::align::{GOLDEN, TARGET};
use crate::model::{Trace, ValueIx, plain_statistics};
use crate::read::Unit;
use crate::read::atb::bin::Description;
use crate::read::atb::is_atb;
use crate::read::atb::names::Slot;
use crate::report::cells::{ABSENT, Cell};
use crate::report::columns::{Mode, Table};
use crate::report::errors::tensor_errors;

const DESCRIPTION: [&str; 5] = ["Data Name", "Device and PID", "Execution Count", "Data Type", "Data Shape"];
const STATISTICS: [&str; 4] = ["Max", "Min", "Mean", "Norm"];
const TENSOR_ERRORS: [&str; 6] = [
    "Cosine",
    "Euc Distance",
    "Max Absolute Err",
    "Max Relative Err",
    "One Thousandth Err Ratio",
    "Five Thousandth Err Ratio",
];

pub fn form(mode: Mode) -> Form {
    let of_both = |name: &str| ["Target", "Golden"].map(|side| format!("{side} {name}"));
    let mut headers: Vec<_> = DESCRIPTION.into_iter().flat_map(of_both).collect();
    if mode == Mode::Tensor {
        headers.extend(TENSOR_ERRORS.map(String::from));
    } else {
        headers.extend(STATISTICS.map(|name| format!("{name} Diff")));
        headers.extend(STATISTICS.map(|name| format!("Relative Err of {name}(%)")));
    }
    headers.extend(STATISTICS.into_iter().flat_map(of_both));
    let stem = if mode == Mode::Tensor { "atb_tensor_compare_result" } else { "atb_stats_compare_result" };
    Form { stem, is_workbook: true, headers }
}

pub fn rows(table: &Table, units: [&Unit; 2]) -> Rows {
    let (traces, mode) = (&table.measured.traces, table.mode());
    let row = |pair: [ValueIx; 2]| {
        let descriptions = [description(&traces[0], pair[0], units[0])?, description(&traces[1], pair[1], units[1])?];
        let contents = [TARGET, GOLDEN].map(|side| traces[side][pair[side]].content());
        let statistics = contents.map(|content| content.map_or([None; 4], |c| plain_statistics(&c.summary)));
        let difference = table.measured.difference(pair[TARGET]).filter(|difference| difference.was_compared());
        let number = |number: Option<f64>| number.filter(|number| !number.is_nan()).map_or(ABSENT, Cell::Number);

        let mut cells = interleaved(descriptions);
        if mode == Mode::Tensor {
            let errors = tensor_errors(contents[TARGET], difference.filter(|d| d.elementwise.is_some()));
            cells.extend(errors.map(|cell| if cell == Cell::Word("Nan") { ABSENT } else { cell }));
        } else {
            let both = [0, 1, 2, 3]
                .map(|at| statistics[TARGET][at].zip(statistics[GOLDEN][at]).filter(|_| difference.is_some()));
            cells.extend(both.map(|both| number(both.map(|(own, golden)| own - golden))));
            cells.extend(both.map(|both| match both {
                Some((own, golden)) if own == golden => Cell::Number(0.0),
                Some((own, golden)) if golden != 0.0 => number(Some(((own - golden) / golden * 100.0).abs())),
                _ => ABSENT,
            }));
        }
        cells.extend(interleaved(statistics.map(|side| side.map(number))));
        Some((cells, table.grade(pair.map(Some))))
    };
    table.rows().into_iter().filter_map(|[target, golden]| row([target?, golden?])).collect()
}

fn interleaved<const N: usize>([target, golden]: [[Cell<'static>; N]; 2]) -> Vec<Cell<'static>> {
    target.into_iter().zip(golden).flat_map(<[Cell; 2]>::from).collect()
}

/// `None` for what is no tensor of an operation.
fn description(trace: &Trace, index: ValueIx, unit: &Unit) -> Option<[Cell<'static>; 5]> {
    let value = &trace[index];
    let name = match Slot::of(value) {
        _ if !is_atb(trace) => trace.value_name(index),
        slot => format!("{}/{}.{}", trace[value.call].name, slot?.direction(), slot?.name()),
    };
    let described = value.tensor().map(Description::of);
    let [dtype, shape] = described.map_or([ABSENT; 2], |own| [text(&own.names()[0]), text(own.dims("x"))]);
    let process = format!("{}_{}", unit.folder.rank, trace.header.pid);
    Some([text(name), text(process), text(unit.step), dtype, shape])
}
