//! Which calls, and which of their values, the config asks for.

use std::sync::Arc;

use tensortap_format::entry::{Call, CallId, Kind, Phase, Role};
use tensortap_format::{RecordName, Section};

use crate::config::{Config, DataMode, Level, RiskLevel, Task};
use crate::risk;
use crate::symbols::Symbols;

/// A call's id together with what is wanted of it, so that a hook can skip the rest without asking again.
///
/// Bit `r` of the low byte is set if values of the `r`th [`Role`] are wanted. 0 stands for no call.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct CallHandle(pub u64);

impl CallHandle {
    const SAVED_SECTIONS: u32 = 8;
    /// The call is, or is inside, one that `list` names.
    const LISTED: u64 = 1 << 11;
    /// The same for `tensor_list`.
    const TENSOR_LISTED: u64 = 1 << 12;
    const OPERATOR: u64 = 1 << 13;
    const BOUNDARY: u64 = 1 << 14;
    const ID: u32 = 16;

    pub fn id(self) -> CallId {
        CallId(self.0 >> Self::ID)
    }

    pub fn wants(self, role: Role) -> bool {
        self.0 & 1 << role as u32 != 0
    }

    pub fn wants_any(self) -> bool {
        self.0 as u8 != 0
    }

    pub(crate) fn saves(self, role: Role) -> bool {
        self.0 & 1 << (Self::SAVED_SECTIONS + role.section() as u32) != 0
    }

    /// Whether the call writes its outputs itself, rather than hands on what inner calls wrote.
    pub(crate) fn writes(self) -> bool {
        self.0 & Self::BOUNDARY == 0
    }

    pub(crate) fn is_operator(self) -> bool {
        self.0 & Self::OPERATOR != 0
    }
}

/// Where execution stands relative to `scope`.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Window {
    Before,
    Inside,
    /// The last record has begun; the window shuts when it ends.
    Closing(CallId, Section),
    After,
}

/// The filters' state within one step.
#[derive(Clone)]
pub struct Selector {
    config: Arc<Config>,
    window: Window,
    /// Gradient records that are ends of the window. Their names are known at forward time, and they run later.
    pending_ends: [Option<(CallId, Section)>; 2],
    unmatched: Vec<String>,
    roles: u64,
}

impl Selector {
    pub fn new(config: Arc<Config>) -> Self {
        let patterns = config.list.iter().chain(&config.tensor_list).chain(config.scope.iter().flatten());
        Self {
            window: if config.scope.is_some() { Window::Before } else { Window::Inside },
            pending_ends: [None; 2],
            unmatched: patterns.cloned().collect(),
            roles: role_bits(|_| config.task != Task::Structure),
            config,
        }
    }

    /// The names in the config that no call has matched.
    pub fn unmatched(&self) -> &[String] {
        &self.unmatched
    }

    /// Sets `call.selected`, and says what is wanted of the call.
    pub fn begin(&mut self, call: &mut Call, parent: CallHandle, symbols: &Symbols) -> CallHandle {
        let config = self.config.clone();
        let mut bits = match call.kind {
            Kind::Operator => CallHandle::OPERATOR,
            Kind::Module | Kind::Function => CallHandle::BOUNDARY,
            _ => 0,
        };
        let mut listed = [config.list.is_empty(); 3];
        let mut saved = [config.task == Task::Tensor; 3];
        if config.is_filtered() || !config.tensor_list.is_empty() {
            let (name, class) = (symbols.text(call.name), symbols.text(call.class));
            // At L0 the parts of a name reach a module's children anyway, and a class name should not.
            let inherits = config.level != Level::L0;
            for section in sections(call.kind) {
                let Call { kind, phase, ordinal, .. } = *call;
                let record = RecordName { kind, phase, name: &name, class: &class, ordinal, section }.to_string();
                self.unmatched.retain(|pattern| !matches(&record, pattern));
                for (patterns, flag, chosen) in [
                    (&config.list, CallHandle::LISTED, &mut listed),
                    (&config.tensor_list, CallHandle::TENSOR_LISTED, &mut saved),
                ] {
                    if (inherits && parent.0 & flag != 0) || patterns.iter().any(|pattern| matches(&record, pattern)) {
                        chosen[section as usize] = true;
                        bits |= flag;
                    }
                }
                self.watch_for_ends(&record, call.id, section);
            }
        }
        if call.kind == Kind::Operator && !config.is_filtered() && config.risk_level != RiskLevel::All {
            listed[0] = risk::keeps(config.risk_level, &symbols.text(call.name));
        }
        listed[0] &= self.admits(call.id, Section::Call);
        let has_gradients = sections(call.kind).count() > 1 && self.may_reach_backward();
        listed[1..].iter_mut().for_each(|listed| *listed &= has_gradients);
        call.selected = listed[0] && keeps_phase(&config.data_mode, call.phase);

        let wanted = |role: Role| listed[role.section() as usize] && keeps_role(&config.data_mode, call.phase, role);
        bits |= role_bits(wanted) & self.roles;
        bits |= (0..3).map(|section| u64::from(saved[section]) << section).sum::<u64>() << CallHandle::SAVED_SECTIONS;
        CallHandle(call.id.0 << CallHandle::ID | bits)
    }

