use foldhash::HashMap;
use tensortap_format::entry::{Kind, Role};

use super::{Trace, ValueIx};

/// The data flow of a trace: for each tensor, the recorded write that last touched its storage.
pub struct Flow(Vec<Option<ValueIx>>);

impl Flow {
    pub fn of(trace: &Trace) -> Self {
        let mut last_writes = HashMap::default();
        let writers = trace.value_indices().map(|index| {
            let storage = trace[index].storage()?;
            let before = last_writes.get(&storage).copied();
            if is_a_write(trace, index) {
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

    /// Each write, with the next sight of its memory if that has its shape and is not another write.
    pub fn first_reads(&self, trace: &Trace) -> Vec<[ValueIx; 2]> {
        let (mut was_read, shape) = (vec![false; self.0.len()], |value: ValueIx| Some(&trace[value].content()?.shape));
        let first_read = |read| {
            let written = self.writer(read).filter(|_| !is_a_write(trace, read))?;
            let is_first = !std::mem::replace(&mut was_read[written.0 as usize], true);
            (is_first && shape(written) == shape(read)).then_some([written, read])
        };
        trace.value_indices().filter_map(first_read).collect()
    }
}

/// A module only hands on what its operators wrote.
fn is_a_write(trace: &Trace, value: ValueIx) -> bool {
    trace[value].role == Role::Output && matches!(trace[trace[value].call].kind, Kind::Operator | Kind::Collective)
}
