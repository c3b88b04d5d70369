//! What a config must say for two runs to be comparable: the built-in table, or a user's file.

use std::path::Path;

use serde_json::Value;

use super::leaves::{check_paths, flatten};
use crate::logs::Literal;
use crate::read::text;
use crate::{Error, Result};

/// Many times the keys of verl's config. A rule's key may have to be measured against each of those.
const MAX_RULES: usize = 10_000;

const MINI_BATCH_ORDER: &str = "shuffled mini-batches give each update other samples on the two machines";
const DYNAMIC_BATCHES: &str = "batching by token count changes the shapes of tensors and the order of sums";
const PADDING: &str = "pad tokens otherwise enter the tensors and their statistics, with values that vary by device";
const WEIGHTS: &str = "Megatron otherwise starts from random weights";

/// The keys and values of msprobe's table.
const BUILT_IN: [(&str, Literal, &str); 17] = {
    use Literal::{Bool, Int};
    [
        ("data/shuffle", Bool(false), "with shuffled data the two runs may see other prompts at each step"),
        (
            "trainer/balance_batch",
            Bool(false),
            "balancing moves samples between ranks by length, so ranks no longer pair",
        ),
        ("actor_rollout_ref/actor/shuffle", Bool(false), MINI_BATCH_ORDER),
        ("critic/shuffle", Bool(false), MINI_BATCH_ORDER),
        ("actor_rollout_ref/actor/use_dynamic_bsz", Bool(false), DYNAMIC_BATCHES),
        ("critic/use_dynamic_bsz", Bool(false), DYNAMIC_BATCHES),
        ("actor_rollout_ref/ref/log_prob_use_dynamic_bsz", Bool(false), DYNAMIC_BATCHES),
        ("actor_rollout_ref/rollout/log_prob_use_dynamic_bsz", Bool(false), DYNAMIC_BATCHES),
        ("actor_rollout_ref/model/use_remove_padding", Bool(true), PADDING),
        ("actor_rollout_ref/actor/use_remove_padding", Bool(true), PADDING),
        ("critic/model/use_remove_padding", Bool(true), PADDING),
        ("actor_rollout_ref/actor/load_weight", Bool(true), WEIGHTS),
        ("actor_rollout_ref/ref/load_weight", Bool(true), WEIGHTS),
        (
            "actor_rollout_ref/actor/megatron/override_transformer_config/use_ascend_mc2",
            Bool(false),
            "it fuses matrix products with communication, on Ascend only, so sums run in another order",
        ),
        (
            "actor_rollout_ref/actor/override_transformer_config/calculate_per_token_loss",
            Bool(false),
            "it changes how the loss, and so every gradient, is scaled",
        ),
        (
            "algorithm/filter_groups/enable",
            Bool(false),
            "resampling makes a batch depend on rewards, so one flipped reward changes the data",
        ),
        (
            "VLLM_ASCEND_ENABLE_NZ",
            Int(0),
            "Ascend's NZ layout of weights runs other kernels in rollout than in training",
        ),
    ]
};

pub struct Rule {
    pub key: String,
    pub required: Literal,
    pub why: &'static str,
    /// The built-in table has the key, so its absence from a config is no typing error.
    pub is_known: bool,
}

impl Rule {
    pub fn built_in() -> Vec<Self> {
        BUILT_IN.into_iter().map(|(key, required, _)| Self::new(key.into(), required)).collect()
    }

    pub fn read(path: &Path) -> Result<Vec<Self>> {
        let form = "rules are YAML, nested like the config or with lines such as `data/shuffle: false`, and come \
                    before the log";
        let tree = match text::yaml(path, form)?.map(literal) {
            Some(Literal::Dict(tree)) if !tree.is_empty() => tree,
            _ => return Err(Error::malformed(path, format!("holds no rules; {form}"))),
        };
        check_paths(&tree).map_err(|problem| Error::malformed(path, problem))?;
        match flatten(&tree) {
            rules if rules.len() > MAX_RULES => {
                Err(Error::malformed(path, format!("holds {} rules, and the limit is {MAX_RULES}", rules.len())))
            }
            rules => Ok(rules.into_iter().map(|(key, required)| Self::new(key, required.clone())).collect()),
        }
    }

    fn new(key: String, required: Literal) -> Self {
        let known = BUILT_IN.into_iter().find(|(known, ..)| *known == key.replace('.', "/"));
        let why = known.as_ref().filter(|(_, value, _)| *value == required).map(|(.., why)| *why);
        Self { key, required, why: why.unwrap_or("the rules file requires it"), is_known: known.is_some() }
    }
}

fn literal(value: Value) -> Literal {
    match value {
        Value::Null => Literal::None,
        Value::Bool(truth) => Literal::Bool(truth),
        Value::Number(number) => {
            number.as_i128().map_or(Literal::Float(number.as_f64().unwrap_or(f64::NAN)), Literal::Int)
        }
        Value::String(text) => Literal::Text(text),
        Value::Array(items) => Literal::List(items.into_iter().map(literal).collect()),
        Value::Object(items) => Literal::Dict(items.into_iter().map(|(key, item)| (key, literal(item))).collect()),
    }
}