    pub fn end(&mut self, call: CallId) {
        if self.window == Window::Closing(call, Section::Call) {
            self.window = Window::After;
        }
    }

    /// Moves the window for a record that is happening now, and says whether the record is inside it.
    pub fn admits(&mut self, call: CallId, section: Section) -> bool {
        let [first, last] = self.pending_ends.map(|end| end == Some((call, section)));
        if self.window == Window::Before && first {
            self.window = Window::Inside;
        }
        match self.window {
            Window::Inside if last => self.window = Window::Closing(call, section),
            // Backward has no event for leaving a call. It has left once it reaches one that began earlier.
            Window::Closing(closing, Section::Backward | Section::ParameterGrads)
                if section != Section::Call && call < closing =>
            {
                self.window = Window::After;
            }
            _ => {}
        }
        matches!(self.window, Window::Inside | Window::Closing(..))
    }

    /// False where the window is sure to have shut before any backward pass.
    fn may_reach_backward(&self) -> bool {
        let names_backward = |end: &String| end.contains(".backward") || end.contains(".parameters_grad");
        match self.window {
            Window::Before => self.config.scope.iter().flatten().any(names_backward),
            Window::Inside => true,
            Window::Closing(_, section) => section != Section::Call,
            Window::After => false,
        }
    }

    fn watch_for_ends(&mut self, record: &str, call: CallId, section: Section) {
        for (pattern, end) in self.config.scope.iter().flatten().zip(&mut self.pending_ends) {
            if end.is_none() && matches(record, pattern) {
                *end = Some((call, section));
            }
        }
    }
}

fn sections(kind: Kind) -> impl Iterator<Item = Section> {
    let count = match kind {
        Kind::Module => 3,
        Kind::Function | Kind::Saved => 2,
        Kind::Operator | Kind::Collective | Kind::Optimizer => 1,
    };
    Section::ALL.into_iter().take(count)
}

/// A part of the name, except that `layers.1` does not mean `layers.10`.
pub fn matches(record: &str, pattern: &str) -> bool {
    let is_digit = |c: char| c.is_ascii_digit();
    let splits_a_number =
        |start: usize| pattern.ends_with(is_digit) && record[start + pattern.len()..].starts_with(is_digit);
    record.match_indices(pattern).any(|(start, _)| !splits_a_number(start))
}

fn role_bits(wanted: impl Fn(Role) -> bool) -> u64 {
    Role::ALL.into_iter().map(|role| u64::from(wanted(role)) << role as u32).sum()
}

/// An axis of `data_mode` that is not mentioned is kept whole.
fn keeps(modes: &[DataMode], side: DataMode, other_side: DataMode) -> bool {
    modes.contains(&side) || !modes.contains(&other_side)
}

fn keeps_phase(modes: &[DataMode], phase: Phase) -> bool {
    match phase {
        Phase::Forward | Phase::Optimizer => keeps(modes, DataMode::Forward, DataMode::Backward),
        Phase::Backward => keeps(modes, DataMode::Backward, DataMode::Forward),
    }
}

fn keeps_role(modes: &[DataMode], call_phase: Phase, role: Role) -> bool {
    keeps_phase(modes, role.section().phase(call_phase))
        && match role {
            Role::Attribute | Role::ParameterGrad => true,
            Role::Output | Role::GradInput => keeps(modes, DataMode::Output, DataMode::Input),
            _ => keeps(modes, DataMode::Input, DataMode::Output),
        }
}
