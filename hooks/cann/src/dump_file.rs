//! One file of CANN's official dump: a length, a protobuf of that length, and then the tensors' bytes.

use prost::Message;
use tensortap_capture::device::{DeviceError, Located, Source};
use tensortap_format::acl::{AclDType, AclFormat};
use tensortap_format::entry::Role;

use crate::operators::{Tensors, raw};
use crate::plans::Views;

/// The file's own numbers for dtypes, with ACL's.
#[rustfmt::skip]
const DTYPES: [(i32, i32); 19] = [
    (1, 0), (2, 1), (3, 2), (4, 4), (5, 6), (6, 7), (7, 3), (8, 9), (9, 8), (10, 10), (11, 12), (12, 11), (16, 16),
    (17, 17), (27, 27), (28, 29), (33, 34), (34, 35), (35, 36),
];

#[derive(Message)]
struct Header {
    #[prost(message, repeated, tag = "3")]
    outputs: Vec<Output>,
    #[prost(message, repeated, tag = "4")]
    inputs: Vec<Input>,
}

#[derive(Message)]
struct Input {
    #[prost(int32, tag = "1")]
    dtype: i32,
    #[prost(int32, tag = "2")]
    format: i32,
    #[prost(message, optional, tag = "3")]
    shape: Option<Dims>,
    #[prost(uint64, tag = "5")]
    bytes: u64,
}

#[derive(Message)]
struct Output {
    #[prost(int32, tag = "1")]
    dtype: i32,
    #[prost(int32, tag = "2")]
    format: i32,
    #[prost(message, optional, tag = "3")]
    shape: Option<Dims>,
    #[prost(uint64, tag = "6")]
    bytes: u64,
}

#[derive(Message)]
struct Dims {
    #[prost(int64, repeated, tag = "1")]
    lengths: Vec<i64>,
}

pub struct DumpFile<'a>(Vec<(Role, Input, &'a [u8])>);

impl<'a> DumpFile<'a> {
    pub fn parse(file: &'a [u8]) -> Result<Self, &'static str> {
        const SHORT: &str = "it is shorter than its header says";
        let (length, mut rest) = file.split_first_chunk().ok_or(SHORT)?;
        let mut take = |bytes: u64| rest.split_off(..bytes as usize).ok_or(SHORT);
        let header = Header::decode(take(u64::from_le_bytes(*length))?).map_err(|_| "its header is malformed")?;
        let outputs = header
            .outputs
            .into_iter()
            .map(|Output { dtype, format, shape, bytes }| (Role::Output, Input { dtype, format, shape, bytes }));
        let tensors = header.inputs.into_iter().map(|input| (Role::Input, input)).chain(outputs);
        let tensors = tensors.map(|(role, tensor)| take(tensor.bytes).map(|bytes| (role, tensor, bytes)));
        tensors.collect::<Result<_, _>>().map(Self)
    }
}

impl Tensors for DumpFile<'_> {
    fn roles(&self) -> impl Iterator<Item = Option<Role>> {
        self.0.iter().map(|(role, ..)| Some(*role))
    }

    fn source(&self, index: usize, _position: usize, _views: &Views) -> Result<Source<'_>, DeviceError> {
        let (_, Input { dtype, format, shape, .. }, bytes) = &self.0[index];
        let dtype = AclDType(DTYPES.iter().find(|(own, _)| own == dtype).map_or(-1, |&(_, acl)| acl));
        let dims = shape.as_ref().map_or(&[][..], |shape| &shape.lengths);
        let tensor = Located::stored(0, bytes.len(), dtype, AclFormat(*format), dims)?;
        Source::in_bytes(raw(tensor), bytes).ok_or(DeviceError::Overrun)
    }
}
