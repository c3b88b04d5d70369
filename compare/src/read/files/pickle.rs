//! Parsing a pickle into plain data. A call in it is written down, and never made.
//!
//! Objects lie in one list and refer to each other by position, so sharing and cycles cost nothing,
//! and memory stays proportional to the pickle's length.

use std::ops::Index;

use foldhash::HashMap;

use super::Parsed;

/// One byte can make an object. A tensor takes about ten.
const MAX_OBJECTS: usize = 1 << 23;

#[derive(Clone, Copy)]
pub struct Id(usize);

pub enum Object<'a> {
    None,
    /// They are not kept.
    Bytes,
    Bool(bool),
    Int(i64),
    Float(f64),
    Text(&'a str),
    /// A class or function, by module and name.
    Global(&'a str, &'a str),
    /// A list, tuple or set.
    Sequence(Vec<Id>),
    /// Keys and values in turn.
    Dict(Vec<Id>),
    Call(Box<Call>),
    /// Something kept outside the pickle, as torch's storages are.
    Persistent(Id),
}

/// What calling `callee` would give.
pub struct Call {
    pub callee: Id,
    pub arguments: Id,
    pub state: Option<Id>,
    /// Keys and values in turn, if it is a mapping.
    pub items: Vec<Id>,
    /// If it is a kind of list.
    pub elements: Vec<Id>,
}

pub struct Pickle<'a> {
    objects: Vec<Object<'a>>,
    pub root: Id,
}

impl<'a> Pickle<'a> {
    /// Reads protocols 2 to 5.
    pub fn parse(bytes: &'a [u8]) -> Parsed<Self> {
        let mut machine = Machine { rest: bytes, ..Machine::default() };
        loop {
            let position = bytes.len() - machine.rest.len();
            let corrupt = || format!("its pickle is cut short, corrupt or of protocol 0 or 1, at byte {position}");
            if machine.objects.len() > MAX_OBJECTS {
                return Err(format!("its pickle has more objects than the limit of {MAX_OBJECTS}"));
            }
            match machine.array().ok_or_else(corrupt)? {
                [b'.'] => return Ok(Self { root: machine.stack.pop().ok_or_else(corrupt)?, objects: machine.objects }),
                [opcode] => machine.step(opcode).ok_or_else(corrupt)?,
            }
        }
    }

    pub fn sequence(&self, id: Id) -> Option<&[Id]> {
        if let Object::Sequence(items) = &self[id] { Some(items) } else { None }
    }

    pub fn text(&self, id: Id) -> Option<&'a str> {
        if let Object::Text(text) = self[id] { Some(text) } else { None }
    }

    /// A whole number that is not negative.
    pub fn count(&self, id: Id) -> Option<u64> {
        if let Object::Int(number) = self[id] { number.try_into().ok() } else { None }
    }

    pub fn global(&self, id: Id) -> Option<(&'a str, &'a str)> {
        if let Object::Global(module, name) = self[id] { Some((module, name)) } else { None }
    }
}

impl<'a> Index<Id> for Pickle<'a> {
    type Output = Object<'a>;

    fn index(&self, id: Id) -> &Object<'a> {
        &self.objects[id.0]
    }
}

#[derive(Default)]
struct Machine<'a> {
    rest: &'a [u8],
    objects: Vec<Object<'a>>,
    stack: Vec<Id>,
    marks: Vec<usize>,
    memo: HashMap<usize, Id>,
}

impl<'a> Machine<'a> {
    /// The opcodes are those of Python's `pickletools`.
    fn step(&mut self, opcode: u8) -> Option<()> {
        match opcode {
            0x80 => _ = self.take(1)?, // PROTO
            0x95 => _ = self.take(8)?, // FRAME
            b'(' => self.marks.push(self.stack.len()),
            b'0' => _ = self.stack.pop()?,
            b'1' => _ = self.pop_to_mark()?,
            b'q' | b'r' | 0x94 => {
                let key =
                    if opcode == 0x94 { self.memo.len() } else { self.unsigned(if opcode == b'q' { 1 } else { 4 })? };
                self.memo.insert(key, *self.stack.last()?);
            }
            b'h' | b'j' => {
                let key = self.unsigned(if opcode == b'h' { 1 } else { 4 })?;
                self.stack.push(*self.memo.get(&key)?);
            }
            b'a' | b's' => {
                self.pop(if opcode == b'a' { 1 } else { 2 }).and_then(|items| self.extend(opcode == b's', items))?
            }
            b'e' | b'u' | 0x90 => self.pop_to_mark().and_then(|items| self.extend(opcode == b'u', items))?,
            b'b' => {
                let built = self.stack.pop()?;
                if let Object::Call(call) = &mut self.objects[self.stack.last()?.0] {
                    call.state = Some(built);
                }
            }
            _ => {
                let object = self.new_object(opcode)?;
                self.stack.push(Id(self.objects.len()));
                self.objects.push(object);
            }
        }
        Some(())
    }

