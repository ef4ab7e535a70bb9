//! What an importer function sees of its node: inputs, attributes and the opset.

use tremula_ir::{Builder, DType, Error, Expr, Literal, Result, Scalar, Tensor, Type, ensure};

use crate::body::{Attribute, Body, Slot, Step};
use crate::dtype_from_onnx;
use crate::frame::{Frame, Knowledge, Value};

/// A node that is being imported.
#[derive(Clone, Copy)]
pub(crate) struct Node<'a> {
    pub frame: &'a Frame<'a>,
    pub step: &'a Step,
}

impl<'a> Node<'a> {
    pub fn new(frame: &'a Frame<'a>, step: &'a Step) -> Self {
        Self { frame, step }
    }

    pub fn builder(self) -> Builder<'a> {
        self.frame.builder
    }

    /// The version of the op's domain that is in force.
    pub fn opset(self) -> i64 {
        self.step.opset
    }

    pub fn has_input(self, index: usize) -> bool {
        matches!(self.step.inputs.get(index), Some(Some(_)))
    }

    pub fn has_output(self, index: usize) -> bool {
        matches!(self.step.outputs.get(index), Some(Some(_)))
    }

    pub fn output_count(self) -> usize {
        self.step.outputs.len()
    }

    pub fn slot(self, index: usize) -> Result<Slot> {
        let slot = self.step.inputs.get(index).copied().flatten();
        slot.ok_or_else(|| Error::invalid(format!("input {index} is missing")))
    }

    /// An input of any kind.
    pub fn value(self, index: usize) -> Result<Value> {
        self.frame.value(self.slot(index)?)
    }

    /// The type of an input as the model has it, without adding a constant to the graph.
    pub fn input_type(self, index: usize) -> Result<Type> {
        match self.value(index)? {
            Value::Constant(literal) => Ok(literal.ty().clone()),
            _ => Ok(self.frame.tensor(self.slot(index)?)?.ty()),
        }
    }

    /// An input, widened if the op is [widened](crate::Operator::widened).
    pub fn input(self, index: usize) -> Result<Expr<'a>> {
        let tensor = self.frame.tensor(self.slot(index)?)?;
        if self.step.operator.is_widened() { tensor.widen() } else { Ok(tensor) }
    }

    pub fn optional(self, index: usize) -> Result<Option<Expr<'a>>> {
        self.has_input(index).then(|| self.input(index)).transpose()
    }

    /// An optional input with one element, as a scalar.
    pub fn optional_scalar(self, index: usize) -> Result<Option<Expr<'a>>> {
        self.optional(index)?.map(|tensor| tensor.reshape(&[])).transpose()
    }

    /// Every input of a variadic op, which has at least one.
    pub fn inputs(self) -> Result<Vec<Expr<'a>>> {
        (0..self.step.inputs.len().max(1)).map(|index| self.input(index)).collect()
    }

    /// The elements of an input that decides a shape.
    pub fn known(self, index: usize) -> Result<Tensor> {
        self.frame.known(self.slot(index)?)
    }

    /// The elements of an input that is data, on which the size of a result depends.
    pub fn elements(self, index: usize) -> Result<Tensor> {
        self.frame.elements(&self.value(index)?)
    }

    /// The elements of an input, if they follow from constants at little cost.
    pub fn known_if_constant(self, index: usize) -> Result<Option<Tensor>> {
        match self.frame.examine(self.slot(index)?)? {
            Knowledge::Value(tensor) => Ok(Some(tensor)),
            Knowledge::GivenInputs(_) | Knowledge::Nothing => Ok(None),
        }
    }

    /// The one element of an input that decides a shape.
    pub fn known_scalar(self, index: usize) -> Result<Scalar> {
        let tensor = self.known(index)?;
        let ty = tensor.ty();
        ensure!(ty.count() == 1, "input {index} should have one element, but is {ty}");
        Ok(tensor.get(0))
    }

    /// The integers of an input that decides a shape.
    pub fn known_ints(self, index: usize) -> Result<Vec<i64>> {
        let tensor = self.known(index)?;
        ensure!(tensor.dtype().is_int(), "input {index} should be integers, not {}", tensor.ty());
        Ok(tensor.scalars().map(Scalar::to_i64).collect())
    }

    /// Integers that were an attribute in early opsets and are an input in later ones.
    pub fn ints_from(self, index: usize, name: &str) -> Result<Option<Vec<i64>>> {
        let attribute = self.ints(name)?;
        if !self.has_input(index) {
            return Ok(attribute.map(<[i64]>::to_vec));
        }
        ensure!(attribute.is_none(), "{name:?} is both an attribute and an input");
        self.known_ints(index).map(Some)
    }

    /// The attribute `name`, if there is one, which `read` must accept as `kind`.
    fn attribute<T>(
        self,
        name: &str,
        kind: &str,
        read: impl FnOnce(&'a Attribute) -> Option<T>,
    ) -> Result<Option<T>> {
        let found = self.step.attributes.iter().find(|(own, _)| *own == name);
        let mistyped = || Error::invalid(format!("attribute {name:?} should be {kind}"));
        found.map(|(_, attribute)| read(attribute).ok_or_else(mistyped)).transpose()
    }

    pub fn int(self, name: &str) -> Result<Option<i64>> {
        self.attribute(name, "an integer", |attribute| match *attribute {
            Attribute::Int(value) => Some(value),
            _ => None,
        })
    }

    pub fn int_or(self, name: &str, default: i64) -> Result<i64> {
        Ok(self.int(name)?.unwrap_or(default))
    }

    /// An integer attribute that is true unless it is zero or absent.
    pub fn flag(self, name: &str) -> Result<bool> {
        Ok(self.int_or(name, 0)? != 0)
    }

    /// An integer attribute that counts something, and so is positive.
    pub fn count(self, name: &str, default: Option<i64>) -> Result<usize> {
        let count = required(self.int(name)?.or(default), name)?;
        ensure!((1..=i32::MAX.into()).contains(&count), "attribute {name:?} cannot be {count}");
        Ok(count as usize)
    }

    /// The attribute `axis`, as an axis of a tensor of `rank`.
    pub fn axis(self, default: i64, rank: usize) -> Result<usize> {
        resolve_axis(self.int_or("axis", default)?, rank)
    }

    pub fn float(self, name: &str) -> Result<Option<f64>> {
        self.attribute(name, "a float", |attribute| match *attribute {
            Attribute::Float(value) => Some(value.into()),
            Attribute::Int(value) => Some(value as f64),
            _ => None,
        })
    }

    /// The default is a float32, as it is when an exporter writes it out.
    pub fn float_or(self, name: &str, default: f32) -> Result<f64> {
        Ok(self.float(name)?.unwrap_or(default.into()))
    }

    pub fn text_or(self, name: &str, default: &'a str) -> Result<&'a str> {
        let text = self.attribute(name, "a string", |attribute| match attribute {
            Attribute::Text(text) => Some(text.as_str()),
            _ => None,
        });
        Ok(text?.unwrap_or(default))
    }

    pub fn ints(self, name: &str) -> Result<Option<&'a [i64]>> {
        self.attribute(name, "a list of integers", |attribute| match attribute {
            Attribute::Ints(values) => Some(&values[..]),
            _ => None,
        })
    }

    pub fn floats(self, name: &str) -> Result<Option<&'a [f32]>> {
        self.attribute(name, "a list of floats", |attribute| match attribute {
            Attribute::Floats(values) => Some(&values[..]),
            _ => None,
        })
    }

    pub fn texts(self, name: &str) -> Result<Option<&'a [String]>> {
        self.attribute(name, "a list of strings", |attribute| match attribute {
            Attribute::Texts(texts) => Some(&texts[..]),
            _ => None,
        })
    }

    pub fn literal(self, name: &str) -> Result<Option<&'a Literal>> {
        self.attribute(name, "a tensor", |attribute| match attribute {
            Attribute::Tensor(literal) => Some(literal),
            _ => None,
        })
    }

    pub fn graph(self, name: &str) -> Result<&'a Body> {
        let graph = self.attribute(name, "a graph", |attribute| match attribute {
            Attribute::Graph(body) => Some(body),
            _ => None,
        });
        required(graph?, name)
    }

    /// An attribute that names an element type. Zero means none.
    pub fn dtype(self, name: &str) -> Result<Option<DType>> {
        self.attribute(name, "an element type", |attribute| match *attribute {
            Attribute::Int(0) => Some(None),
            Attribute::Int(code) => dtype_from_onnx(code.try_into().ok()?).map(Some),
            _ => None,
        })
        .map(Option::flatten)
    }
}

/// An attribute or an input that has no default.
pub(crate) fn required<T>(value: Option<T>, name: &str) -> Result<T> {
    value.ok_or_else(|| Error::invalid(format!("{name:?} is missing")))
}

/// An axis of a tensor of `rank`. A negative one counts from the end.
pub fn resolve_axis(axis: i64, rank: usize) -> Result<usize> {
    let signed_rank = rank as i64;
    ensure!(
        (-signed_rank..signed_rank).contains(&axis),
        "a tensor of rank {rank} has no axis {axis}"
    );
    Ok(axis.rem_euclid(signed_rank) as usize)
}
