//! `.safetensors`.

use safetensors::SafeTensors;
use tensortap_format::DType;

use super::{Item, Layout, Parsed};
use crate::model::Datum;

pub(super) fn parse(bytes: &[u8]) -> Parsed<Vec<(String, Item)>> {
    let (header_length, metadata) =
        SafeTensors::read_metadata(bytes).map_err(|error| format!("it is cut short or corrupt: {error}"))?;
    let data_start = size_of::<u64>() + header_length;
    let mut tensors: Vec<_> = metadata.tensors().into_iter().collect();
    tensors.sort_by(|(a, a_info), (b, b_info)| (a_info.data_offsets, a).cmp(&(b_info.data_offsets, b)));
    let items = tensors.into_iter().map(|(name, info)| {
        let theirs = info.dtype.to_string();
        let item = match DType::ALL.into_iter().find(|dtype| dtype.safetensors_name() == Some(&theirs)) {
            Some(dtype) => Item::Tensor(Layout {
                dtype,
                shape: info.shape.iter().map(|&length| length as u64).collect(),
                offset: (data_start + info.data_offsets.0) as u64,
                strides: None,
            }),
            None => Item::Other(Datum::Unreadable(format!("its type is {theirs}").into())),
        };
        (name, item)
    });
    Ok(items.collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn file(header: &str, data: &[u8]) -> Vec<u8> {
        [&(header.len() as u64).to_le_bytes(), header.as_bytes(), data].concat()
    }

    #[test]
    fn header_longer_than_the_file() {
        assert!(parse(b"\xff\xff\xff\xff\xff\xff\xff\x7f{}").err().unwrap().contains("cut short or corrupt"));
    }

    #[test]
    fn data_cut_short() {
        let header = r#"{"a":{"dtype":"F32","shape":[2],"data_offsets":[0,8]}}"#;
        assert!(parse(&file(header, &[0; 8])).is_ok());
        assert!(parse(&file(header, &[0; 7])).is_err());
    }

    #[test]
    fn type_that_we_lack_spoils_only_its_own_tensor() {
        let items = parse(&file(r#"{"a":{"dtype":"F8_E8M0","shape":[1],"data_offsets":[0,1]}}"#, &[0])).unwrap();
        assert!(matches!(&items[..], [(_, Item::Other(Datum::Unreadable(_)))]));
    }
}
