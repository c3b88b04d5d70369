//! What a metric's name says about it.

use super::series::Format;

const OF_THE_MACHINE: &[&str] = &[
    "time",
    "timing",
    "runtime",
    "elapsed",
    "remaining",
    "eta",
    "duration",
    "latency",
    "ms",
    "sec",
    "second",
    "seconds",
    "throughput",
    "speed",
    "mfu",
    "tflop",
    "tflops",
    "flos",
    "tps",
    "tgs",
    "mem",
    "memory",
    "gb",
    "gib",
    "idle",
    "energy",
    "power",
];
const OF_THE_MODEL: &[&str] = &["loss", "reward", "rewards", "score", "acc", "accuracy"];

/// Speed and memory, which differ between any two machines.
pub fn is_performance(name: &str) -> bool {
    let name = name.to_lowercase();
    let has = |words: &[&str]| name.split(|c: char| !c.is_alphanumeric()).any(|word| words.contains(&word));
    let is_rate = name.ends_with("/s") || name.contains("/s/") || name.contains("/s)");
    name.starts_with("perf/") || name.starts_with("timing") || ((is_rate || has(OF_THE_MACHINE)) && !has(OF_THE_MODEL))
}

/// So small by nature that an absolute tolerance would hide any change.
pub fn is_learning_rate(name: &str) -> bool {
    name.split(|c: char| !c.is_alphanumeric()).any(|word| word == "lr" || word == "learning")
}

/// These trainers log the mean of a loss since their last line.
pub fn is_mean_over_interval(format: Format, name: &str) -> bool {
    format != Format::Verl && name.ends_with("loss") && !name.starts_with("eval")
}

/// For logs of two different trainers.
pub fn common(name: String) -> String {
    match &name[..] {
        "lm loss" | "train/loss" => "loss".into(),
        "grad norm" | "train/grad_norm" => "grad_norm".into(),
        "learning rate" | "train/lr" => "learning_rate".into(),
        "validation lm loss value" | "val/loss" => "eval_loss".into(),
        _ => name,
    }
}
