//! The stages of one step of verl.

use serde::{Serialize, Serializer};

/// In the order in which verl runs them.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    Generate,
    LogProb,
    Reference,
    Values,
    /// It runs no model, and so has key data alone.
    Advantage,
    CriticUpdate,
    ActorUpdate,
}

/// The collector's and MindSpeed-RL's tags, in the order in which one follows from the other.
const TAGS: [(&str, Stage); 16] = [
    ("prompts", Stage::Generate),
    ("responses", Stage::Generate),
    ("response_mask", Stage::Generate),
    ("input_ids", Stage::Generate),
    ("attention_mask", Stage::Generate),
    ("position_ids", Stage::Generate),
    ("rollout_log_prob", Stage::Generate),
    ("old_log_prob", Stage::LogProb),
    ("ref_log_prob", Stage::Reference),
    ("values", Stage::Values),
    ("rewards", Stage::Advantage),
    ("advantages", Stage::Advantage),
    ("returns", Stage::Advantage),
    ("log_prob", Stage::ActorUpdate),
    ("kl_loss", Stage::ActorUpdate),
    ("loss", Stage::ActorUpdate),
];

impl Stage {
    const ALL: [Self; 7] = {
        use Stage::*;
        [Generate, LogProb, Reference, Values, Advantage, CriticUpdate, ActorUpdate]
    };

    pub fn name(self) -> &'static str {
        match self {
            Self::Generate => "actor_generate_sequences",
            Self::LogProb => "actor_compute_log_prob",
            Self::Reference => "reference_compute_log_prob",
            Self::Values => "critic_compute_values",
            Self::Advantage => "compute_advantage",
            Self::CriticUpdate => "critic_update",
            Self::ActorUpdate => "actor_update",
        }
    }

    /// verl's own profiler spells two of them differently.
    pub fn of_folder(name: &str) -> Option<Self> {
        match name {
            "ref_compute_log_prob" => Some(Self::Reference),
            "compute_values" => Some(Self::Values),
            _ => Self::ALL.into_iter().find(|stage| stage.name() == name),
        }
    }

    /// The stage that makes the key data of this tag, and the tag's place within it.
    pub fn of_tag(tag: &str) -> Option<(Self, usize)> {
        let of_update = || match tag.split_once('_')? {
            // A gradient follows from the losses.
            ("actor", name) => Some((Self::ActorUpdate, TAGS.len() + usize::from(name == "grad_norm"))),
            ("critic", name) => Some((Self::CriticUpdate, TAGS.len() + usize::from(name == "grad_norm"))),
            _ => None,
        };
        TAGS.iter().position(|(known, _)| *known == tag).map(|place| (TAGS[place].1, place)).or_else(of_update)
    }
}

impl Serialize for Stage {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name())
    }
}
