//! Taking an entry's name apart. It is the inverse of [`tensortap_format::RecordName`].

use tensortap_format::Section;
use tensortap_format::entry::Kind;

/// What the entries of one call have in common.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CallName<'a> {
    pub kind: Kind,
    pub name: &'a str,
    pub class: &'a str,
    pub ordinal: u32,
}

/// A name of no known form is taken whole, as an operator's.
pub fn parse(entry: &str) -> (CallName<'_>, Section) {
    let whole = CallName { kind: Kind::Operator, name: entry, class: "", ordinal: 0 };
    module(entry).or_else(|| other(entry)).unwrap_or((whole, Section::Call))
}

fn module(entry: &str) -> Option<(CallName<'_>, Section)> {
    let rest = entry.strip_prefix("Module.")?;
    let (rest, ordinal) = numbered(rest).unwrap_or((rest, 0));
    let (rest, section) = match rest.rsplit_once('.')? {
        (rest, "forward") => (rest, Section::Call),
        (rest, "backward") => (rest, Section::Backward),
        (rest, "parameters_grad") => (rest, Section::ParameterGrads),
        _ => return None,
    };
    let (name, class) = rest.rsplit_once('.').unwrap_or(("", rest));
    Some((CallName { kind: Kind::Module, name, class, ordinal }, section))
}

fn other(entry: &str) -> Option<(CallName<'_>, Section)> {
    let (rest, part) = entry.rsplit_once('.')?;
    let (name, ordinal) = numbered(rest)?;
    let kind = if name.starts_with("Distributed.") { Kind::Collective } else { Kind::Operator };
    let (kind, section) = match part {
        "forward" => (kind, Section::Call),
        "backward" => (kind, Section::Backward),
        "debug" => (Kind::Saved, Section::Call),
        _ => return None,
    };
    Some((CallName { kind, name, class: "", ordinal }, section))
}

fn numbered(name: &str) -> Option<(&str, u32)> {
    let (rest, number) = name.rsplit_once('.')?;
    Some((rest, number.parse().ok()?))
}
