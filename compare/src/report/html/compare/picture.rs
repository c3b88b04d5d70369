//! Two stored tensors at a glance: their histograms, and where they differ.

use serde::Serialize;
use tensortap_format::TensorView;
use tensortap_format::element::decode;
use tensortap_format::entry::Content;

use crate::metrics::mask;
use crate::model::Numbers;
use crate::report::html::Short;

const BINS: usize = 48;
const MAX_ROWS: usize = 48;
const MAX_COLUMNS: usize = 96;
const BLOCK: usize = 1 << 14;
/// A cell is a letter, from `a` for no error to `z` for the largest, or this.
const NOT_FINITE: char = '!';

#[derive(Serialize)]
pub struct Picture {
    range: [Short; 2],
    histograms: [Vec<u64>; 2],
    /// The tensor as a matrix, whose columns are its last axis.
    size: [usize; 2],
    /// How many of its rows and columns a cell stands for.
    cell: [usize; 2],
    /// The largest absolute difference in each cell, row by row.
    cells: String,
    largest: Short,
}

impl Picture {
    /// `None` also if the data cannot be read any more.
    pub fn of(sides: [&Numbers; 2]) -> Option<Self> {
        Numbers::read_both(sides, |views| Self::of_views(sides.map(|side| &side.content), views)).ok()??
    }

    fn of_views(contents: [&Content; 2], views: [&TensorView; 2]) -> Option<Self> {
        let count = contents[0].elements() as usize;
        if contents.iter().any(|content| content.dtype.is_complex() || content.elements() != count as u64) {
            return None;
        }
        let width = *contents[0].shape.iter().rfind(|&&length| length > 1)? as usize;
        let size = [count / width, width];
        let cell = [size[0].div_ceil(MAX_ROWS), width.div_ceil(MAX_COLUMNS)];
        let columns = width.div_ceil(cell[1]);
        let [low, high] = [
            contents[0].summary.min.min(contents[1].summary.min),
            contents[0].summary.max.max(contents[1].summary.max),
        ];
        // Masks of two dtypes hold two different lowest numbers, which is no error.
        let fills = contents.map(|content| mask::end_of_range(content.dtype).unwrap_or(f64::MIN));

        let (mut histograms, mut errors) =
            ([vec![0; BINS], vec![0; BINS]], vec![0f64; size[0].div_ceil(cell[0]) * columns]);
        let (mut scratch, mut numbers) = (Vec::new(), [Vec::new(), Vec::new()]);
        let (bins_per_unit, column_cells) = (BINS as f64 / (high - low), 1.0 / cell[1] as f64);
        let (mut row, mut column, mut first_cell) = (0, 0, 0);
        for start in (0..count).step_by(BLOCK) {
            for ((view, numbers), histogram) in views.iter().zip(&mut numbers).zip(&mut histograms) {
                let (dtype, end) = (view.dtype(), count.min(start + BLOCK));
                decode(dtype, view.bytes(start * dtype.size()..end * dtype.size(), &mut scratch), numbers);
                for number in numbers.iter().filter(|number| number.is_finite()) {
                    histogram[(((number - low) * bins_per_unit) as usize).min(BINS - 1)] += 1;
                }
            }
            for (&target, &golden) in numbers[0].iter().zip(&numbers[1]) {
                let agree = target == golden
                    || (target.is_nan() && golden.is_nan())
                    || (target <= fills[0] && golden <= fills[1]);
                if !agree {
                    let error = &mut errors[first_cell + ((column as f64 + 0.5) * column_cells) as usize];
                    // `min` makes an infinity of a NaN.
                    *error = error.max((target - golden).abs().min(f64::INFINITY));
                }
                column += 1;
                if column == width {
                    (row, column) = (row + 1, 0);
                    first_cell = row / cell[0] * columns;
                }
            }
        }
        let largest = errors.iter().copied().filter(|error| error.is_finite()).fold(0.0, f64::max);
        let letter = |error: f64| match error {
            f64::INFINITY => NOT_FINITE,
            _ => char::from(b'a' + (25.0 * (error / largest)).ceil() as u8),
        };
        let cells = errors.into_iter().map(letter).collect();
        Some(Self { range: [low, high].map(Short), histograms, size, cell, cells, largest: Short(largest) })
    }
}
