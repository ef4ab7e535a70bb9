//! Gathers everything unsupported in a model, so that one error can list it all.

use std::collections::BTreeMap;
use std::fmt::Write;

use tremula_ir::{DType, Error, Result};

use super::dtypes::dtype_name;

/// For each unsupported thing, how often it occurs and where it first does.
#[derive(Default)]
pub(super) struct Refusals(BTreeMap<String, (usize, String)>);

impl Refusals {
    pub fn add(&mut self, what: String, place: impl FnOnce() -> String) {
        self.0.entry(what).or_insert_with(|| (0, place())).0 += 1;
    }

    /// The element type numbered `code`, or else a refusal of it.
    pub fn dtype(&mut self, code: i64, place: impl FnOnce() -> String) -> Option<DType> {
        let name = dtype_name(code);
        let dtype = name.and_then(DType::from_name);
        if dtype.is_none() {
            let name = name.map_or_else(|| code.to_string(), str::to_owned);
            self.add(format!("element type {name}"), place);
        }
        dtype
    }

    pub fn into_result(self) -> Result<()> {
        if self.0.is_empty() {
            return Ok(());
        }
        let mut message = "the model uses what Tremula does not support:".to_owned();
        for (what, (count, place)) in self.0 {
            let _ = match count {
                1 => write!(message, "\n  - {what}: once, at {place}"),
                _ => write!(message, "\n  - {what}: {count} times, first at {place}"),
            };
        }
        Err(Error::unsupported(message).hint("docs/onnx-ops.md lists what is supported"))
    }
}
