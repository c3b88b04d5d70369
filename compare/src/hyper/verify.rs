//! Holds a config against rules.

use serde::Serialize;

use super::config::Config;
use super::leaves::{Leaves, leaves};
use super::rules::Rule;
use crate::logs::Literal;

const SIMILAR_KEY: f64 = 0.8;
/// Each hint measures a key against all of the config's.
const MAX_HINTS: usize = 20;

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Passed,
    Failed,
    NotApplicable,
}

#[derive(Serialize)]
pub struct Check<'a> {
    pub key: &'a str,
    pub required: &'a Literal,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub actual: Option<&'a Literal>,
    pub outcome: Outcome,
    /// Why the rule matters, or why it does not apply.
    pub reason: String,
}

/// By key.
pub fn verify<'a>(config: &'a Config, rules: &'a [Rule]) -> Vec<Check<'a>> {
    let (leaves, mut hints_left) = (leaves(&config.tree), MAX_HINTS);
    let check = |rule: &'a Rule| {
        let actual = find(&leaves, &rule.key);
        let (outcome, reason) = match actual {
            Some(actual) if satisfies(actual, rule) => (Outcome::Passed, rule.why.into()),
            Some(_) if rule.key.starts_with("critic") && !has_critic(&leaves) => {
                (Outcome::Failed, format!("{} (though this run trains no critic)", rule.why))
            }
            Some(_) => (Outcome::Failed, rule.why.into()),
            None => absence(&leaves, rule, &mut hints_left),
        };
        Check { key: &rule.key, required: &rule.required, actual, outcome, reason }
    };
    let mut checks: Vec<_> = rules.iter().map(check).collect();
    checks.sort_by_key(|check| check.key);
    checks
}

fn find<'a>(leaves: &Leaves<'a>, key: &str) -> Option<&'a Literal> {
    let slashed = key.replace('.', "/");
    let spellings = [
        key.into(),
        // msprobe's table leaves `megatron` out of one path.
        slashed.replace("actor/override_transformer_config", "actor/megatron/override_transformer_config"),
        format!("ray_kwargs/ray_init/runtime_env/env_vars/{key}"),
        slashed,
    ];
    spellings.iter().find_map(|key| leaves.get(key).copied())
}

fn satisfies(actual: &Literal, rule: &Rule) -> bool {
    match (actual, &rule.required) {
        (actual, required) if actual == required => true,
        // What people write in YAML for Python's None, True and False.
        (Literal::None, Literal::Text(word)) => word == "None",
        (Literal::Bool(truth), Literal::Text(word)) => {
            let words = if *truth { ["true", "yes", "on"] } else { ["false", "no", "off"] };
            words.contains(&&word.to_lowercase()[..])
        }
        (Literal::Text(text), number) => is_variable(&rule.key) && *text == number.to_string(),
        _ => false,
    }
}

fn is_variable(key: &str) -> bool {
    key.rsplit(['/', '.']).take(1).any(|name| !name.contains(char::is_lowercase))
}

fn has_critic(leaves: &Leaves) -> bool {
    match leaves.get("critic/enable") {
        Some(Literal::Bool(is_enabled)) => *is_enabled,
        _ => leaves.get("algorithm/adv_estimator").is_none_or(|estimator| estimator.text() == Some("gae")),
    }
}

fn nearest_key<'a>(leaves: &'a Leaves, wanted: &str) -> Option<&'a String> {
    let measured = leaves.keys().map(|key| (strsim::normalized_levenshtein(key, wanted), key));
    measured.filter(|(likeness, _)| *likeness > SIMILAR_KEY).max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, key)| key)
}

/// An unknown key that the config lacks fails, or a misspelt rule would pass for ever.
fn absence(leaves: &Leaves, rule: &Rule, hints_left: &mut usize) -> (Outcome, String) {
    let backend = leaves.get("actor_rollout_ref/actor/strategy").and_then(|strategy| strategy.text());
    let needed = rule.key.split(['/', '.']).find_map(|part| match part {
        "megatron" | "override_transformer_config" | "load_weight" => Some("megatron"),
        "fsdp" | "fsdp_config" => Some("fsdp"),
        _ => None,
    });
    let reason = match backend.zip(needed) {
        Some((backend, needed)) if !backend.starts_with(needed) => {
            format!("it is for {needed}, and this run uses {backend}")
        }
        _ if rule.is_known && is_variable(&rule.key) => {
            "an environment variable that the config does not set; check it in the job's environment".into()
        }
        _ if rule.is_known => "this verl version or recipe does not set it".into(),
        _ => {
            let nearest = (*hints_left > 0).then(|| nearest_key(leaves, &rule.key.replace('.', "/"))).flatten();
            *hints_left = hints_left.saturating_sub(1);
            let hint = nearest.map(|key| format!("; is it {key}?"));
            return (Outcome::Failed, format!("the config has no such key{}", hint.unwrap_or_default()));
        }
    };
    (Outcome::NotApplicable, reason)
}
