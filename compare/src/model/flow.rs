use foldhash::HashMap;
use tensortap_format::entry::{Kind, Role};

use super::{Trace, ValueIx};

/// The data flow of a trace: for each tensor, the recorded write that last touched its storage.
pub struct Flow(Vec<Option<ValueIx>>);

impl Flow {
    pub fn of(trace: &Trace) -> Self {
        let mut last_writes = HashMap::default();
        let writers = trace.value_indices().map(|index| {
            let value = &trace[index];
            let storage = value.tensor().map(|tensor| tensor.storage).filter(|&storage| storage != 0)?;
            let before = last_writes.get(&storage).copied();
            // A module only hands on what its operators wrote.
            if value.role == Role::Output && matches!(trace[value.call].kind, Kind::Operator | Kind::Collective) {
                last_writes.insert(storage, index);
            }
            before
        });
        Self(writers.collect())
    }

    /// The output of an operator or collective that wrote `value`'s memory most recently before it was seen.
    pub fn writer(&self, value: ValueIx) -> Option<ValueIx> {
        self.0[value.0 as usize]
    }
}
