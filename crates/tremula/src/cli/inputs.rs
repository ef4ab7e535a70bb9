//! A model's inputs, from files or made up for given shapes.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use clap::Args;
use tremula_base::{Error, Result, Scalar, Shape, Tensor, Type};
use tremula_onnx::{Declaration, Dim, Given, Model};

use super::counted;
use crate::Tensors;
use crate::session::required_inputs;

#[derive(Args)]
pub(super) struct InputFiles {
    /// A .npz or .safetensors file of inputs, or NAME=FILE.npy for one; may be repeated
    #[arg(long = "input", short, value_name = "[NAME=]FILE")]
    pub inputs: Vec<OsString>,
}

#[derive(Args)]
pub(super) struct InputShapes {
    #[command(flatten)]
    files: InputFiles,
    /// The value of a symbolic size, such as batch=1; may be repeated
    #[arg(long = "dim", value_name = "NAME=SIZE", value_parser = parse_dim)]
    dims: Vec<(String, usize)>,
    /// The shape of an input, such as input_ids=1x128; may be repeated
    #[arg(long = "shape", value_name = "NAME=SHAPE", value_parser = parse_shape)]
    shapes: Vec<(String, Shape)>,
}

/// Inputs sorted by name, with their elements if they came from a file.
pub(super) struct Inputs(Vec<(String, Type, Option<Tensor>)>);

impl InputFiles {
    pub fn read(&self, model: &Model) -> Result<Tensors> {
        let mut inputs = Tensors::new();
        for argument in &self.inputs {
            for (name, tensor) in read_argument(argument, model)? {
                if inputs.insert(&name, tensor).is_some() {
                    return Err(Error::input(format!("input {name:?} is given twice")));
                }
            }
        }
        Ok(inputs)
    }
}

fn read_argument(argument: &OsStr, model: &Model) -> Result<Tensors> {
    let (name, path) = split_argument(argument, |name| has_input(model, name));
    let tensors = Tensors::read(path)?;
    let only = tensors.iter().next().filter(|_| tensors.len() == 1);
    let named = |name: &str, tensor: &Tensor| Ok(Tensors::from_iter([(name, tensor.clone())]));
    let required: Vec<_> = required_inputs(model).collect();
    match (name, only, &required[..]) {
        (Some(name), ..) => named(name, chosen(&tensors, name, path)?),
        (None, Some((stored, _)), _) if has_input(model, stored) => Ok(tensors.clone()),
        (None, Some((_, tensor)), [input]) => named(&input.name, tensor),
        (None, Some(_), [first, ..]) => {
            let (path, count) = (path.display(), counted(required.len(), "input"));
            Err(Error::input(format!("the model has {count}, and {path} does not say which it is"))
                .hint(format!("name it, as in --input {}={path}", first.name)))
        }
        (None, ..) => Ok(tensors.clone()),
    }
}

/// The file and the tensors of a `[NAME=]FILE` argument, in which `names` are the likely names.
pub(super) fn read_named<'a>(argument: &'a OsStr, names: &[&str]) -> Result<(&'a Path, Tensors)> {
    let (name, path) = split_argument(argument, |name| names.contains(&name));
    let tensors = Tensors::read(path)?;
    let Some(name) = name else { return Ok((path, tensors)) };
    Ok((path, Tensors::from_iter([(name, chosen(&tensors, name, path)?.clone())])))
}

/// The lone tensor of a file, or else the one called `name`.
fn chosen<'t>(tensors: &'t Tensors, name: &str, path: &Path) -> Result<&'t Tensor> {
    let only = tensors.iter().next().filter(|_| tensors.len() == 1).map(|(_, tensor)| tensor);
    let missing = || Error::input(format!("{} has no tensor called {name:?}", path.display()));
    only.or(tensors.get(name)).ok_or_else(missing)
}

/// Splits `NAME=FILE`, either part of which may hold `=` itself.
fn split_argument(argument: &OsStr, is_known: impl Fn(&str) -> bool) -> (Option<&str>, &Path) {
    let (bytes, whole) = (argument.as_bytes(), Path::new(argument));
    let splits = (0..bytes.len()).filter(|&at| bytes[at] == b'=').filter_map(|at| {
        Some((str::from_utf8(&bytes[..at]).ok()?, Path::new(OsStr::from_bytes(&bytes[at + 1..]))))
    });
    let known = splits.clone().rfind(|(name, _)| is_known(name));
    let split = known.or_else(|| splits.clone().next().filter(|_| !whole.exists()));
    split.map_or((None, whole), |(name, path)| (Some(name), path))
}

fn has_input(model: &Model, name: &str) -> bool {
    model.inputs().iter().any(|input| input.name == name)
}

fn parse_dim(text: &str) -> Result<(String, usize), &'static str> {
    let parse = |(name, size): (&str, &str)| Some((name.to_owned(), size.trim().parse().ok()?));
    text.rsplit_once('=').and_then(parse).ok_or("expected a name and a size, such as batch=1")
}

fn parse_shape(text: &str) -> Result<(String, Shape), &'static str> {
    let parse = |(name, sizes): (&str, &str)| {
        // As NumPy and `tremula inspect` print shapes, too.
        let sizes = sizes.trim().trim_start_matches(['(', '[']).trim_end_matches([')', ']']);
        let sizes =
            sizes.split_terminator(['x', 'X', '×', ',']).map(|size| size.trim().parse().ok());
        Some((name.to_owned(), sizes.collect::<Option<_>>()?))
    };
    text.rsplit_once('=').and_then(parse).ok_or("expected a name and a shape, such as ids=1x128")
}

