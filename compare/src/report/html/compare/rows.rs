//! The rows of one step of one rank. `front/row.js` reads them.

use std::borrow::Cow;
use std::sync::Arc;

use foldhash::HashMap;
use foldhash::fast::RandomState;
use indexmap::IndexSet;
use rayon::prelude::*;
use serde::Serialize;
use tensortap_format::entry::{Rank, Step};

use super::picture::Picture;
use super::selection::{focus, most_wanted};
use crate::align::{GOLDEN, TARGET};
use crate::metrics::{Measured, Relation};
use crate::model::{Frame, Numbers, Trace, ValueIx};
use crate::read::Unit;
use crate::report::columns::{Row, Table};
use crate::report::html::Short;
use crate::verdict::{Culprit, Judgement, Standing, maker};

const MAX_FRAMES: usize = 12;
const MAX_TEXT_BYTES: usize = 300;
const LINE_BYTES: usize = 200;
const MAX_PICTURES: usize = 160;
/// Each picture counts as at least this many elements, which bounds their bytes in the page.
const LEAST_ELEMENTS: u64 = 1 << 15;

#[derive(Serialize)]
pub struct Rows {
    step: Step,
    rank: Rank,
    /// With those that are left out.
    count: usize,
    focus: Option<usize>,
    texts: IndexSet<String, RandomState>,
    /// Each from its innermost frame.
    stacks: Vec<Vec<TextIx>>,
    rows: Vec<Line>,
    /// By the row's position.
    pictures: Vec<(usize, Picture)>,
    #[serde(skip)]
    drawable: Vec<(usize, [Arc<Numbers>; 2])>,
    #[serde(skip)]
    known_stacks: HashMap<usize, usize>,
}

type TextIx = usize;

/// Its position, module, the module that made it, phase, origin, whether it is a result, its error with the
/// round-off and what is allowed, and its two sides.
#[derive(Serialize)]
struct Line(usize, TextIx, TextIx, TextIx, TextIx, u8, Option<[Short; 3]>, [Option<Side>; 2]);

/// Its name, its dtype and shape or its value, its stack, its max, min, mean and norm, and how many NaN and Inf.
#[derive(Serialize)]
struct Side(TextIx, TextIx, Option<usize>, Option<[Short; 4]>, u64, u64);

impl Rows {
    pub fn of(unit: &Unit, measured: &Measured, judgement: &Judgement) -> Self {
        let all = Table::rows_of(measured);
        let (texts, stacks, rows, pictures, drawable, known_stacks) = Default::default();
        let (step, rank, focus) = (unit.step, unit.folder.rank, focus(judgement).map(|value| value.0 as usize));
        let mut own =
            Self { step, rank, count: all.len(), focus, texts, stacks, rows, pictures, drawable, known_stacks };
        for position in most_wanted(&all, measured, judgement) {
            let line = own.line(position, all[position], measured, judgement);
            own.rows.push(line);
            if own.drawable.len() < MAX_PICTURES {
                own.drawable
                    .extend(all[position][TARGET].and_then(|value| Some((position, tensors(measured, value)?))));
            }
        }
        own.rows.sort_unstable_by_key(|line| line.0);
        own
    }

    pub fn holds(&self, culprit: &Culprit) -> bool {
        (self.step, self.rank) == (culprit.step, culprit.rank) && self.texts.contains(&*shortened(&culprit.value))
    }

    /// Roughly, in the page.
    pub fn bytes(&self) -> usize {
        self.rows.len() * LINE_BYTES + self.texts.iter().map(String::len).sum::<usize>()
    }

    /// The most wanted tensor is drawn whatever its size, and then those that fit into `elements`.
    pub fn draw(&mut self, mut elements: u64) {
        let first = self.drawable.first().map(|(position, _)| *position);
        self.drawable.retain(|(position, sides)| {
            let left = elements.checked_sub(sides[TARGET].content.elements().max(LEAST_ELEMENTS));
            elements = left.unwrap_or(elements);
            left.is_some() || Some(*position) == first
        });
        let draw =
            |(position, sides): (usize, [Arc<Numbers>; 2])| Some((position, Picture::of([&sides[0], &sides[1]])?));
        self.pictures = std::mem::take(&mut self.drawable).into_par_iter().filter_map(draw).collect();
    }

    fn line(&mut self, position: usize, row: Row, measured: &Measured, judgement: &Judgement) -> Line {
        let sides = [TARGET, GOLDEN].map(|side| row[side].map(|value| self.side(&measured.traces[side], value)));
        let (trace, value) =
            measured.traces.iter().zip(row).find_map(|(trace, value)| Some((trace, value?))).expect("a row has a side");
        let judged = row[TARGET].and_then(|value| Some((measured.difference(value)?, judgement.ruling(value))));
        let errors = judged
            .filter(|(_, ruling)| ruling.standing != Standing::NotCompared)
            .map(|(difference, ruling)| [difference.severity(), ruling.roundoff, ruling.allowed].map(Short));
        let made_in = maker(trace, value, |call| call).call.map_or("", |call| trace.module_path(call));
        let origin = Table::outcome(judgement, row, judged.map(|(difference, _)| difference)).2;
        let [module, made_in, phase, origin] =
            [trace.module_path(trace[value].call), made_in, trace.phase_of(value).name(), origin]
                .map(|text| self.text(text));
        Line(position, module, made_in, phase, origin, trace[value].role.is_result().into(), errors, sides)
    }

    fn side(&mut self, trace: &Trace, value: ValueIx) -> Side {
        let summary = trace[value].content().map(|content| &content.summary);
        Side(
            self.text(&trace.value_name(value)),
            self.text(&trace[value].datum.to_string()),
            self.stack(trace, value),
            summary.map(|summary| [summary.max, summary.min, summary.mean, summary.norm].map(Short)),
            summary.map_or(0, |summary| summary.nan),
            summary.map_or(0, |summary| summary.pos_inf + summary.neg_inf),
        )
    }

    fn stack(&mut self, trace: &Trace, value: ValueIx) -> Option<usize> {
        let stack = &trace[trace[value].call].stack;
        let source = stack.source()?;
        let address = std::ptr::from_ref(source).addr();
        if !self.known_stacks.contains_key(&address) {
            let frames = stack.own_frames().take(MAX_FRAMES);
            let worded = |frame: &Frame| format!("{} in {}\n{}", frame.place(), frame.function, frame.code);
            let frames = frames.map(|frame| self.text(&worded(frame))).collect();
            self.known_stacks.insert(address, self.stacks.len());
            self.stacks.push(frames);
        }
        Some(self.known_stacks[&address])
    }

    fn text(&mut self, text: &str) -> TextIx {
        let text = shortened(text);
        self.texts.get_index_of(&*text).unwrap_or_else(|| self.texts.insert_full(text.into()).0)
    }
}

fn shortened(text: &str) -> Cow<'_, str> {
    match text.floor_char_boundary(MAX_TEXT_BYTES) {
        end if end < text.len() => format!("{}…", &text[..end]).into(),
        _ => text.into(),
    }
}

/// Both sides of a value that was compared element by element, and differs.
fn tensors(measured: &Measured, value: ValueIx) -> Option<[Arc<Numbers>; 2]> {
    let difference = measured.difference(value)?;
    difference.elementwise.filter(|all| all.count > 1 && difference.relation != Relation::Identical)?;
    Some([measured.target()[value].tensor()?, measured.golden_value(value)?.tensor()?].map(|side| side.numbers.clone()))
}
