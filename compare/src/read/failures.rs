use crate::model::Trace;

/// Files of tensors that cannot be read. Each costs only its own, and a million of them make one line.
#[derive(Default)]
pub struct Failures {
    first: Option<String>,
    more: usize,
}

impl Failures {
    pub fn add(&mut self, why: impl ToString) {
        match self.first {
            Some(_) => self.more += 1,
            None => self.first = Some(why.to_string()),
        }
    }

    pub fn report(self, trace: &mut Trace) {
        match (self.first, self.more) {
            (None, _) => {}
            (Some(only), 0) => trace.add_damage(only),
            (Some(first), more) => trace.add_damage(format!("{first}; {more} more files cannot be read")),
        }
    }
}