impl InputShapes {
    pub fn is_empty(&self) -> bool {
        self.files.inputs.is_empty() && self.dims.is_empty() && self.shapes.is_empty()
    }

    /// The `[NAME=]FILE` arguments.
    pub fn files(&self) -> &[OsString] {
        &self.files.inputs
    }

    /// The inputs in files, and a type for each other that the model needs.
    pub fn resolve(&self, model: &Model) -> Result<Inputs> {
        let files = self.files.read(model)?.into_iter();
        let mut inputs: Vec<_> = files.map(|(name, x)| (name, x.ty().clone(), Some(x))).collect();
        for (name, shape) in &self.shapes {
            let unknown = || Error::input(format!("the model has no input called {name:?}"));
            let input = model.inputs().iter().find(|x| x.name == *name).ok_or_else(unknown)?;
            inputs.push((name.clone(), type_with_shape(input, shape.clone())?, None));
        }
        let sizes = self.symbol_sizes(model, &inputs)?;
        for input in required_inputs(model) {
            if inputs.iter().all(|(name, ..)| *name != input.name) {
                let ty = type_with_shape(input, shape_of(input, &sizes)?)?;
                inputs.push((input.name.clone(), ty, None));
            }
        }
        inputs.sort_by(|(a, ..), (b, ..)| a.cmp(b));
        Ok(Inputs(inputs))
    }

    /// The symbolic sizes that `--dim` gives, and those that the `known` inputs imply.
    fn symbol_sizes(
        &self,
        model: &Model,
        known: &[(String, Type, Option<Tensor>)],
    ) -> Result<Vec<(String, usize)>> {
        let mut sizes = self.dims.clone();
        for (name, ty, _) in known {
            let declared = model.inputs().iter().filter(|input| input.name == *name);
            for (dim, &size) in declared.flat_map(dims_of).zip(&ty.shape) {
                if let Dim::Symbolic(symbol) = dim {
                    sizes.push((symbol.clone(), size));
                }
            }
        }
        for (symbol, size) in &self.dims {
            let wanted = Dim::Symbolic(symbol.clone());
            if !model.inputs().iter().flat_map(dims_of).any(|dim| *dim == wanted) {
                return Err(Error::input(format!("no input has a size called {symbol:?}"))
                    .hint("`tremula inspect` lists the inputs"));
            }
            if let Some((_, other)) = sizes.iter().find(|x| x.0 == *symbol && x.1 != *size) {
                return Err(Error::input(format!("{symbol:?} is given as {size} and as {other}")));
            }
        }
        Ok(sizes)
    }
}

fn dims_of(input: &Declaration) -> &[Dim] {
    input.shape.as_deref().unwrap_or_default()
}

fn shape_of(input: &Declaration, sizes: &[(String, usize)]) -> Result<Shape> {
    let size_of = |dim: &Dim| match dim {
        Dim::Fixed(size) => Some(*size),
        Dim::Symbolic(symbol) => sizes.iter().find(|(name, _)| name == symbol).map(|x| x.1),
        Dim::Unknown => None,
    };
    let shape = input.shape.as_ref().and_then(|dims| dims.iter().map(size_of).collect());
    let open = dims_of(input).iter().filter(|dim| size_of(dim).is_none());
    shape.ok_or_else(|| open_shape_error(input, &open.collect::<Vec<_>>()))
}

fn open_shape_error(input: &Declaration, open: &[&Dim]) -> Error {
    let name = &input.name;
    let options = match open.is_empty() || open.contains(&&Dim::Unknown) {
        true => format!(" --shape {name}=SHAPE"),
        false => open.iter().map(|symbol| format!(" --dim {symbol}=SIZE")).collect(),
    };
    Error::input(format!("input {name:?} is {input}, which leaves its shape open"))
        .hint(format!("add{options}, or give the input with --input"))
}

fn type_with_shape(input: &Declaration, shape: Shape) -> Result<Type> {
    let untyped = || {
        Error::input(format!("the model declares no element type for input {:?}", input.name))
            .hint("give it with --input")
    };
    Type { dtype: input.dtype.ok_or_else(untyped)?, shape }.checked()
}

impl Inputs {
    pub fn given(&self) -> Vec<Given<'_>> {
        let inputs = self.0.iter();
        let given = inputs.map(|(name, ty, x)| (name, ty, x.as_ref().map(Tensor::as_bytes)));
        given.map(|(name, ty, bytes)| Given { name, ty, bytes }).collect()
    }

    /// A tensor for each input. Made-up floats are random in [0, 1). Anything else is 1, which is
    /// a valid token, mask and divisor.
    pub fn tensors(&self) -> Result<Vec<Tensor>> {
        let mut random = fastrand::Rng::with_seed(0);
        let mut make_up = |ty: &Type| match ty.dtype.is_float() {
            true => Tensor::from_fn(ty.clone(), |_| Ok(Scalar::Float(random.f64()))),
            false => Tensor::from_fn(ty.clone(), |_| Ok(Scalar::Int(1))),
        };
        self.0
            .iter()
            .map(|(_, ty, tensor)| tensor.clone().map_or_else(|| make_up(ty), Ok))
            .collect()
    }

    /// The same [tensors](Self::tensors), with their names.
    pub fn named_tensors(&self) -> Result<Tensors> {
        Ok(self.0.iter().map(|(name, ..)| name).zip(self.tensors()?).collect())
    }

    /// Such as `input_ids: int64[1,128], mask: int64[1,128]`.
    pub fn describe(&self) -> String {
        let inputs: Vec<_> = self.0.iter().map(|(name, ty, _)| format!("{name}: {ty}")).collect();
        if inputs.is_empty() { "none".to_owned() } else { inputs.join(", ") }
    }
}
