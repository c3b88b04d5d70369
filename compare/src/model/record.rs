use foldhash::HashMap;
use tensortap_format::Section;
use tensortap_format::entry::Phase;

use super::{CallIx, Trace, ValueIx};

/// What users see under one name: a call, its backward, or its parameters' gradients.
pub struct Record {
    pub call: CallIx,
    pub section: Section,
    pub values: Vec<ValueIx>,
}

impl Record {
    pub fn phase(&self, trace: &Trace) -> Phase {
        self.section.phase(trace[self.call].phase)
    }
}

impl Trace {
    /// In the order in which they began.
    pub fn records(&self) -> Vec<Record> {
        let (mut records, mut positions) = (Vec::new(), HashMap::default());
        let mut position_of = |records: &mut Vec<Record>, call, section| {
            *positions.entry((call, section)).or_insert_with(|| {
                records.push(Record { call, section, values: Vec::new() });
                records.len() - 1
            })
        };
        let mut calls = self.call_indices().filter(|&call| self[call].selected).peekable();
        for time in self.value_indices().chain([ValueIx(self.values.len() as u32)]) {
            while let Some(call) = calls.next_if(|&call| self[call].began <= time) {
                position_of(&mut records, call, Section::Call);
            }
            if let Some(value) = self.values.get(time.0 as usize) {
                let position = position_of(&mut records, value.call, value.role.section());
                records[position].values.push(time);
            }
        }
        records
    }
}
