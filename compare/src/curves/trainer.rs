//! What Hugging Face's Trainer prints. Its dicts name no step, so that comes from the progress bar around them, or
//! else from the other log, by way of the epoch.

use indexmap::IndexMap;

use super::lines::leading_number;
use super::series::{Curves, Format, Point, interval};
use crate::logs::{Dict, Literal};

/// The last two are those of LLaMA-Factory and ms-swift.
const STEP_KEYS: [&str; 4] = ["step", "global_step", "current_steps", "global_step/max_steps"];

#[derive(Clone, Copy)]
pub struct Bar {
    pub step: u64,
    pub total: u64,
}

struct Entry {
    step: Option<u64>,
    values: IndexMap<String, Point, foldhash::fast::RandomState>,
    bar_before: Option<Bar>,
    bar_after: Option<Bar>,
}

impl Entry {
    fn epoch(&self) -> f64 {
        self.values.get("epoch").map_or(0.0, |epoch| epoch.value)
    }

    fn has_epoch_of(&self, other: &Self) -> bool {
        let rounding = |entry: &Self| entry.values.get("epoch").map_or(0.0, |epoch| epoch.rounding);
        (self.epoch() - other.epoch()).abs() <= rounding(self).max(rounding(other)) + 1e-9
    }
}

#[derive(Default)]
pub struct Trainer {
    entries: Vec<Entry>,
    last_bar: Option<Bar>,
    /// Entries that no step could be found for.
    pub unplaced: usize,
}

impl Trainer {
    pub fn len(&self) -> usize {
        self.entries.iter().map(|entry| entry.values.len()).sum()
    }

    pub fn add_bar(&mut self, bar: Bar) {
        self.last_bar = Some(bar);
        self.entries
            .iter_mut()
            .rev()
            .take_while(|entry| entry.bar_after.is_none())
            .for_each(|entry| entry.bar_after = Some(bar));
    }

    pub fn add(&mut self, dict: &Dict) {
        let step = STEP_KEYS.iter().find_map(|key| reading(key, dict.get(*key)?)).map(|step| step.value as u64);
        let has_metric = dict.keys().any(|key| key.contains("loss") || key.starts_with("eval_"));
        // The summary at the end belongs to no step.
        if !has_metric || dict.contains_key("train_runtime") || (step.is_none() && !dict.contains_key("epoch")) {
            return;
        }
        let metrics = dict.iter().filter(|(name, _)| !STEP_KEYS.contains(&&name[..]));
        let values = metrics.filter_map(|(name, value)| Some((name.clone(), reading(name, value)?))).collect();
        let entry = Entry { step, values, bar_before: self.last_bar, bar_after: None };
        if let Some(last) = self.entries.last_mut().filter(|last| last.step == step && last.has_epoch_of(&entry)) {
            let is_copy =
                |(name, point): (&String, &Point)| last.values.get(name).is_some_and(|old| old.has_value_of(point));
            let is_new = |name: &String| name == "epoch" || !last.values.contains_key(name);
            // Another node printed the same, or an evaluation followed the step.
            if entry.values.iter().all(is_copy) && entry.values.len() > 2 {
                return;
            } else if entry.values.keys().all(is_new) {
                return last.values.extend(entry.values);
            }
        }
        self.entries.push(entry);
    }

    pub fn has_steps(&self) -> bool {
        self.entries.iter().all(|entry| entry.step.is_some())
    }

    /// The bar is redrawn right after each dict. Where stdout was buffered the dicts come late and in bursts, and the
    /// bars then give no regular steps.
    pub fn take_steps_from_bars(&mut self) {
        let sides: [fn(&Entry) -> Option<Bar>; 2] = [|entry| entry.bar_after, |entry| entry.bar_before];
        for side in sides {
            let Some(total) = self.entries.first().and_then(side).map(|bar| bar.total) else { continue };
            let step = |entry: &Entry| side(entry).filter(|bar| bar.total == total).map(|bar| bar.step);
            let Some(steps) = self.entries.iter().map(step).collect::<Option<Vec<_>>>() else { continue };
            let of_training = self.entries.iter().zip(&steps).filter(|(entry, _)| entry.values.contains_key("loss"));
            let of_training: Vec<_> = of_training.map(|(_, step)| *step).collect();
            let Some(every) = interval(of_training.iter().copied()) else { continue };
            let is_regular = of_training.iter().all(|&step| step % every == 0 || step == 1 || step == total);
            if is_regular && !self.has_steps() && of_training.windows(2).all(|pair| pair[0] != pair[1]) {
                self.entries.iter_mut().zip(steps).for_each(|(entry, step)| entry.step = Some(step));
            }
        }
    }

    /// Without steps, a resumed run shows by its epoch going back.
    pub fn drop_abandoned(&mut self) {
        let mut kept: Vec<Entry> = Vec::new();
        for entry in self.entries.drain(..) {
            if kept.last().is_some_and(|last| last.epoch() > entry.epoch()) {
                kept.truncate(kept.partition_point(|earlier| earlier.epoch() < entry.epoch()));
            }
            kept.push(entry);
        }
        self.entries = kept;
    }

    pub fn number_entries(&mut self) {
        self.entries.iter_mut().zip(1..).for_each(|(entry, number)| entry.step = Some(number));
    }

    /// In order if the epochs agree throughout. Otherwise only where an epoch singles out one entry of the other log.
    pub fn take_steps_from(&mut self, other: &Self) {
        let is_in_step = self.entries.iter().zip(&other.entries).all(|(a, b)| a.has_epoch_of(b));
        for (index, entry) in self.entries.iter_mut().enumerate() {
            let first = other.entries.partition_point(|it| it.epoch() < entry.epoch() && !it.has_epoch_of(entry));
            let mut alike = other.entries[first..].iter().take_while(|it| it.has_epoch_of(entry));
            let partner = if is_in_step { other.entries.get(index) } else { alike.next().xor(alike.next()) };
            entry.step = partner.and_then(|partner| partner.step);
            self.unplaced += usize::from(entry.step.is_none());
        }
    }

    pub fn finish(self) -> Curves {
        let mut curves = Curves::new(Format::Trainer);
        for Entry { step, values, .. } in self.entries {
            for ((name, point), step) in values.into_iter().filter_map(|value| Some((value, step?))) {
                curves.add(&name, Point { step, ..point });
            }
        }
        curves
    }
}

/// transformers 5 prints strings of four significant digits. Before, it rounded the loss and the epoch alone.
fn reading(name: &str, value: &Literal) -> Option<Point> {
    let (value, rounding) = match value {
        Literal::Text(text) | Literal::Object(text) => {
            let (number, _) = leading_number(text)?;
            let is_rounded = value.text().is_some() && number.is_normal();
            (number, if is_rounded { 0.5 * 10f64.powf(number.abs().log10().floor() - 3.0) } else { 0.0 })
        }
        _ => {
            let number = value.number()?;
            let rounded_to = |scale: f64| if (number * scale).round() / scale == number { 0.5 / scale } else { 0.0 };
            match name {
                "loss" => (number, rounded_to(1e4)),
                "epoch" => (number, rounded_to(1e2)),
                _ => (number, 0.0),
            }
        }
    };
    Some(Point { step: 0, value, rounding })
}
