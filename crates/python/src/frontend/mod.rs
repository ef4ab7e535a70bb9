//! `tremula._core._frontend`, the bindings behind `popart` and `popxl`.
//!
//! `python/popart/_native.pyi` describes them for Python.

mod aten;
mod callbacks;
mod convert;
mod graphs;
mod ipu_settings;
mod loaded;
mod models;
mod optimizers;
mod queues;
mod session;
mod settings;
mod traced;
mod variables;

use pyo3::prelude::*;
use tremula::internal::onnx;

use self::convert::{dtype_named, popart_exception, popart_runtime_error};

/// The domain, the name and the first opset of every op that can be imported.
#[pyfunction]
fn importable_ops() -> Vec<(&'static str, &'static str, i64)> {
    onnx::operators().map(|op| (op.domain().name(), op.name(), *op.opsets().start())).collect()
}

/// ONNX's number for the element type that NumPy calls `dtype`.
#[pyfunction]
fn onnx_type_code(dtype: &str) -> PyResult<i32> {
    dtype_named(dtype).map(onnx::dtype_to_onnx)
}

/// Adds the submodule to `parent`.
pub fn register(parent: &Bound<'_, PyModule>) -> PyResult<()> {
    let py = parent.py();
    let module = PyModule::new(py, "popart._native")?;
    module.add("popart_exception", py.get_type::<popart_exception>())?;
    module.add("popart_runtime_error", py.get_type::<popart_runtime_error>())?;
    module.add_function(wrap_pyfunction!(importable_ops, &module)?)?;
    module.add_function(wrap_pyfunction!(onnx_type_code, &module)?)?;
    module.add_function(wrap_pyfunction!(optimizers::hyper_parameters, &module)?)?;
    aten::register(&module)?;
    module.add_function(wrap_pyfunction!(variables::to_fp8, &module)?)?;
    module.add_function(wrap_pyfunction!(variables::from_fp8, &module)?)?;
    module.add_class::<variables::Variables>()?;
    module.add_class::<graphs::Graphs>()?;
    module.add_class::<loaded::Loaded>()?;
    module.add_class::<loaded::Program>()?;
    module.add_class::<loaded::Step>()?;
    module.add_class::<session::BatchedModel>()?;
    module.add_class::<models::ModelWriter>()?;
    module.add_class::<models::Transformer>()?;
    module.add_function(wrap_pyfunction!(session::executable_description, &module)?)?;
    parent.add_class::<traced::TracedStep>()?;
    parent.setattr("_frontend", module)
}
