//! The safetensors format.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Write};

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::{Map, json};
use tremula_base::{Buffer, DType, Error, Result, Tensor};

use super::unreadable;
use crate::Tensors;

/// The text that a file holds beside its tensors.
pub(crate) type Metadata = BTreeMap<String, String>;

fn stored_type(dtype: DType) -> Dtype {
    match dtype {
        DType::Bool => Dtype::BOOL,
        DType::I8 => Dtype::I8,
        DType::I16 => Dtype::I16,
        DType::I32 => Dtype::I32,
        DType::I64 => Dtype::I64,
        DType::U8 => Dtype::U8,
        DType::U16 => Dtype::U16,
        DType::U32 => Dtype::U32,
        DType::U64 => Dtype::U64,
        DType::F16 => Dtype::F16,
        DType::BF16 => Dtype::BF16,
        DType::F32 => Dtype::F32,
        DType::F64 => Dtype::F64,
        other => unreachable!("{other} has no stored type"),
    }
}

/// Reads a file of `size` bytes.
pub(super) fn read(mut file: File, size: u64) -> Result<Tensors> {
    let mut bytes = Buffer::zeroed(size as usize)?;
    file.read_exact(&mut bytes).map_err(unreadable)?;
    Ok(parse(&bytes)?.0)
}

pub(crate) fn parse(bytes: &[u8]) -> Result<(Tensors, Metadata)> {
    let damaged = |cause| Error::invalid(format!("not a whole .safetensors file: {cause}"));
    let (_, header) = SafeTensors::read_metadata(bytes).map_err(damaged)?;
    let mut views = SafeTensors::deserialize(bytes).map_err(damaged)?.tensors();
    views.sort_by(|(a, _), (b, _)| a.cmp(b));
    let tensors = views.iter().map(|(name, view)| Ok((name, to_tensor(name, view)?)));
    Ok((tensors.collect::<Result<_>>()?, header.metadata().clone().into_iter().flatten().collect()))
}

fn to_tensor(name: &str, view: &TensorView) -> Result<Tensor> {
    let stored = view.dtype();
    let dtype = DType::ALL.iter().copied().find(|&dtype| stored_type(dtype) == stored);
    let refusal = || Error::unsupported(format!("{name:?} has the unsupported type {stored:?}"));
    Tensor::from_bytes(dtype.ok_or_else(refusal)?, view.shape(), view.data())
}

/// Writes straight from the tensors, and gives the same bytes for the same contents.
pub(crate) fn write(
    mut writer: impl Write,
    tensors: &Tensors,
    metadata: &Metadata,
) -> io::Result<()> {
    // The format has no padding, so the widest elements come first to keep all of them aligned.
    let mut tensors: Vec<_> = tensors.iter().collect();
    tensors.sort_by_key(|&(name, tensor)| (Reverse(tensor.dtype().size()), name));
    let (mut header, mut end) = (Map::new(), 0);
    if !metadata.is_empty() {
        header.insert("__metadata__".to_owned(), json!(metadata));
    }
    for &(name, tensor) in &tensors {
        let (dtype, offsets) = (stored_type(tensor.dtype()), [end, end + tensor.as_bytes().len()]);
        let entry = json!({"dtype": dtype, "shape": tensor.shape(), "data_offsets": offsets});
        header.insert(name.to_owned(), entry);
        end = offsets[1];
    }
    let mut header = serde_json::to_vec(&header)?;
    header.resize(header.len().next_multiple_of(8), b' ');
    writer.write_all(&(header.len() as u64).to_le_bytes())?;
    writer.write_all(&header)?;
    tensors.iter().try_for_each(|(_, tensor)| writer.write_all(tensor.as_bytes()))
}
