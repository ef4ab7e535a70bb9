//! Element types, to and from NumPy's.

use numpy::{PyArrayDescr, PyArrayDescrMethods};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use tremula::{DType, Error};

use crate::errors::to_exception;

/// The element type that `descriptor` describes, in either byte order.
pub fn from_numpy(descriptor: &Bound<'_, PyArrayDescr>) -> Option<DType> {
    Some(match (descriptor.kind(), descriptor.itemsize()) {
        (b'b', 1) => DType::Bool,
        (b'i', 1) => DType::I8,
        (b'i', 2) => DType::I16,
        (b'i', 4) => DType::I32,
        (b'i', 8) => DType::I64,
        (b'u', 1) => DType::U8,
        (b'u', 2) => DType::U16,
        (b'u', 4) => DType::U32,
        (b'u', 8) => DType::U64,
        (b'f', 2) if descriptor.char() == b'e' => DType::F16,
        (b'f', 4) => DType::F32,
        (b'f', 8) => DType::F64,
        (_, 1 | 2) => {
            let name = descriptor.typeobj().name().ok()?;
            DType::from_name(name.to_str().ok()?).filter(|&dtype| is_foreign(dtype))?
        }
        _ => return None,
    })
}

/// Whether NumPy has the type only by way of the package `ml_dtypes`.
fn is_foreign(dtype: DType) -> bool {
    dtype == DType::BF16 || dtype.is_tiny()
}

/// NumPy's type for `dtype`.
pub fn to_numpy(py: Python<'_>, dtype: DType) -> PyResult<Bound<'_, PyArrayDescr>> {
    const COUNT: usize = DType::ALL.len() + DType::TINY.len();
    static DESCRIPTORS: [PyOnceLock<Py<PyArrayDescr>>; COUNT] =
        [const { PyOnceLock::new() }; COUNT];
    let descriptor = DESCRIPTORS[dtype as usize].get_or_try_init(py, || {
        if is_foreign(dtype) {
            // Importing it teaches NumPy the name.
            py.import("ml_dtypes").map_err(|_| {
                let lack = Error::unsupported(format!("NumPy has no {dtype} type of its own"));
                to_exception(lack.hint("pip install ml_dtypes"))
            })?;
        }
        PyArrayDescr::new(py, dtype.name()).map(Bound::unbind)
    })?;
    Ok(descriptor.bind(py).clone())
}
