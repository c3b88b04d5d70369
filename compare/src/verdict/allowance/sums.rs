//! Sums, whose error goes by their terms and not by their result.

use tensortap_format::entry::{Content, Phase, Role};

use super::{Place, peak_of};
use crate::model::ValueIx;
use crate::verdict::quantised::is_opaque;

/// A sum over all tokens keeps whatever error they share, and cancels much of the rest.
const SUM_OVER_TOKENS: f64 = 2.0;

impl Place<'_> {
    /// Some kernels sum a bias's gradient over all rows in its own dtype.
    pub(super) fn long_sum(&self) -> f64 {
        let item = &self.target()[self.value];
        let Some(vector) =
            self.content().filter(|content| item.role == Role::ParameterGrad && content.shape.len() == 1)
        else {
            return 0.0;
        };
        let rows = self
            .tensors(item.call, Role::GradOutput)
            .map(|(_, incoming)| incoming.elements() / vector.elements().max(1))
            .max();
        self.roundoff * (rows.unwrap_or(0) as f64).sqrt() / 2.0
    }

    /// How many times larger the terms of a sum were than the sum. Their error stays when they cancel.
    pub(super) fn cancellation(&self) -> f64 {
        let (Some(call), Some(content)) = (self.maker.call, self.content()) else { return 1.0 };
        let largest = |role| {
            self.tensors(call, role)
                .filter(|(_, c)| c.dtype.is_float())
                .max_by(|a, b| a.1.summary.norm.total_cmp(&b.1.summary.norm))
        };
        let terms = match self.target()[self.value].role {
            // Zero in theory, as for a key's bias or a bias before a batch norm.
            Role::ParameterGrad => {
                let Some((_, incoming)) = largest(Role::GradOutput) else { return f64::INFINITY };
                let rows =
                    |input: &Content| (input.elements() / input.shape.last().map_or(1, |&width| width.max(1))) as f64;
                let input = largest(Role::Input)
                    .filter(|_| content.shape.len() == 2)
                    .map(|(_, input)| input.summary.norm / rows(input).sqrt());
                // A norm layer's scale meets each channel's normalised value, and an outlier channel's is large.
                let outliers = largest(Role::Input).filter(|_| self.rescales()).map(|(_, input)| {
                    let in_typical_elements = peak_of(input) * (input.elements() as f64).sqrt();
                    in_typical_elements.min((content.elements() as f64).sqrt()).powf(0.75)
                });
                let input = input.or(outliers);
                return SUM_OVER_TOKENS
                    * (incoming.summary.norm * input.unwrap_or(1.0) / self.difference.norm()).max(1.0);
            }
            // One term alone does not cancel, so it is the second largest that counts.
            Role::Output | Role::GradInput => {
                let (given, returned) = if self.maker.phase == Phase::Forward {
                    (Role::Input, Role::Output)
                } else {
                    (Role::GradOutput, Role::GradInput)
                };
                let from_children = self.target()[call]
                    .children
                    .iter()
                    .filter(|&&child| self.target()[child].is_boundary())
                    .flat_map(|&child| self.tensors(child, returned));
                let alike = |terms: &mut dyn Iterator<Item = (ValueIx, &Content)>| {
                    terms
                        .filter(|(_, term)| term.shape == content.shape)
                        .map(|(_, term)| term.summary.norm)
                        .fold(0.0, f64::max)
                };
                let added = match &self.target()[call] {
                    // What a quantised layer added to its input was left out, with all its operations.
                    layer if is_opaque(layer) => f64::INFINITY,
                    // In ATB the residual sum is an operation of its own, and is given both terms.
                    sum if sum.class.starts_with("Elewise") => alike(&mut self.tensors(call, given).skip(1)),
                    _ => alike(&mut from_children.into_iter()),
                };
                alike(&mut self.tensors(call, given)).min(added)
            }
            _ => 0.0,
        };
        (terms / self.difference.norm()).max(1.0).sqrt()
    }
}
