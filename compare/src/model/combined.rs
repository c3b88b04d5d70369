//! Tensors that are put together from those of several ranks or passes. `None` means that the parts do not fit, or
//! that their summaries cannot serve.

use std::hash::Hash;
use std::ops::Range;
use std::sync::Arc;

use tensortap_format::DType;
use tensortap_format::element::decode;
use tensortap_format::summary::{BUCKETS, Sketch, Summary};

use super::Numbers;
use super::statistics::joined_statistics;
use crate::Result;

/// For each stretch of a source's elements, where it goes.
pub type Spans = Vec<(u64, Range<u64>)>;

type Combined = Option<Result<Arc<Numbers>>>;

impl Numbers {
    /// As far as the summaries tell, which with a hash is certain.
    pub fn seems_equal(&self, other: &Self) -> bool {
        self.description() == other.description()
    }

    /// Equal for tensors that seem equal.
    pub fn description(&self) -> impl Eq + Hash {
        let Summary { min, max, mean, norm, hash, .. } = self.content.summary;
        (self.content.dtype, &self.content.shape, hash, [min, max, mean, norm].map(f64::to_bits))
    }

    /// Row-major. It must have been stored.
    pub fn decoded(&self) -> Result<Vec<f64>> {
        let mut numbers = Vec::new();
        self.with_bytes(|bytes| {
            decode(self.content.dtype, bytes, &mut numbers);
            Ok(())
        })?;
        numbers.truncate(self.content.elements() as usize);
        Ok(numbers)
    }

    /// The spans must lie within their sources, and fill `shape`.
    pub fn assembled(sources: Vec<(Arc<Self>, Spans)>, shape: &[u64]) -> Option<Result<Self>> {
        let first = sources.first()?.0.clone();
        let dtype = first.content.dtype;
        sources.iter().all(|(source, _)| source.stored.is_some() && source.content.dtype == dtype).then_some(())?;
        let recipe = move |out: &mut [u8]| {
            sources.iter().try_for_each(|(source, spans)| {
                source.with_bytes(|bytes| {
                    for (at, span) in spans {
                        let own = &bytes[span.start as usize * dtype.size()..span.end as usize * dtype.size()];
                        out[*at as usize * dtype.size()..][..own.len()].copy_from_slice(own);
                    }
                    Ok(())
                })
            })
        };
        Some(Self::made(first.stored.as_ref()?.file.path(), dtype, shape, Arc::new(recipe)))
    }

    /// Some stretches along one axis.
    pub fn selected(self: &Arc<Self>, axis: usize, stretches: &[Range<u64>]) -> Option<Result<Self>> {
        let mut shape = self.content.shape.clone();
        let (outer, inner) = (shape[..axis].iter().product::<u64>(), shape[axis + 1..].iter().product::<u64>());
        let (mut spans, mut at) = (Spans::new(), 0);
        for first in (0..outer).map(|row| row * shape[axis]) {
            for stretch in stretches {
                spans.push((at, (first + stretch.start) * inner..(first + stretch.end) * inner));
                at += (stretch.end - stretch.start) * inner;
            }
        }
        shape[axis] = stretches.iter().map(|stretch| stretch.end - stretch.start).sum();
        Self::assembled(vec![(self.clone(), spans)], &shape)
    }

    /// Statistics will do, but give no sketch.
    pub fn concatenated(mut parts: Vec<Arc<Self>>, axis: usize) -> Combined {
        let first = parts.first()?.clone();
        parts.retain(|part| part.content.elements() > 0);
        if parts.len() < 2 {
            return Some(Ok(parts.pop().unwrap_or(first)));
        }
        let (dtype, mut shape) = (parts[0].content.dtype, parts[0].content.shape.clone());
        let fits = |part: &Arc<Self>| {
            let own = &part.content.shape;
            own.len() == shape.len() && (0..own.len()).all(|other| other == axis || own[other] == shape[other])
        };
        (axis < shape.len() && parts.iter().all(fits)).then_some(())?;
        shape[axis] = parts.iter().map(|part| part.content.shape[axis]).sum();
        if parts.iter().any(|part| part.stored.is_none()) {
            return Some(Ok(Arc::new(Self::described(dtype, shape, joined_statistics(&parts)))));
        }
        Some(Self::side_by_side(parts, shape[..axis].iter().product(), &shape)?.map(Arc::new))
    }

