//! The host's data in `popxl`: its copies of variables, and its 8-bit floats.

use numpy::PyUntypedArray;
use pyo3::prelude::*;
use tremula::frontend::graphs::{self, Fp8};
use tremula::{DType, Error, Result, Tensor};
use tremula_base::Scalar;

use super::convert::{raising, to_tensor};
use super::loaded::Loaded;
use crate::arrays::{Array, WritableArray, to_array};

/// See [`graphs::Variables`].
#[pyclass(frozen, module = "popart._native")]
pub struct Variables(pub graphs::Variables);

#[pymethods]
impl Variables {
    fn write(&self, loaded: &Loaded, variable: usize, data: &Bound<'_, PyAny>) -> PyResult<()> {
        let array = Array::new(data, "a variable")?;
        loaded.with(data.py(), |loaded| self.0.write(loaded, variable, array.as_bytes()))
    }

    fn read(
        &self,
        loaded: &Loaded,
        variable: usize,
        into: &Bound<'_, PyAny>,
        of_all: bool,
    ) -> PyResult<()> {
        let mut array = WritableArray::new(into, "a variable")?;
        // SAFETY: this call borrows no other array.
        let bytes = unsafe { array.as_bytes_mut() };
        loaded.with(into.py(), |loaded| self.0.read(loaded, variable, bytes, of_all))
    }

    #[staticmethod]
    fn run_entry(py: Python<'_>, main: &Loaded, entry: &Loaded) -> PyResult<()> {
        main.with(py, |main| entry.when_free(|entry| graphs::Variables::run_entry(main, entry)))
    }
}

fn format_named(name: &str) -> Result<Fp8> {
    Fp8::from_name(name).ok_or_else(|| Error::input(format!("{name} is no 8-bit float")))
}

fn mapped<'py>(
    array: &Bound<'py, PyAny>,
    (format, dtype): (&str, DType),
    convert: impl Fn(Fp8, Scalar) -> Scalar,
) -> PyResult<Bound<'py, PyUntypedArray>> {
    let source = to_tensor(array)?;
    let result = raising(|| {
        let format = format_named(format)?;
        Tensor::from_fn(source.ty().with_dtype(dtype), |index| {
            Ok(convert(format, source.get(index)))
        })
    });
    to_array(array.py(), result?)
}

/// The `uint8` code of each number times `2 ** log2_scale`.
#[pyfunction]
pub fn to_fp8<'py>(
    numbers: &Bound<'py, PyAny>,
    format: &str,
    log2_scale: i32,
    nan_on_overflow: bool,
) -> PyResult<Bound<'py, PyUntypedArray>> {
    let scale = 2f64.powi(log2_scale);
    mapped(numbers, (format, DType::U8), |format, x| {
        Scalar::Int(format.encode(x.to_f64() * scale, nan_on_overflow).into())
    })
}

/// The number of each `uint8` code times `2 ** log2_scale`, as float64.
#[pyfunction]
pub fn from_fp8<'py>(
    codes: &Bound<'py, PyAny>,
    format: &str,
    log2_scale: i32,
) -> PyResult<Bound<'py, PyUntypedArray>> {
    let scale = 2f64.powi(log2_scale);
    mapped(codes, (format, DType::F64), |format, code| {
        Scalar::Float(format.decode(code.to_i64() as u8) * scale)
    })
}