    fn new_object(&mut self, opcode: u8) -> Option<Object<'a>> {
        let text = |bytes| str::from_utf8(bytes).map_or(Object::Bytes, Object::Text);
        Some(match opcode {
            b'N' => Object::None,
            0x88 | 0x89 => Object::Bool(opcode == 0x88),
            b'K' => Object::Int(self.unsigned(1)? as i64),
            b'M' => Object::Int(self.unsigned(2)? as i64),
            b'J' => signed(self.take(4)?),
            0x8a => signed(self.counted(1)?),
            0x8b => signed(self.counted(4)?),
            b'G' => Object::Float(f64::from_be_bytes(self.array()?)),
            0x8c | b'U' => text(self.counted(1)?),
            b'X' | b'T' => text(self.counted(4)?),
            0x8d => text(self.counted(8)?),
            b'C' => self.counted(1).map(|_| Object::Bytes)?,
            b'B' => self.counted(4).map(|_| Object::Bytes)?,
            0x8e | 0x96 => self.counted(8).map(|_| Object::Bytes)?,
            b')' | b']' | 0x8f => Object::Sequence(Vec::new()),
            0x85..=0x87 => Object::Sequence(self.pop(usize::from(opcode - 0x84))?),
            b't' | b'l' | 0x91 => Object::Sequence(self.pop_to_mark()?),
            b'}' => Object::Dict(Vec::new()),
            b'c' => Object::Global(self.line()?, self.line()?),
            0x93 => match self.pop(2)?.iter().map(|id| &self.objects[id.0]).collect::<Vec<_>>()[..] {
                [Object::Text(module), Object::Text(name)] => Object::Global(module, name),
                _ => return None,
            },
            b'R' | 0x81 | 0x92 => {
                let parts = self.pop(if opcode == 0x92 { 3 } else { 2 })?;
                let (items, elements) = Default::default();
                Object::Call(Box::new(Call { callee: parts[0], arguments: parts[1], state: None, items, elements }))
            }
            b'Q' => Object::Persistent(self.stack.pop()?),
            _ => return None,
        })
    }

    fn extend(&mut self, are_pairs: bool, more: Vec<Id>) -> Option<()> {
        match (&mut self.objects[self.stack.last()?.0], are_pairs) {
            (Object::Sequence(items), false) | (Object::Dict(items), true) => items.extend(more),
            (Object::Call(call), true) => call.items.extend(more),
            (Object::Call(call), false) => call.elements.extend(more),
            _ => return None,
        }
        Some(())
    }

    fn pop(&mut self, count: usize) -> Option<Vec<Id>> {
        Some(self.stack.split_off(self.stack.len().checked_sub(count)?))
    }

    fn pop_to_mark(&mut self) -> Option<Vec<Id>> {
        let mark = self.marks.pop()?;
        self.pop(self.stack.len().checked_sub(mark)?)
    }

    fn take(&mut self, length: usize) -> Option<&'a [u8]> {
        self.rest.split_off(..length)
    }

    fn array<const LENGTH: usize>(&mut self) -> Option<[u8; LENGTH]> {
        self.take(LENGTH)?.try_into().ok()
    }

    fn unsigned(&mut self, width: usize) -> Option<usize> {
        Some(self.take(width)?.iter().rev().fold(0, |number, &byte| number << 8 | usize::from(byte)))
    }

    /// Bytes that follow their own length.
    fn counted(&mut self, width: usize) -> Option<&'a [u8]> {
        self.unsigned(width).and_then(|length| self.take(length))
    }

    fn line(&mut self) -> Option<&'a str> {
        let line = self.take(self.rest.iter().position(|&byte| byte == b'\n')? + 1)?;
        str::from_utf8(line).ok().map(str::trim_end)
    }
}

/// Little-endian two's complement. One beyond 64 bits is rounded.
fn signed(bytes: &[u8]) -> Object<'static> {
    let sign = -i64::from(bytes.last().is_some_and(|&top| top >= 0x80));
    if bytes.len() <= size_of::<i64>() {
        Object::Int(bytes.iter().rev().fold(sign, |number, &byte| number << 8 | i64::from(byte)))
    } else {
        Object::Float(bytes.iter().rev().fold(sign as f64, |number, &byte| number * 256.0 + f64::from(byte)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_refused(bytes: &[u8]) -> bool {
        Pickle::parse(bytes).is_err()
    }

    #[test]
    fn call_is_only_written_down() {
        let pickle = Pickle::parse(b"\x80\x02cbuiltins\nprint\nJ\xfe\xff\xff\xff\x85R.").unwrap();
        let Object::Call(call) = &pickle[pickle.root] else { panic!("it is a call") };
        let Call { callee, arguments, .. } = **call;
        assert_eq!(pickle.global(callee), Some(("builtins", "print")));
        assert!(matches!(pickle[pickle.sequence(arguments).unwrap()[0]], Object::Int(-2)));
    }

    #[test]
    fn no_stop() {
        assert!(is_refused(b"\x80\x02K\x01"));
    }

    #[test]
    fn text_longer_than_the_pickle() {
        assert!(is_refused(b"\x8d\xff\xff\xff\xff\xff\xff\xff\xffa."));
    }

    #[test]
    fn memo_that_was_never_put() {
        assert!(is_refused(b"h\x07."));
    }

    #[test]
    fn stack_that_runs_out() {
        assert!(is_refused(b"NR."));
    }

    #[test]
    fn mark_above_the_stack() {
        assert!(is_refused(b"N(0t."));
    }

    #[test]
    fn unknown_opcode() {
        assert!(is_refused(b"N\xff."));
    }
}
