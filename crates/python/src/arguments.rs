//! The arguments and the results that sessions and trainers have in common.

use std::path::PathBuf;

use numpy::PyUntypedArray;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyByteArray, PyBytes, PyDict, PyList, PyMapping, PyMemoryView, PyTuple};
use tremula::internal::onnx::staged::Datum;
use tremula::{Error, TensorInfo, TensorRef, Tensors};

use crate::arrays::{Array, to_array};
use crate::dtypes;
use crate::errors::OrRaise;

/// Where a model comes from.
pub enum ModelSource {
    Path(PathBuf),
    Bytes(Vec<u8>),
}

impl ModelSource {
    pub fn new(model: &Bound<'_, PyAny>) -> PyResult<Self> {
        let bytes = if model.is_instance_of::<PyBytes>() {
            model.clone()
        } else if model.is_instance_of::<PyByteArray>() || model.is_instance_of::<PyMemoryView>() {
            model.py().get_type::<PyBytes>().call1((model,))?
        } else if model.hasattr("SerializeToString")? {
            model.call_method0("SerializeToString")?
        } else {
            let refusal = |_| wrong_type("model must be a path, bytes or a ModelProto", model);
            return model.extract().map(Self::Path).map_err(refusal);
        };
        Ok(Self::Bytes(bytes.cast::<PyBytes>()?.as_bytes().to_vec()))
    }
}

/// The arrays of a `{name: array}` argument.
pub struct NamedArrays(Vec<(String, Array)>);

impl NamedArrays {
    /// Lists and Python's numbers take the element type that `declared` has for their name.
    pub fn new(mapping: &Bound<'_, PyAny>, declared: &[TensorInfo]) -> PyResult<Self> {
        by_name(mapping, |name, value| to_input(name, value, declared)).map(Self)
    }

    pub fn views(&self) -> PyResult<Vec<(&str, TensorRef<'_>)>> {
        self.0.iter().map(|(name, array)| Ok((name.as_str(), array.view()?))).collect()
    }
}

/// As [`NamedArrays`], with a list for what is declared a sequence, and `None` for an empty value.
pub struct NamedValues(Vec<(String, Datum<Array>)>);

impl NamedValues {
    pub fn new(mapping: &Bound<'_, PyAny>, declared: &[TensorInfo]) -> PyResult<Self> {
        let convert = |name: &str, value: Bound<'_, PyAny>| {
            let info = declared.iter().find(|input| input.name() == name);
            let is_list = value.is_instance_of::<PyList>() || value.is_instance_of::<PyTuple>();
            if value.is_none() && info.is_some_and(TensorInfo::is_optional) {
                Ok(Datum::Absent)
            } else if is_list && info.is_some_and(TensorInfo::is_sequence) {
                let items = value.try_iter()?.map(|item| to_input(name, item?, declared));
                items.collect::<PyResult<_>>().map(Datum::Sequence)
            } else {
                to_input(name, value, declared).map(Datum::Tensor)
            }
        };
        by_name(mapping, convert).map(Self)
    }

    pub fn views(&self) -> PyResult<Vec<(&str, Datum<TensorRef<'_>>)>> {
        self.0.iter().map(|(name, x)| Ok((name.as_str(), x.try_map(Array::view)?))).collect()
    }

    /// The same as tensors, where those of a sequence `s` are called `s[0]`, `s[1]` and so on.
    pub fn tensors(&self) -> PyResult<Vec<(String, TensorRef<'_>)>> {
        let mut tensors = Vec::new();
        for (name, value) in self.views()? {
            match value {
                Datum::Tensor(tensor) => tensors.push((name.to_owned(), tensor)),
                Datum::Sequence(items) => tensors.extend(
                    items.into_iter().enumerate().map(|(at, x)| (format!("{name}[{at}]"), x)),
                ),
                Datum::Absent => {}
            }
        }
        Ok(tensors)
    }
}

fn by_name<T>(
    mapping: &Bound<'_, PyAny>,
    convert: impl Fn(&str, Bound<'_, PyAny>) -> PyResult<T>,
) -> PyResult<Vec<(String, T)>> {
    let Ok(mapping) = mapping.cast::<PyMapping>() else {
        return Err(wrong_type("inputs must map names to arrays", mapping));
    };
    let entry = |item: Bound<'_, PyAny>| {
        let (name, value): (String, Bound<'_, PyAny>) = item.extract()?;
        convert(&name, value).map(|converted| (name, converted))
    };
    mapping.items()?.iter().map(entry).collect()
}

fn to_input(name: &str, value: Bound<'_, PyAny>, declared: &[TensorInfo]) -> PyResult<Array> {
    Array::new(&coerce(name, value, declared)?, format_args!("input {name:?}"))
}

fn coerce<'py>(
    name: &str,
    value: Bound<'py, PyAny>,
    declared: &[TensorInfo],
) -> PyResult<Bound<'py, PyAny>> {
    if value.is_instance_of::<PyUntypedArray>() {
        return Ok(value);
    }
    let py = value.py();
    let declared = declared.iter().find(|input| input.name() == name);
    let dtype = declared.and_then(|input| input.dtype()).map(|x| dtypes::to_numpy(py, x));
    py.import("tremula._lists")?.call_method1("to_array", (name, value, dtype.transpose()?))
}

/// `tensors` as `{name: array}`.
pub fn to_dict(py: Python<'_>, tensors: Tensors) -> PyResult<Bound<'_, PyDict>> {
    let arrays = PyDict::new(py);
    for (name, tensor) in tensors {
        arrays.set_item(name, to_array(py, tensor)?)?;
    }
    Ok(arrays)
}

/// An array, a list of arrays, or `None`.
pub fn to_python(py: Python<'_>, value: Datum) -> PyResult<Bound<'_, PyAny>> {
    match value {
        Datum::Tensor(tensor) => Ok(to_array(py, tensor)?.into_any()),
        Datum::Sequence(items) => {
            let arrays = items.into_iter().map(|item| to_array(py, item));
            Ok(PyList::new(py, arrays.collect::<PyResult<Vec<_>>>()?)?.into_any())
        }
        Datum::Absent => Ok(py.None().into_bound(py)),
    }
}

pub fn thread_count(threads: i64) -> PyResult<usize> {
    let negative = |_| Error::input(format!("threads must be at least 1, not {threads}"));
    usize::try_from(threads).map_err(negative).or_raise()
}

/// An integer argument called `name` that cannot be negative.
pub fn count<T: TryFrom<i128>>(name: &str, value: &Bound<'_, PyAny>) -> PyResult<T> {
    let number: i128 =
        value.extract().map_err(|_| wrong_type(&format!("{name} must be an integer"), value))?;
    T::try_from(number).map_err(|_| Error::input(format!("{name} cannot be {number}"))).or_raise()
}

pub fn wrong_type(expectation: &str, value: &Bound<'_, PyAny>) -> PyErr {
    match value.get_type().name() {
        Ok(name) => PyTypeError::new_err(format!("{expectation}, but is of type {name}")),
        Err(error) => error,
    }
}
