//! Builds a value from tokens that arrive a few at a time, and knows where `pprint` would put the next one.

use super::{Dict, Kind, Literal, Tokens};

const MAX_DEPTH: usize = 64;

/// What the last token was.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Place {
    #[default]
    Opening,
    Key,
    Colon,
    Value,
    /// A value that another string may continue.
    String,
    Comma,
}

struct Open {
    container: Literal,
    key: String,
    /// Of its first item. Every later item that begins a line stands under it.
    column: Option<usize>,
}

#[derive(Default)]
pub struct Builder {
    open: Vec<Open>,
    pub place: Place,
    string_column: usize,
    pub keys_in_order: usize,
    pub keys_out_of_order: usize,
}

impl Builder {
    /// The dict or list that a text begins with.
    pub fn parse(text: &str) -> Option<Literal> {
        let mut builder = Self::default();
        Tokens::new(text).find_map(|token| builder.push(token.kind, 0).transpose())?.ok()
    }

    pub fn depth(&self) -> usize {
        self.open.len()
    }

    /// The column at which the next token stands if it begins a line.
    pub fn indentation(&self) -> Option<usize> {
        match self.place {
            Place::Comma => self.open.last()?.column,
            Place::String => Some(self.string_column),
            _ => None,
        }
    }

    /// The keys that lead to the last token.
    pub fn path(&self) -> String {
        self.open.iter().map(|open| &open.key[..]).filter(|key| !key.is_empty()).collect::<Vec<_>>().join("/")
    }

    /// Gives the whole value once its last bracket closes.
    pub fn push(&mut self, kind: Kind, column: usize) -> Result<Option<Literal>, &'static str> {
        use Place::*;
        let Some(open) = self.open.last_mut() else { return self.begin(&kind) };
        let in_dict = matches!(open.container, Literal::Dict(_));
        let wants_value = if in_dict { self.place == Colon } else { matches!(self.place, Opening | Comma) };
        open.column.get_or_insert(column);
        match (kind, self.place) {
            (Kind::Colon, Key) => self.place = Colon,
            (Kind::Comma, Value | String) => self.place = Comma,
            (Kind::Scalar(key), Opening | Comma) if in_dict => self.add_key(key)?,
            (Kind::Scalar(Literal::Text(more)), String) => {
                if let Some(Literal::Text(text)) = open.container.last_item() {
                    text.push_str(&more);
                }
            }
            (Kind::Scalar(value), _) if wants_value => {
                self.string_column = column;
                return Ok(self.add(value));
            }
            (kind @ (Kind::OpenDict | Kind::OpenList), _) if wants_value => return self.begin(&kind),
            (kind @ (Kind::CloseDict | Kind::CloseList), Opening | Value | String)
                if in_dict == matches!(kind, Kind::CloseDict) =>
            {
                return Ok(self.open.pop().and_then(|closed| self.add(closed.container)));
            }
            _ => return Err("it does not continue what came before"),
        }
        Ok(None)
    }

    fn begin(&mut self, kind: &Kind) -> Result<Option<Literal>, &'static str> {
        let container = match kind {
            _ if self.open.len() == MAX_DEPTH => return Err("it is nested more than 64 deep"),
            Kind::OpenDict => Literal::Dict(Dict::new()),
            Kind::OpenList => Literal::List(Vec::new()),
            _ => return Err("it opens no bracket"),
        };
        self.open.push(Open { container, key: String::new(), column: None });
        self.place = Place::Opening;
        Ok(None)
    }

    fn add_key(&mut self, key: Literal) -> Result<(), &'static str> {
        let Some(Open { container: Literal::Dict(dict), key: last, .. }) = self.open.last_mut() else {
            unreachable!("keys come only inside a dict")
        };
        let key = match key {
            Literal::Text(key) if key < *last => {
                self.keys_out_of_order += 1;
                key
            }
            Literal::Text(key) => {
                self.keys_in_order += 1;
                key
            }
            number => number.to_string(),
        };
        if dict.contains_key(&key) {
            return Err("it repeats a key");
        }
        (*last, self.place) = (key, Place::Key);
        Ok(())
    }

    fn add(&mut self, value: Literal) -> Option<Literal> {
        self.place = if matches!(value, Literal::Text(_)) { Place::String } else { Place::Value };
        match self.open.last_mut() {
            Some(Open { container: Literal::Dict(dict), key, .. }) => _ = dict.insert(key.clone(), value),
            Some(Open { container: Literal::List(list), .. }) => list.push(value),
            _ => return Some(value),
        }
        None
    }
}
