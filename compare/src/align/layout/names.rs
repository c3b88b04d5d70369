//! The name of each module within the whole model: its own run's, and the one by which it pairs.

use std::collections::{BTreeMap, BTreeSet};

use tensortap_format::entry::Kind;

use super::ranks::Ranks;
use super::{Backend, Said};
use crate::align::renames::Renames;
use crate::align::{GOLDEN, Mappings, SIDE_NAMES, TARGET, unwrapped};
use crate::model::Trace;

/// Megatron's names for parts of a path, and those of Hugging Face and vLLM. Fused modules are left to `fused`.
const MEGATRON: [(&str, &str); 12] = [
    ("embedding.word_embeddings", "model.embed_tokens"),
    ("decoder.final_layernorm", "model.norm"),
    ("decoder", "model"),
    ("output_layer", "lm_head"),
    ("self_attention", "self_attn"),
    ("q_layernorm", "q_norm"),
    ("k_layernorm", "k_norm"),
    ("core_attention", "attn"),
    ("linear_proj", "o_proj"),
    ("pre_mlp_layernorm", "post_attention_layernorm"),
    ("router", "gate"),
    ("linear_fc2", "down_proj"),
];

pub struct Names {
    side: usize,
    pub is_megatrons: bool,
    /// For each trace.
    renames: Vec<Renames>,
    /// For each stage and list of layers, what to add to the numbers.
    offsets: Vec<BTreeMap<String, u32>>,
}

impl Names {
    pub fn of(side: usize, sides: [&[Trace]; 2], ranks: &Ranks, mappings: &Mappings, said: &mut Said) -> Self {
        let (traces, overrides) = (sides[side], &mappings.layouts);
        let is_megatrons = match overrides.backend {
            Some(backend) if side == TARGET => backend == Backend::Megatron,
            _ => traces.iter().any(is_megatrons),
        };
        if is_megatrons && !sides[1 - side].iter().any(self::is_megatrons) {
            said.note(format!("the {}'s modules were paired by Megatron's names", SIDE_NAMES[side]), "");
        }
        let renames =
            |trace| if side == TARGET { Renames::of([trace, &sides[GOLDEN][0]], mappings) } else { Renames::default() };
        let mut names = Self { side, is_megatrons, renames: traces.iter().map(renames).collect(), offsets: Vec::new() };
        let mut counts = BTreeMap::<String, u32>::new();
        for stage in 0..ranks.stage_count() {
            let mut lists = BTreeMap::<String, BTreeSet<u32>>::new();
            let members = traces.iter().zip(&ranks.seats).filter(|(_, seat)| seat.stage == stage);
            let modules = members.flat_map(|(trace, _)| &trace.calls).filter(|call| call.kind == Kind::Module);
            for call in modules.filter(|call| !is_placeholder(&call.class)) {
                if let Some((list, number, _)) = split_at_layer(&names.plain(&call.name)) {
                    lists.entry(list.into()).or_default().insert(number);
                }
            }
            let given = overrides.side(side).stages.get(stage).and_then(|stage| stage.first_layer);
            let mut offsets = BTreeMap::new();
            for (list, numbers) in lists {
                let (count, [first, last]) =
                    (counts.entry(list.clone()).or_default(), [numbers.first(), numbers.last()]);
                let offset = given.unwrap_or(if first == Some(&0) { *count } else { 0 });
                *count = last.map_or(0, |last| last.saturating_add(offset).saturating_add(1));
                if offset > 0 {
                    let kind = format!("layer numbers restart in the {}'s stages", SIDE_NAMES[side]);
                    said.note(kind, format!("({list}0 of stage {stage} is {list}{offset})"));
                }
                offsets.insert(list, offset);
            }
            names.offsets.push(offsets);
        }
        names
    }

    /// The name in its own run, with the layer's number within the whole model.
    pub fn shown(&self, stage: usize, path: &str) -> String {
        let plain = self.plain(path);
        self.renumbered(stage, &plain, &plain)
    }

    pub fn key(&self, trace: usize, stage: usize, path: &str) -> String {
        if self.renames[trace].changes(path) {
            return self.renumbered(stage, &self.plain(path), &self.renames[trace].key(self.side, path));
        }
        let shown = self.shown(stage, path);
        if !self.is_megatrons {
            return shown;
        }
        let translate =
            |path: String, (own, usual): &(&str, &str)| path.replace(&format!(".{own}."), &format!(".{usual}."));
        MEGATRON.iter().fold(format!(".{shown}."), translate).trim_matches('.').into()
    }

    /// Megatron's model is a list of chunks.
    fn plain(&self, path: &str) -> String {
        let path = unwrapped(path);
        let in_chunk = path.strip_prefix("0.").or(path.strip_prefix('0').filter(|rest| rest.is_empty()));
        in_chunk.filter(|_| self.is_megatrons).unwrap_or(&path).into()
    }

    fn renumbered(&self, stage: usize, own: &str, path: &str) -> String {
        let offset = split_at_layer(own).and_then(|(list, ..)| self.offsets[stage].get(list));
        match offset.zip(split_at_layer(path)) {
            Some((&offset, (list, number, rest))) => format!("{list}{}{rest}", number.saturating_add(offset)),
            None => path.into(),
        }
    }
}

pub fn is_megatrons(trace: &Trace) -> bool {
    trace
        .calls
        .iter()
        .any(|call| matches!(leaf(&call.name), "linear_qkv" | "linear_fc1") && call.name.contains("decoder."))
}

/// What stands in a stage for a module that another stage has.
pub fn is_placeholder(class: &str) -> bool {
    matches!(class, "Identity" | "IdentityOp" | "PPMissingLayer")
}

pub fn is_expert(path: &str) -> bool {
    path.contains("experts.") && !path.contains("shared_experts.")
}

pub fn leaf(path: &str) -> &str {
    path.rsplit('.').next().unwrap_or(path)
}

pub fn child(path: &str, name: &str) -> String {
    if path.is_empty() { name.into() } else { format!("{path}.{name}") }
}

pub fn sibling(path: &str, name: &str) -> String {
    child(path.rsplit_once('.').map_or("", |(parent, _)| parent), name)
}

pub fn layer_number(path: &str) -> Option<u32> {
    split_at_layer(path).map(|(_, number, _)| number)
}

/// Around the first part that is a number.
fn split_at_layer(path: &str) -> Option<(&str, u32, &str)> {
    let mut start = 0;
    for part in path.split('.') {
        if let Ok(number) = part.parse() {
            return Some((&path[..start], number, &path[start + part.len()..]));
        }
        start += part.len() + 1;
    }
    None
}
