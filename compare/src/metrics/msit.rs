//! What only msit's columns need of the pass over two tensors. It costs two exponentials for each element.

/// msit leaves out the places where the golden value is no larger than this.
const EPSILON: f64 = f32::EPSILON as f64;

#[derive(Clone, Copy, Default)]
pub struct MsitSums {
    pub max_absolute: f64,
    pub max_relative: f64,
    pub absolute: f64,
    pub relative: f64,
    /// Of the target and of the golden run. `None` before the first element.
    softmaxes: Option<[Softmax; 2]>,
}

/// Sums of `exp(x - largest)`: plain, and times `golden - target`.
#[derive(Clone, Copy)]
struct Softmax {
    largest: f64,
    total: f64,
    gaps: f64,
}

impl MsitSums {
    pub fn of(targets: &[f64], goldens: &[f64]) -> Self {
        let pairs = || targets.iter().zip(goldens);
        let softmax = |side: &[f64]| {
            let largest = side.iter().copied().fold(f64::MIN, f64::max);
            let terms =
                side.iter().zip(pairs()).map(|(own, (target, golden))| ((own - largest).exp(), golden - target));
            let (total, gaps) = terms.fold((0.0, 0.0), |sums, (weight, gap)| (sums.0 + weight, sums.1 + weight * gap));
            Softmax { largest, total, gaps }
        };
        let mut sums = Self { softmaxes: Some([targets, goldens].map(softmax)), ..Self::default() };
        for (target, golden) in pairs().filter(|(_, golden)| golden.abs() > EPSILON) {
            let (absolute, relative) = ((target - golden).abs(), (target / golden - 1.0).abs());
            sums = sums.merged(Self {
                max_absolute: absolute,
                max_relative: relative,
                absolute,
                relative,
                softmaxes: None,
            });
        }
        sums
    }

    pub fn merged(self, other: Self) -> Self {
        let both = self.softmaxes.zip(other.softmaxes).map(|(a, b)| [0, 1].map(|side| a[side].merged(b[side])));
        Self {
            max_absolute: self.max_absolute.max(other.max_absolute),
            max_relative: self.max_relative.max(other.max_relative),
            absolute: self.absolute + other.absolute,
            relative: self.relative + other.relative,
            softmaxes: both.or(self.softmaxes).or(other.softmaxes),
        }
    }

    /// Of the target's softmax from the golden run's, each over the whole tensor.
    pub fn kl_divergence(&self) -> f64 {
        self.softmaxes.map_or(0.0, |[target, golden]| {
            let log_ratio = (target.largest - golden.largest) + (target.total / golden.total).ln();
            (golden.gaps / golden.total + log_ratio).max(0.0)
        })
    }
}

impl Softmax {
    fn merged(self, other: Self) -> Self {
        let largest = self.largest.max(other.largest);
        let [own, theirs] = [self, other].map(|side| (side.largest - largest).exp());
        Self { largest, total: self.total * own + other.total * theirs, gaps: self.gaps * own + other.gaps * theirs }
    }
}
