//! Elements of fewer than eight bits, which ONNX files hold side by side, lowest bits first.

use tremula_ir::{Buffer, Result, Tensor, Type};

/// The bytes that a file takes for a tensor of type `ty`.
pub(crate) fn stored_size(ty: &Type) -> usize {
    (ty.count() * ty.dtype.bits()).div_ceil(8)
}

pub(crate) fn is_packed(ty: &Type) -> bool {
    ty.dtype.bits() < 8
}

/// The tensor in `stored`, which is of [`stored_size`], with a byte for each element.
pub(crate) fn unpack(ty: Type, stored: &[u8]) -> Result<Tensor> {
    let (bits, mut elements) = (ty.dtype.bits(), Buffer::zeroed(ty.bytes())?);
    for (index, element) in elements.iter_mut().enumerate() {
        let (byte, shift) = (index * bits / 8, index * bits % 8);
        let pair = u16::from_le_bytes([stored[byte], stored.get(byte + 1).copied().unwrap_or(0)]);
        *element = (pair >> shift) as u8 & (u8::MAX >> (8 - bits));
    }
    Tensor::from_buffer(ty, elements)
}

/// The inverse of [`unpack`].
pub(crate) fn pack(tensor: &Tensor) -> Vec<u8> {
    let (bits, size) = (tensor.dtype().bits(), stored_size(tensor.ty()));
    let mut stored = vec![0; size + 1];
    for (index, &element) in tensor.as_bytes().iter().enumerate() {
        let (byte, shift) = (index * bits / 8, index * bits % 8);
        let [low, high] = (u16::from(element & (u8::MAX >> (8 - bits))) << shift).to_le_bytes();
        stored[byte] |= low;
        stored[byte + 1] |= high;
    }
    stored.truncate(size);
    stored
}

#[cfg(test)]
mod tests {
    use tremula_ir::{DType, Scalar};

    use super::*;

    #[test]
    fn packing_is_undone() {
        for dtype in [DType::I2, DType::U4, DType::F6E3M2] {
            let element = |index: usize| Ok(Scalar::Int(index as i128 * 3 - 7));
            let tensor = Tensor::from_fn(Type::new(dtype, &[7]), element).unwrap();
            assert_eq!(unpack(tensor.ty().clone(), &pack(&tensor)).unwrap(), tensor);
        }
    }
}
