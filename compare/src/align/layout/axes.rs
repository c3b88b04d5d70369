//! Where a token's numbers lie in a tensor of a pass.

use std::ops::Range;

use super::feeds::{Feed, holds_tokens};
use super::sequences::Place;
use crate::model::Numbers;

/// Strides are in elements.
#[derive(Clone, Copy)]
pub struct Axes {
    row_stride: u64,
    column_stride: u64,
    /// Earlier columns are left out, as by a head that makes only the last token's logits.
    first_column: u64,
    /// In `[batch, heads, tokens, size]`, a token's numbers lie in one stretch for each head.
    heads: u64,
    head_stride: u64,
    size: u64,
}

impl Axes {
    /// `None` if no axis stands for the tokens, or two could.
    pub fn of(numbers: &Numbers, feed: &Feed, is_sequence_first: bool) -> Option<Self> {
        let (shape, [rows, columns]) = (&numbers.content.shape[..], feed.grid());
        let axes = |leading: usize, row_stride: u64, column_stride: u64| {
            let size = shape[leading..].iter().product::<u64>();
            let (row_stride, column_stride) = (row_stride * size, column_stride * size);
            Self { row_stride, column_stride, first_column: 0, heads: 1, head_stride: 0, size }
        };
        Some(match *shape {
            [first, ..] if !holds_tokens(&feed.data) => (first == rows).then(|| axes(1, 1, 0))?,
            // Attention's weights have two axes of tokens.
            [_, a, b, c] if columns > 1 && b == columns && (a == columns || c == columns) => return None,
            [a, b, _, ..] if is_sequence_first && [a, b] == [columns, rows] => axes(2, 1, rows),
            [a, b, ..] if [a, b] == [rows, columns] => axes(2, columns, 1),
            [1, b, ..] if b == columns => axes(2, 0, 1),
            [a, heads, b, size] if [a, b] == [rows, columns] => {
                Self { heads, head_stride: columns * size, ..axes(3, heads * columns, 1) }
            }
            [a, b, _, ..] if [a, b] == [columns, rows] => axes(2, 1, rows),
            [a, ..] if a == rows * columns => axes(1, columns, 1),
            [1, b, _, ..] if b == rows * columns => axes(2, columns, 1),
            [a, 1, _] if a == rows => Self { first_column: columns.checked_sub(1)?, ..axes(2, 1, 0) },
            _ => return None,
        })
    }

    pub fn width(&self) -> u64 {
        self.heads * self.size
    }

    pub fn holds(&self, place: &Place) -> bool {
        place.column >= self.first_column
    }

    pub fn spans(self, place: &Place) -> impl Iterator<Item = Range<u64>> + use<> {
        let first = place.row * self.row_stride + place.column * self.column_stride;
        (0..self.heads).map(move |head| first + head * self.head_stride).map(move |start| start..start + self.size)
    }
}