    /// Takes each part as a matrix of `rows` rows.
    pub(super) fn side_by_side(parts: Vec<Arc<Self>>, rows: u64, shape: &[u64]) -> Option<Result<Self>> {
        let (width, mut end) = (shape.iter().product::<u64>() / rows.max(1), 0);
        let placed = parts.into_iter().map(|part| {
            let own = part.content.elements() / rows.max(1);
            end += own;
            (part, (0..rows).map(|row| (row * width + end - own, row * own..(row + 1) * own)).collect())
        });
        Self::assembled(placed.collect(), shape)
    }

    /// Sketches will do, since they are linear. The norm is then an estimate, and the extremes are unknown.
    pub fn summed(terms: Vec<Arc<Self>>, factor: f64) -> Combined {
        let first = terms.first()?.clone();
        if terms.len() == 1 && factor == 1.0 {
            return Some(Ok(first));
        }
        let (dtype, shape) = (first.content.dtype, &first.content.shape);
        (dtype.is_float() && !dtype.is_complex() && terms.iter().all(|term| term.content.shape == *shape))
            .then_some(())?;
        let Some(stored) = first.stored.as_ref().filter(|_| terms.iter().all(|term| term.stored.is_some())) else {
            return Some(Ok(Arc::new(Self::described(dtype, shape.clone(), summed_summary(&terms, factor)?))));
        };
        let dtype = if dtype == DType::F64 { dtype } else { DType::F32 };
        let recipe = move |out: &mut [u8]| {
            let mut sums = terms[0].decoded()?;
            for term in &terms[1..] {
                sums.iter_mut().zip(term.decoded()?).for_each(|(sum, number)| *sum += number);
            }
            for (bytes, sum) in out.chunks_mut(dtype.size()).zip(sums) {
                match dtype {
                    DType::F64 => bytes.copy_from_slice(&(sum * factor).to_le_bytes()),
                    _ => bytes.copy_from_slice(&((sum * factor) as f32).to_le_bytes()),
                }
            }
            Ok(())
        };
        Some(Self::made(stored.file.path(), dtype, shape, Arc::new(recipe)).map(Arc::new))
    }

    /// A sketch misjudges the norms of two near tensors alike, so an exact norm corrects its partner's estimate.
    pub fn calibrated(pair: [&Arc<Self>; 2]) -> [Arc<Self>; 2] {
        let is_estimate = |own: &Self| own.content.summary.hash.is_none() && own.content.summary.max.is_nan();
        [0, 1].map(|side| {
            let (own, other) = (pair[side], &pair[1 - side].content.summary);
            let sketches = own.content.summary.sketch.as_ref().zip(other.sketch.as_ref()).filter(|_| is_estimate(own));
            let norm = sketches.map(|(ours, theirs)| other.norm * length(&ours.buckets()) / length(&theirs.buckets()));
            norm.filter(|norm| norm.is_finite()).map_or(own.clone(), |norm| {
                let summary = Summary { norm, ..own.content.summary.clone() };
                Arc::new(Self::described(own.content.dtype, own.content.shape.clone(), summary))
            })
        })
    }
}

fn length(buckets: &[f64]) -> f64 {
    buckets.iter().fold(0.0, |length, bucket| bucket.hypot(length))
}

fn summed_summary(terms: &[Arc<Numbers>], factor: f64) -> Option<Summary> {
    let mut buckets = [0.0; BUCKETS];
    for term in terms {
        let own = term.content.summary.sketch.as_ref()?.buckets();
        buckets.iter_mut().zip(own).for_each(|(sum, bucket)| *sum += factor * bucket);
    }
    let halves = std::array::from_fn(|half| std::array::from_fn(|index| buckets[BUCKETS / 2 * half + index]));
    Some(Summary {
        min: f64::NAN,
        max: f64::NAN,
        mean: factor * terms.iter().map(|term| term.content.summary.mean).sum::<f64>(),
        norm: length(&buckets),
        sketch: Some(Sketch::Wide(Box::new(halves))),
        ..joined_statistics(terms)
    })
}
