//! Two tensors of key data, element by element. Unlike [`Elementwise`](super::Elementwise) this is exact for
//! integers, takes neither side for the right one, finds the first place that differs, and allows other shapes.

use tensortap_format::element::decode;
use tensortap_format::{DType, Shape, TensorView};

const BLOCK: usize = 4096;

#[derive(Default)]
pub struct Agreement {
    /// The places that either side has. One that only one side has counts as unequal.
    pub count: u64,
    pub unpaired: u64,
    pub equal: u64,
    pub within_thousandth: u64,
    pub within_hundredth: u64,
    /// These three are NaN if a NaN meets a number.
    pub max_absolute: f64,
    pub max_relative: f64,
    pub error_squares: f64,
    pub first_mismatch: Option<Mismatch>,
    /// Whether some place differs in a way that rounding could: it is no token id, mask or count.
    pub has_fractions: bool,
}

pub struct Mismatch {
    /// Row-major, within the part that both sides have. If all of that is equal, its size.
    pub flat_index: u64,
    pub index: Shape,
    /// `None` where one side has ended.
    pub values: Option<[f64; 2]>,
}

impl Agreement {
    /// With different numbers of axes, both are taken as flat.
    pub fn of(views: [&TensorView; 2]) -> Self {
        let is_flat = views[0].shape().len() != views[1].shape().len();
        let shapes = views.map(|view| if is_flat { [elements(view.shape())][..].into() } else { view.shape().clone() });
        let common: Shape = shapes[0].iter().zip(&shapes[1]).map(|(a, b)| *a.min(b)).collect();
        let mut agreement = Self::default();
        let overlap =
            if views[0].dtype().is_complex() == views[1].dtype().is_complex() { elements(&common) } else { 0 };
        if overlap > 0 {
            let cropped = views.map(|view| if is_flat { view.clone() } else { cropped(view, &common) });
            agreement.add_overlap(&cropped, &common);
        }
        agreement.count = elements(&shapes[0]) + elements(&shapes[1]) - overlap;
        agreement.unpaired = agreement.count - overlap;
        if agreement.unpaired > 0 && agreement.first_mismatch.is_none() {
            let mut index: Shape = common.iter().map(|_| 0).collect();
            if let Some(axis) = (0..common.len()).rfind(|&axis| shapes[0][axis] != shapes[1][axis]) {
                index[axis] = common[axis];
            }
            agreement.first_mismatch = Some(Mismatch { flat_index: overlap, index, values: None });
        }
        agreement
    }

    fn add_overlap(&mut self, views: &[TensorView; 2], shape: &[u64]) {
        let dtypes = [views[0].dtype(), views[1].dtype()];
        let (total, sizes) = (elements(shape) as usize, dtypes.map(DType::size));
        let parts = sizes[0] / dtypes[0].component().size();
        // An f64 cannot tell all 64-bit integers apart.
        let by_bytes = dtypes[0] == dtypes[1] && !dtypes[0].is_float();
        let ([target_scratch, golden_scratch], [targets, goldens]) = (&mut [vec![], vec![]], &mut [vec![], vec![]]);
        for start in (0..total).step_by(BLOCK) {
            let end = total.min(start + BLOCK);
            let target = views[0].bytes(start * sizes[0]..end * sizes[0], target_scratch);
            let golden = views[1].bytes(start * sizes[1]..end * sizes[1], golden_scratch);
            if dtypes[0] == dtypes[1] && target == golden {
                self.add_equal((end - start) as u64);
                continue;
            }
            decode(dtypes[0], target, targets);
            decode(dtypes[1], golden, goldens);
            // msprobe saves token ids as float32.
            let is_whole = |(dtype, numbers): (DType, &Vec<f64>)| {
                !dtype.is_float() || (dtype == DType::F32 && numbers.iter().all(|number| number.fract() == 0.0))
            };
            self.has_fractions |= ![(dtypes[0], &*targets), (dtypes[1], &*goldens)].into_iter().all(is_whole);
            let bytes = target.chunks(sizes[0]).zip(golden.chunks(sizes[1]));
            for (offset, ((a, b), (x, y))) in bytes.zip(targets.chunks(parts).zip(goldens.chunks(parts))).enumerate() {
                let unequal = x.iter().zip(y).find(|(x, y)| if by_bytes { a != b } else { !is_same(**x, **y) });
                let Some((&first_x, &first_y)) = unequal else {
                    self.add_equal(1);
                    continue;
                };
                let flat_index = (start + offset) as u64;
                let mismatch =
                    || Mismatch { flat_index, index: unravelled(flat_index, shape), values: Some([first_x, first_y]) };
                self.first_mismatch.get_or_insert_with(mismatch);
                let distance = length(x.iter().zip(y).map(|(x, y)| x - y));
                self.add_unequal(distance, length(x.iter().copied()).max(length(y.iter().copied())));
            }
        }
    }

    fn add_equal(&mut self, count: u64) {
        self.equal += count;
        self.within_thousandth += count;
        self.within_hundredth += count;
    }

    fn add_unequal(&mut self, distance: f64, magnitude: f64) {
        let relative = if distance.is_infinite() { distance } else { distance / magnitude };
        self.within_thousandth += u64::from(relative <= 0.001);
        self.within_hundredth += u64::from(relative <= 0.01);
        let worse = |known: f64, new: f64| if known.is_nan() || new <= known { known } else { new };
        self.max_absolute = worse(self.max_absolute, distance);
        self.max_relative = worse(self.max_relative, relative);
        self.error_squares += distance * distance;
    }
}

fn elements(shape: &[u64]) -> u64 {
    shape.iter().product()
}

fn is_same(x: f64, y: f64) -> bool {
    x == y || (x.is_nan() && y.is_nan())
}

/// Of a real or a complex number.
fn length(parts: impl Iterator<Item = f64>) -> f64 {
    parts.map(f64::abs).reduce(f64::hypot).unwrap_or(0.0)
}

fn cropped<'a>(view: &TensorView<'a>, shape: &[u64]) -> TensorView<'a> {
    let crop = |view: TensorView<'a>, (axis, &size)| view.narrowed(axis, 0..size).expect("the view holds the shape");
    shape.iter().enumerate().fold(view.clone(), crop)
}

fn unravelled(mut flat_index: u64, shape: &[u64]) -> Shape {
    let mut index = Shape::from(shape);
    for place in index.iter_mut().rev() {
        (*place, flat_index) = (flat_index % *place, flat_index / *place);
    }
    index
}
