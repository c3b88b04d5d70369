//! Which operators each of msprobe's risk levels keeps.

use crate::config::RiskLevel;

/// Operators that only move, copy, cast or create data.
const LOW_RISK: &[&str] = &[
    "_to_copy",
    "_unsafe_view",
    "alias",
    "arange",
    "as_strided",
    "cat",
    "chunk",
    "clamp",
    "clamp_max",
    "clamp_min",
    "clone",
    "copy",
    "detach",
    "empty",
    "empty_like",
    "empty_strided",
    "expand",
    "eye",
    "fill",
    "flip",
    "full",
    "full_like",
    "lift_fresh",
    "narrow",
    "new_empty",
    "new_empty_strided",
    "new_full",
    "new_ones",
    "new_zeros",
    "ones",
    "ones_like",
    "permute",
    "repeat",
    "reshape",
    "roll",
    "scalar_tensor",
    "select",
    "select_backward",
    "slice",
    "slice_backward",
    "split",
    "split_with_sizes",
    "squeeze",
    "stack",
    "t",
    "transpose",
    "tril",
    "triu",
    "unbind",
    "unsqueeze",
    "view",
    "zero",
    "zeros",
    "zeros_like",
];
const MATRIX_PRODUCTS: &[&str] = &["addbmm", "addmm", "addmv", "baddbmm", "bmm", "dot", "matmul", "mm", "mv"];
const CORE_FAMILIES: &[&str] = &["attention", "conv", "embedding", "_fused_", "linear", "_mm", "norm"];

/// `name` is a record's, such as `Aten.mm`. Operators of other namespaces are custom kernels, and always kept.
pub fn keeps(level: RiskLevel, name: &str) -> bool {
    let Some(operator) = name.strip_prefix("Aten.") else { return true };
    let operator = operator.trim_end_matches('_');
    match level {
        RiskLevel::All => true,
        RiskLevel::Focus => !LOW_RISK.contains(&operator),
        RiskLevel::Core => {
            MATRIX_PRODUCTS.contains(&operator) || CORE_FAMILIES.iter().any(|family| operator.contains(family))
        }
    }
}
