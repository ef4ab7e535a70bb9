//! ONNX's numbers for element types.

use tremula_ir::DType;

/// The name of each `TensorProto.DataType`, in order. Those that Tremula has bear its names.
const NAMES: &[&str] = &[
    "undefined",
    "float32",
    "uint8",
    "int8",
    "uint16",
    "int16",
    "int32",
    "int64",
    "string",
    "bool",
    "float16",
    "float64",
    "uint32",
    "uint64",
    "complex64",
    "complex128",
    "bfloat16",
    "float8_e4m3fn",
    "float8_e4m3fnuz",
    "float8_e5m2",
    "float8_e5m2fnuz",
    "uint4",
    "int4",
    "float4_e2m1fn",
    "float8_e8m0fnu",
    "uint2",
    "int2",
    "float6_e2m3fn",
    "float6_e3m2fn",
];

pub(super) fn dtype_name(code: i64) -> Option<&'static str> {
    NAMES.get(usize::try_from(code).ok()?).copied()
}

/// The element type that a `TensorProto.DataType` stands for, if Tremula has it.
pub fn dtype_from_onnx(code: i32) -> Option<DType> {
    DType::from_name(dtype_name(code.into())?)
}

/// The `TensorProto.DataType` of an element type.
pub fn dtype_to_onnx(dtype: DType) -> i32 {
    NAMES.iter().position(|&name| name == dtype.name()).unwrap_or(0) as i32
}
