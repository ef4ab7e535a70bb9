//! NumPy's `.npy` format: a magic, a version, a Python dictionary as text, and the elements.

use std::io::{self, Read, Write};

use tremula_base::{Buffer, DType, Error, Layout, Result, Shape, Tensor, Type, ensure, memory};

use super::unreadable;

pub(super) const MAGIC: &[u8] = b"\x93NUMPY";

/// The most that version 1 can hold, and far more than any array of numbers needs.
const MAX_HEADER_SIZE: usize = u16::MAX as usize;

struct Header {
    ty: Type,
    is_big_endian: bool,
    is_column_major: bool,
}

/// Reads an array from a file of `size` bytes.
pub(super) fn read(reader: &mut impl Read, size: u64) -> Result<Tensor> {
    let Header { ty, is_big_endian, is_column_major } = parse_header(&read_header(reader)?)?;
    ensure!(ty.bytes() as u64 <= size, "the file is truncated: {size} bytes cannot hold a {ty}");
    memory::require_room(ty.bytes(), format_args!("a {ty} array"))?;
    let mut data = Buffer::zeroed(ty.bytes())?;
    reader.read_exact(&mut data).map_err(unreadable)?;
    if is_big_endian {
        data.chunks_exact_mut(ty.dtype.size()).for_each(<[u8]>::reverse);
    }
    if is_column_major {
        data = to_row_major(&ty, &data)?;
    }
    Tensor::from_buffer(ty, data)
}

fn read_header(reader: &mut impl Read) -> Result<String> {
    let mut start = [0; 8];
    reader.read_exact(&mut start).map_err(unreadable)?;
    ensure!(start.starts_with(MAGIC), "not a NumPy array");
    let (version, mut length) = (start[MAGIC.len()], [0; 4]);
    ensure!((1..=3).contains(&version), "version {version} of the .npy format is unknown");
    reader.read_exact(&mut length[..if version == 1 { 2 } else { 4 }]).map_err(unreadable)?;
    let length = u32::from_le_bytes(length) as usize;
    ensure!(length <= MAX_HEADER_SIZE, "the array's header is too long, at {length} bytes");
    let mut text = vec![0; length];
    reader.read_exact(&mut text).map_err(unreadable)?;
    Ok(String::from_utf8_lossy(&text).into_owned())
}

/// Parses text such as `{'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }`.
fn parse_header(text: &str) -> Result<Header> {
    let text: String = text.replace('"', "'").split_whitespace().collect();
    let value = |key: &str| Some(text.split_once(&format!("'{key}':"))?.1);
    let malformed = || Error::invalid("the array's header is malformed");
    let (dtype, is_big_endian) = parse_descriptor(value("descr").ok_or_else(malformed)?)?;
    let is_column_major = match value("fortran_order") {
        Some(flag) if flag.starts_with("True") => true,
        Some(flag) if flag.starts_with("False") => false,
        _ => return Err(malformed()),
    };
    let shape = value("shape").and_then(parse_shape).ok_or_else(malformed)?;
    Ok(Header { ty: Type { dtype, shape }.checked()?, is_big_endian, is_column_major })
}

fn parse_descriptor(text: &str) -> Result<(DType, bool)> {
    // A structured type is a list, not a string.
    let quoted = text.strip_prefix('\'').and_then(|rest| rest.split('\'').next());
    let descriptor = quoted.unwrap_or("structured");
    let wanted = descriptor.trim_start_matches(['<', '>', '|', '=']);
    let is_wanted = |&dtype: &DType| dtype != DType::BF16 && type_code(dtype) == wanted;
    let dtype = DType::ALL.iter().copied().find(is_wanted).ok_or_else(|| {
        Error::unsupported(format!("arrays of NumPy's type {descriptor:?} are not supported"))
            .hint("save Booleans, integers or floats; bfloat16 needs a .safetensors file")
    })?;
    Ok((dtype, descriptor.starts_with('>')))
}

fn parse_shape(text: &str) -> Option<Shape> {
    let (sizes, _) = text.strip_prefix('(')?.split_once(')')?;
    // Python 2 wrote long integers as `3L`.
    sizes.split_terminator(',').map(|size| size.trim_end_matches('L').parse().ok()).collect()
}

fn type_code(dtype: DType) -> String {
    let kind = match dtype {
        DType::Bool => 'b',
        _ if dtype.is_float() => 'f',
        _ if dtype.is_signed() => 'i',
        _ => 'u',
    };
    format!("{kind}{}", dtype.size())
}

fn to_row_major(ty: &Type, column_major: &[u8]) -> Result<Buffer> {
    let (size, order) = (ty.dtype.size(), (0..ty.rank()).rev().collect::<Shape>());
    let mut data = Buffer::zeroed(ty.bytes())?;
    let positions = Layout::dense(&ty.shape, &order).positions();
    for (element, position) in data.chunks_exact_mut(size).zip(positions) {
        element.copy_from_slice(&column_major[position * size..][..size]);
    }
    Ok(data)
}

pub(super) fn write(writer: &mut impl Write, tensor: &Tensor) -> io::Result<()> {
    const VERSION: [u8; 2] = [1, 0];
    const PREAMBLE_SIZE: usize = MAGIC.len() + VERSION.len() + size_of::<u16>();
    let sizes: String = tensor.shape().iter().map(|size| format!("{size},")).collect();
    let code = type_code(tensor.dtype());
    let text = format!("{{'descr': '<{code}', 'fortran_order': False, 'shape': ({sizes}), }}");
    // The elements start on a multiple of 64, after spaces and a line end.
    let width = (PREAMBLE_SIZE + text.len() + 1).next_multiple_of(64) - PREAMBLE_SIZE - 1;
    let length = u16::try_from(width + 1).map_err(io::Error::other)?;
    writer.write_all(&[MAGIC, &VERSION, &length.to_le_bytes()].concat())?;
    writeln!(writer, "{text:width$}")?;
    writer.write_all(tensor.as_bytes())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn headers_of_other_writers_are_understood() {
        let header = parse_header(r#"{"shape":(2L, 3L),"fortran_order":True,"descr":">i2"}"#);
        let Header { ty, is_big_endian, is_column_major } = header.unwrap();
        assert!(ty == Type::new(DType::I16, &[2, 3]) && is_big_endian && is_column_major);
    }

    #[test]
    fn no_truncation_or_changed_byte_causes_a_panic() {
        let (tensor, mut whole) = (Tensor::new(&[2, 1], &[1.5f32, 2.5]).unwrap(), Vec::new());
        write(&mut whole, &tensor).unwrap();
        let read_all = |mut bytes: &[u8]| read(&mut bytes, whole.len() as u64);
        assert_eq!(read_all(&whole).unwrap(), tensor);
        for index in 0..whole.len() {
            assert!(read_all(&whole[..index]).is_err());
            for &byte in b"\0\xff9',()" {
                _ = read_all(&[&whole[..index], &[byte], &whole[index + 1..]].concat());
            }
        }
    }
}
