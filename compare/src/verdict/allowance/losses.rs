//! A loss and its gradient, which can be far more sensitive than the logits that they are made from.

use tensortap_format::entry::{Content, Phase, Role};

use super::Place;
use crate::model::ValueIx;

/// How many times the usual error of a logit that of the few which decide a loss may be.
const LOGIT_SPREAD: f64 = 4.0;
const MAX_EXPONENT: f64 = 20.0;

impl Place<'_> {
    /// A small cross-entropy, and its gradient, go as the exponential of the logits. So the logits' absolute
    /// error becomes their relative one.
    pub(super) fn sensitive_loss(&self) -> f64 {
        let (target, item) = (self.target(), &self.target()[self.value]);
        let is_scalar = |(_, content): (ValueIx, &Content)| content.elements() == 1 && content.dtype.is_float();
        let logits = match self.maker.call {
            None if item.role == Role::GradOutput => Some((item.call, Role::Output)),
            Some(call)
                if self
                    .tensors(call, Role::Output)
                    .chain(self.content().map(|own| (self.value, own)))
                    .any(is_scalar) =>
            {
                match target[call].children.iter().copied().rfind(|&child| target[child].is_boundary()) {
                    Some(head) => (item.call == head || item.role == Role::Output).then_some((head, Role::Output)),
                    None => Some((call, Role::Input)),
                }
            }
            _ => None,
        };
        let is_loss_or_its_gradient =
            self.maker.phase == Phase::Backward || self.content().is_some_and(|own| own.elements() == 1);
        let logits =
            logits.filter(|_| is_loss_or_its_gradient).into_iter().flat_map(|(call, role)| self.tensors(call, role));
        // Training moves just the logits that decide the loss, so after an update a row's whole error may be theirs.
        let spread = |content: &Content| match content.shape.last() {
            Some(&width) if target.header.step.0 > 0 => (width as f64).sqrt().max(LOGIT_SPREAD),
            _ => LOGIT_SPREAD,
        };
        // A regression's loss and gradient are made of residuals, in which prediction and target cancel.
        let residual = match self.content() {
            Some(gradient) if self.maker.phase == Phase::Backward => {
                self.difference.norm() * (gradient.elements() as f64).sqrt() / 2.0
            }
            _ => self.difference.norm().sqrt(),
        };
        let allowances = logits.filter_map(|(value, content)| {
            let per_element = self.measured.difference(value)?.distance / (content.elements() as f64).sqrt();
            Some((spread(content) * per_element).min(MAX_EXPONENT).exp_m1().max(LOGIT_SPREAD * per_element / residual))
        });
        allowances.fold(0.0, f64::max)
    }
}
