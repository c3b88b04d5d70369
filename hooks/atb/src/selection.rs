//! Which executions, and which of their tensors, are wanted. Nothing here allocates.

use tensortap_capture::config::NumberSet;
use tensortap_capture::name_matches;

use crate::path::{Folder, Operation, Phase};
use crate::request::{Detail, Part, Time};

/// What comes with an operation that is chosen.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Family {
    /// Nothing. With no ids or names, the top-level operations are the chosen ones.
    #[default]
    None,
    Descendants,
    /// msit's flags: a name brings only the operation's kernels, and with no ids or names all is chosen.
    Msit {
        descendants_of_ids: bool,
    },
}

/// By default, nothing.
#[derive(Default)]
pub struct Selection {
    pub(crate) counts: Option<NumberSet>,
    pub(crate) devices: NumberSet,
    pub(crate) ids: Vec<Vec<u64>>,
    /// Beginnings of types, in any case.
    pub(crate) names: Vec<String>,
    pub(crate) parts_of_paths: Vec<String>,
    pub(crate) family: Family,
    pub(crate) kernels: bool,
    pub(crate) tensors: bool,
    pub(crate) detail: Detail,
    pub(crate) time: Time,
    pub(crate) part: Part,
}

impl Selection {
    #[inline]
    pub fn wants_count(&self, count: u64) -> bool {
        self.counts.as_ref().is_some_and(|counts| counts.contains(count))
    }

    /// ATB keeps this answer for ever, so only flags, which cannot change, are applied here. A kernel is asked
    /// about under its operation's type.
    #[inline]
    pub fn may_want(&self, ids: &[i64], class: &[u8]) -> bool {
        !self.is_by_flags()
            || self.chooses_all()
            || self.chooses_ids(ids.iter().map(|&id| id as u64))
            || self.chooses_class(class)
    }

    /// A path that makes no sense is let through, so that its loss gets told.
    #[inline]
    pub fn wants_path(&self, path: &[u8]) -> bool {
        Folder::parse(path).is_none_or(|folder| self.wants_folder(folder))
    }

    #[inline]
    pub fn wants_before(&self) -> bool {
        self.wants_tensor(Phase::Before, false) || self.wants_tensor(Phase::Before, true)
    }

    #[inline]
    pub fn wants_after(&self) -> bool {
        self.wants_tensor(Phase::After, false) || self.wants_tensor(Phase::After, true)
    }

    pub fn wants_parameters(&self) -> bool {
        self.tensors
    }

    /// Whether ATB has to wait for the device before it copies.
    pub fn wants_bytes(&self) -> bool {
        self.detail != Detail::Description
    }

    /// For a folder that [`may_want`](Self::may_want) has let through.
    #[inline]
    pub(crate) fn wants_folder(&self, folder: Folder) -> bool {
        self.devices.contains(folder.device.map_or(u64::MAX, u64::from))
            && (self.is_by_flags() || self.wants_operation(folder.operation))
    }

    #[inline]
    pub(crate) fn wants_operation(&self, operation: Operation) -> bool {
        if !self.kernels && operation.is_kernel() {
            return false;
        }
        if self.chooses_all() {
            return self.family != Family::None || !operation.0.contains(&b'/');
        }
        let is_named = || match self.family {
            Family::Descendants => operation.levels().flatten().any(|(_, class)| self.chooses_class(class)),
            _ => self.chooses_class(operation.class()),
        };
        let is_listed = |part: &String| str::from_utf8(operation.0).is_ok_and(|path| name_matches(path, part));
        self.chooses_ids(operation.ids())
            || (!self.names.is_empty() && is_named())
            || self.parts_of_paths.iter().any(is_listed)
    }

    #[inline]
    pub(crate) fn wants_tensor(&self, phase: Phase, is_output: bool) -> bool {
        let is_in_time = match self.time {
            Time::Before => phase == Phase::Before,
            Time::After => phase == Phase::After,
            Time::Both => true,
            Time::InputsBeforeOutputsAfter => is_output == (phase == Phase::After),
        };
        self.tensors && is_in_time && self.part != if is_output { Part::Inputs } else { Part::Outputs }
    }

    pub(crate) fn is_filtered(&self) -> bool {
        !self.chooses_all()
    }

    fn is_by_flags(&self) -> bool {
        matches!(self.family, Family::Msit { .. })
    }

    fn chooses_all(&self) -> bool {
        self.ids.is_empty() && self.names.is_empty() && self.parts_of_paths.is_empty()
    }

    #[inline]
    fn chooses_ids(&self, ids: impl Iterator<Item = u64> + Clone) -> bool {
        let descendants = matches!(self.family, Family::Descendants | Family::Msit { descendants_of_ids: true });
        self.ids.iter().any(|chosen| {
            let mut ids = ids.clone();
            chosen.iter().all(|&id| ids.next() == Some(id)) && (descendants || ids.next().is_none())
        })
    }

    #[inline]
    fn chooses_class(&self, class: &[u8]) -> bool {
        let begins =
            |name: &String| class.get(..name.len()).is_some_and(|start| start.eq_ignore_ascii_case(name.as_bytes()));
        self.names.iter().any(begins)
    }
}
