//! Record names, spelled as msprobe spells them so that its users' filters keep working.

use std::fmt;

use crate::entry::{Kind, Phase};

/// One call gives up to three records.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Section {
    Call,
    Backward,
    ParameterGrads,
}

impl Section {
    pub const ALL: [Self; 3] = [Self::Call, Self::Backward, Self::ParameterGrads];

    /// The phase of this record of a call that was made in `call_phase`.
    pub fn phase(self, call_phase: Phase) -> Phase {
        if self == Self::Call { call_phase } else { Phase::Backward }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct RecordName<'a> {
    pub kind: Kind,
    pub phase: Phase,
    pub name: &'a str,
    pub class: &'a str,
    pub ordinal: u32,
    pub section: Section,
}

impl fmt::Display for RecordName<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { name, class, ordinal, .. } = *self;
        let part = match self.section {
            Section::ParameterGrads => "parameters_grad",
            section => section.phase(self.phase).name(),
        };
        match (self.kind, self.section) {
            (Kind::Module, _) => {
                f.write_str("Module.")?;
                [name, class].iter().filter(|text| !text.is_empty()).try_for_each(|text| write!(f, "{text}."))?;
                write!(f, "{part}.{ordinal}")
            }
            (Kind::Saved, Section::Call) => write!(f, "{name}.{ordinal}.debug"),
            (Kind::Saved, _) => write!(f, "{name}_grad.{ordinal}.debug"),
            _ => write!(f, "{name}.{ordinal}.{part}"),
        }
    }
}
