use tensortap_format::summary::Summary;

/// Max, min, mean and norm over all elements, as other tools give them; `None` where they computed none.
pub type Statistics = [Option<f64>; 4];

/// A count is 1 for "at least one". A statistic that NaN, Inf or an overflow spoiled is unknown.
pub fn summary([max, min, mean, norm]: Statistics) -> Summary {
    let finite = |number: Option<f64>| number.filter(|number| number.is_finite()).unwrap_or(f64::NAN);
    Summary {
        min: finite(min),
        max: finite(max),
        mean: finite(mean),
        // msprobe writes that of a tensor of no dimensions with its sign.
        norm: finite(norm).abs(),
        nan: [max, min].into_iter().flatten().any(f64::is_nan).into(),
        pos_inf: (max == Some(f64::INFINITY)).into(),
        neg_inf: (min == Some(f64::NEG_INFINITY)).into(),
        hash: None,
        sketch: None,
    }
}
