//! Other tools' names for records and values, kept where ours would differ. Pairing never looks at them.

use foldhash::HashMap;
use tensortap_format::Section;

use super::{CallIx, Trace, ValueIx};

#[derive(Default)]
pub struct Spellings {
    records: HashMap<(CallIx, Section), Box<str>>,
    values: HashMap<ValueIx, Box<str>>,
}

impl Spellings {
    pub(super) fn record(&self, call: CallIx, section: Section) -> Option<&str> {
        self.records.get(&(call, section)).map(|name| &**name)
    }

    pub(super) fn value(&self, value: ValueIx) -> Option<&str> {
        self.values.get(&value).map(|name| &**name)
    }
}

impl Trace {
    pub fn spell_record(&mut self, call: CallIx, section: Section, name: &str) {
        if self.record_name(call, section) != name {
            self.spellings.records.insert((call, section), name.into());
        }
    }

    pub fn spell_value(&mut self, value: ValueIx, name: &str) {
        if self.value_name(value) != name {
            self.spellings.values.insert(value, name.into());
        }
    }

    /// Names the value that was added last.
    pub fn spell_last_value(&mut self, name: &str) {
        if let Some(value) = self.value_indices().next_back() {
            self.spell_value(value, name);
        }
    }
}
