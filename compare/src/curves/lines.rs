//! The metric lines of verl, and of Megatron and its forks such as MindSpeed.

use std::sync::LazyLock;

use regex::Regex;

use super::series::{Curves, Format, Point};
use crate::logs::{Dict, Literal};

static VERL_STEP: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"(?:^|[^A-Za-z0-9_/-])step:([0-9]+) - ").expect("the pattern is valid"));
static MEGATRON_STEP: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(validation loss at )?iteration +([0-9]+)(?: */ *[0-9]+| on (test|validation) set)? *\|")
        .expect("the pattern is valid")
});

pub struct Verl {
    curves: Curves,
    /// Older versions print every value with three decimals, newer ones in full.
    has_three_decimals: bool,
}

impl Verl {
    pub fn new() -> Self {
        Self { curves: Curves::new(Format::Verl), has_three_decimals: true }
    }

    /// `step:3 - actor/pg_loss:0.01 - actor/lr:np.float64(1e-06)`
    pub fn add_line(&mut self, text: &str) {
        let Some((step, fields)) =
            VERL_STEP.captures(text).and_then(|head| Some((head[1].parse().ok()?, &text[head.get(0)?.end()..])))
        else {
            return;
        };
        for field in fields.split(" - ") {
            // A name can hold colons, and so can a warning that is glued to the last value.
            let mut values = field.match_indices(':').map(|(colon, _)| (&field[..colon], &field[colon + 1..]));
            if let Some((name, (value, digits))) = values.find_map(|(name, rest)| Some((name, leading_number(rest)?))) {
                self.has_three_decimals &=
                    !value.is_finite() || digits.split_once('.').is_some_and(|(_, tail)| tail.len() == 3);
                self.curves.add(name, Point { step, value, rounding: 0.0 });
            }
        }
    }

    /// The file logger's `{"step": 3, "data": {...}}`, which writes NaN and infinity as `null`.
    pub fn add_record(&mut self, step: u64, data: &Dict) {
        self.has_three_decimals = false;
        for (name, value) in data {
            if let Some(value) = value.number().or(matches!(value, Literal::None).then_some(f64::NAN)) {
                self.curves.add(name, Point { step, value, rounding: 0.0 });
            }
        }
    }

    pub fn finish(mut self) -> Curves {
        if self.has_three_decimals {
            self.curves.series.values_mut().flatten().for_each(|point| point.rounding = 5e-4);
        }
        self.curves
    }
}

/// ` iteration 3/ 100 | lm loss: 1.2E+01 | grad norm: 2.7 |`, and `validation loss at iteration 50 | ...`
pub fn add_megatron_line(curves: &mut Curves, text: &str) -> Option<()> {
    let head = MEGATRON_STEP.captures(text)?;
    let step = head[2].parse().ok()?;
    let set = head.get(1).map(|_| head.get(3).map_or("validation ".into(), |set| format!("final {} ", set.as_str())));
    // What follows the last bar is cut short, or is someone else's.
    let (fields, _) = text[head.get(0)?.end()..].rsplit_once('|')?;
    for (name, rest) in fields.split('|').filter_map(|field| field.rsplit_once(':')) {
        if let Some((value, digits)) = leading_number(rest.trim()) {
            let name = format!("{}{}", set.as_deref().unwrap_or_default(), name.trim());
            curves.add(&name, Point { step, value, rounding: half_of_last_digit(digits) });
        }
    }
    Some(())
}

/// A number and its digits, also inside `np.float32(...)` or `tensor(...)`.
pub fn leading_number(text: &str) -> Option<(f64, &str)> {
    let is_wrapped = ["np.", "numpy.", "tensor("].iter().any(|wrapper| text.starts_with(wrapper));
    let is_of_a_name = |c: char| c.is_ascii_alphanumeric() || matches!(c, '.' | '_');
    let text = if is_wrapped { text.trim_start_matches(is_of_a_name).strip_prefix('(')? } else { text };
    let length = text.find(|c: char| !c.is_ascii_alphanumeric() && !matches!(c, '.' | '+' | '-')).unwrap_or(text.len());
    let word = &text[..length];
    let digits = &word[..word.find(|c: char| c.is_ascii_alphabetic() && !matches!(c, 'e' | 'E')).unwrap_or(length)];
    [word, digits].into_iter().find_map(|digits| Some((digits.parse().ok()?, digits)))
}

/// Nothing for a whole number, which is a count.
fn half_of_last_digit(digits: &str) -> f64 {
    let (mantissa, power) = digits.split_once(['e', 'E']).unwrap_or((digits, "0"));
    let last = |(_, decimals): (_, &str)| 0.5 * 10f64.powf(power.parse().unwrap_or(0.0) - decimals.len() as f64);
    mantissa.split_once('.').map_or(0.0, last)
}
