//! A tensor as ATB hands it over, and what the log makes of it.

use tensortap_capture::Symbols;
use tensortap_format::acl::{AclDType, AclFormat};
use tensortap_format::entry::{Data, TensorTraits};
use tensortap_format::{DType, Shape, TensorView};

pub struct HostTensor<'a> {
    /// In decimal, as the dtype is.
    pub format: &'a str,
    pub dtype: &'a str,
    /// With commas between.
    pub dims: &'a str,
    pub bytes: &'a [u8],
}

impl<'a> HostTensor<'a> {
    /// Bytes of a dtype that we lack, or that do not fit the dims, are kept as uint8. The layout says what they are.
    pub(crate) fn data(&self, symbols: &Symbols) -> Data<TensorView<'a>> {
        let with_layout = |view, layout: &str| {
            Data::Tensor(view, TensorTraits { layout: symbols.intern(layout), ..TensorTraits::default() })
        };
        match self.view() {
            Some(view) if self.format.parse() == Ok(AclFormat::ND.0) => with_layout(view, ""),
            Some(view) => with_layout(view, &self.format_name()),
            None if self.bytes.is_empty() => self.without_numbers("ATB gave no bytes", symbols),
            None => {
                let bytes = TensorView::row_major(self.bytes, DType::U8, &[self.bytes.len() as u64]);
                with_layout(bytes.expect("the shape is the length"), &format!("raw {}", self.description()))
            }
        }
    }

    pub(crate) fn without_numbers(&self, why: &str, symbols: &Symbols) -> Data<TensorView<'a>> {
        Data::Unreadable(symbols.intern(&format!("{why}: {}", self.description())))
    }

    fn view(&self) -> Option<TensorView<'a>> {
        let dtype = AclDType(self.dtype.parse().ok()?).dtype()?;
        let shape: Shape = match self.dims {
            // ATB's empty tensor, which stands for an optional input that is absent.
            "" if self.bytes.is_empty() => [0].into_iter().collect(),
            dims => dims.split_terminator(',').map(|length| length.parse().ok()).collect::<Option<_>>()?,
        };
        TensorView::row_major(self.bytes, dtype, &shape).ok().filter(|view| view.byte_len() == self.bytes.len())
    }

    fn description(&self) -> String {
        let dtype = named(self.dtype, |number| AclDType(number).name());
        format!("{dtype} {} [{}]", self.format_name(), self.dims)
    }

    fn format_name(&self) -> String {
        named(self.format, |number| AclFormat(number).name())
    }
}

fn named(number: &str, name: impl Fn(i32) -> Option<&'static str>) -> String {
    number.parse().ok().and_then(name).map_or_else(|| format!("undefined({number})"), String::from)
}
