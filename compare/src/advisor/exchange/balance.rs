//! An all-to-all or a reduce-scatter gives each rank something else, so no two results can be compared. But the totals
//! over the group are kept.

use tensortap_format::entry::Content;

use super::{Exchange, Party, RECEIVED, SENT};
use crate::advisor::Ref;
use crate::advisor::survey::Survey;
use crate::advisor::twins::Dissent;
use crate::model::magnitude;

/// Of a summary's sum, as a share of the sum of the magnitudes, and of its sum of squares.
const SUM_ERROR: f64 = 1e-5;
const SQUARES_ERROR: f64 = 1e-4;

#[derive(Clone, Copy, PartialEq)]
pub enum Kept {
    Elements,
    Sum,
    Mean,
}

/// Of one rank's part in such a call.
pub struct Balance {
    kept: Kept,
    /// What it sent, and what it received.
    totals: [Totals; 2],
}

#[derive(Clone, Copy, Default)]
struct Totals {
    elements: f64,
    sum: f64,
    squares: f64,
    largest: f64,
    /// The most by which rounding each element once can move the sum.
    rounding: f64,
    /// At least the sum of the magnitudes.
    magnitudes: f64,
    roundoff: f64,
}

impl Kept {
    pub fn by(name: &str, reduction: Option<&str>) -> Option<Self> {
        match reduction {
            None => name.starts_with("all_to_all").then_some(Self::Elements),
            Some("sum") => name.starts_with("reduce_scatter").then_some(Self::Sum),
            Some("avg") => name.starts_with("reduce_scatter").then_some(Self::Mean),
            Some(_) => None,
        }
    }
}

impl Balance {
    /// `None` unless all is finite, since a NaN or Inf is followed as that.
    pub fn of<'a>(kept: Kept, sides: [impl Iterator<Item = &'a Content>; 2]) -> Option<Self> {
        let [sent, received] = sides.map(|contents| {
            let mut filled = contents.filter(|content| content.elements() > 0);
            filled.try_fold(Totals::default(), |all, content| Some(all.plus(Totals::of(content)?)))
        });
        Some(Self { kept, totals: [sent?, received?] })
    }
}

impl Totals {
    fn of(content: &Content) -> Option<Self> {
        let (summary, elements) = (&content.summary, content.elements() as f64);
        let limits = content.dtype.float_limits().filter(|_| !content.dtype.is_complex())?;
        let magnitudes = summary.norm * elements.sqrt();
        (summary.non_finite() == 0 && magnitudes.is_finite()).then(|| Self {
            elements,
            sum: summary.mean * elements,
            squares: summary.norm.powi(2),
            largest: magnitude(summary),
            rounding: limits.unit_roundoff * (magnitudes + limits.smallest_normal * elements),
            magnitudes,
            roundoff: limits.unit_roundoff,
        })
    }

    fn plus(self, other: Self) -> Self {
        Self {
            elements: self.elements + other.elements,
            sum: self.sum + other.sum,
            squares: self.squares + other.squares,
            largest: self.largest.max(other.largest),
            rounding: self.rounding + other.rounding,
            magnitudes: self.magnitudes + other.magnitudes,
            roundoff: self.roundoff.max(other.roundoff),
        }
    }
}

impl Exchange<'_> {
    /// A rank is known to be the wrong one only if it holds a larger number than any that was sent can explain.
    pub fn imbalance(&self, surveys: &[Survey]) -> Option<Dissent> {
        let balances: Vec<_> = self.parties.iter().map(|(_, own)| own.balance.as_deref()).collect::<Option<_>>()?;
        let [sent, got] =
            [SENT, RECEIVED].map(|side| balances.iter().fold(Totals::default(), |all, own| all.plus(own.totals[side])));
        let (kept, ranks) = (balances[0].kept, balances.len() as f64);
        let terms = if kept == Kept::Elements { 1.0 } else { ranks };
        if self.absent.is_some() || self.is_mismatched || sent.elements != terms * got.elements {
            return None;
        }
        let additions = terms - 1.0;
        let most =
            if kept == Kept::Sum { balances.iter().map(|own| own.totals[SENT].largest).sum() } else { sent.largest };
        let too_large = balances
            .iter()
            .position(|own| own.totals[RECEIVED].largest > most * (1.0 + 2.0 * additions * sent.roundoff));
        let sum = if kept == Kept::Mean { got.sum * ranks } else { got.sum };
        let is_unbalanced = (sum - sent.sum).abs() > SUM_ERROR * sent.magnitudes + 2.0 * additions * sent.rounding
            || (kept == Kept::Elements && (got.squares - sent.squares).abs() > SQUARES_ERROR * sent.squares);
        let odd = too_large.or(is_unbalanced.then_some(0))?;
        let at = |(position, message): Party| Ref { unit: surveys[position].unit, value: message.anchor };
        let other = self.parties[(odd + 1) % self.parties.len()];
        Some(Dissent {
            odd: at(self.parties[odd]),
            other: at(other),
            agreeing: if too_large.is_some() { 2 } else { 0 },
            is_pure: true,
        })
    }
}
