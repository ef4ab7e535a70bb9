//! Which initializers are trained. Exporters leave scalars, masks and tables among the weights.

use tremula_base::{Error, Result, Tensor};
use tremula_ir::Literal;
use tremula_onnx::proto::{GraphProto, ModelProto, TensorProto};
use tremula_onnx::{Model, Usage, dtype_from_onnx};

use super::marks::read_marks;
use super::pattern::{matches, require_match, some_of};

/// No trained weight is this large, and the mildest of additive masks is -10000.
const HUGE: f64 = 9984.0;

/// So many elements are enough to tell a mask or a table: they show in its first rows.
const MAX_EXAMINED: usize = 1 << 16;

/// How the names begin that exporters, and a new head, give to what they compute themselves.
const GENERATED: &[&str] = &[
    "onnx::",
    "/",
    "val_",
    "const_",
    "Constant",
    "_val_",
    "_const",
    "_tensor_constant",
    "head.least",
];

/// PyTorch's exporter calls a folded constant after the op that made it, as in `where_1`.
const FOLDED_OPS: &[&str] =
    &["arange", "full", "masked_fill", "ones", "tril", "triu", "where", "zeros"];

/// What becomes of each floating-point initializer.
#[derive(Default)]
pub(super) struct Selection {
    pub trained: Vec<String>,
    /// Running statistics that batch normalisation updates.
    pub statistics: Vec<String>,
    /// The others, each with the reason.
    pub untrained: Vec<(String, &'static str)>,
}

pub(super) const NO_GRADIENT: &str = "no gradient reaches it";
const UNNAMED: &str = "the exporter named it, and no layer takes it as a weight";

impl Selection {
    /// Chooses for the loss of the tensor `output` of `model`, which was loaded from `proto`.
    ///
    /// A `train` pattern outranks a `freeze` pattern, which outranks the model's marks.
    pub fn new(
        model: &Model,
        proto: &ModelProto,
        output: &str,
        freeze: &[String],
        train: &[String],
    ) -> Result<Self> {
        let marks = read_marks(proto).map_err(|error| model.locate(error))?;
        let all = model.initializers().zip(model.usages(output)?);
        let floats: Vec<_> = all.filter(|((_, value), _)| value.ty().dtype.is_float()).collect();
        let names_where = |holds: fn(&Usage) -> bool| -> Vec<&str> {
            floats.iter().filter(|(_, usage)| holds(usage)).map(|((name, _), _)| *name).collect()
        };
        let (names, reached) = (names_where(|_| true), names_where(|usage| usage.has_gradient));
        freeze.iter().try_for_each(|pattern| require_match("freeze", pattern, &names))?;
        train.iter().try_for_each(|pattern| require_match("train", pattern, &reached))?;
        require_own_statistics(&names_where(|usage| usage.loses_update))?;
        let (mut selection, mut guessed) = (Self::default(), Vec::new());
        for &((name, value), ref usage) in &floats {
            let is_named = |patterns: &[String]| patterns.iter().any(|x| matches(x, name));
            let reason = if usage.is_statistic {
                Some("it holds running statistics")
            } else if !usage.has_gradient {
                Some(NO_GRADIENT)
            } else if is_named(train) {
                None
            } else if is_named(freeze) {
                Some("it is frozen")
            } else if let Some(&is_marked) = marks.get(name) {
                (!is_marked).then_some("the model marks it as a buffer or as frozen")
            } else {
                let reason = why_constant(name, value, usage)?;
                guessed.extend(reason.filter(|&why| is_doubtful(name, why)).map(|_| name));
                reason
            };
            selection.statistics.extend(usage.is_updated.then(|| name.to_owned()));
            match reason {
                Some(reason) => selection.untrained.push((name.to_owned(), reason)),
                None => selection.trained.push(name.to_owned()),
            }
        }
        proto.graph.iter().for_each(|graph| selection.leave_out_nested(graph));
        selection.require_some()?;
        // An exporter that marks weights shares only those that the model ties.
        let mut shared = names_where(Usage::looks_merged);
        shared.retain(|name| !marks.contains_key(*name));
        selection.warn_if_merged(&shared);
        selection.warn_if_folded();
        selection.warn_if_quantised(model);
        warn_of_guesses(&guessed);
        Ok(selection)
    }

    /// Only the initializers of the main graph can be variables.
    fn leave_out_nested(&mut self, graph: &GraphProto) {
        let is_float =
            |x: &&TensorProto| dtype_from_onnx(x.data_type).is_some_and(|x| x.is_float());
        let nested: Vec<_> = nested_initializers(graph).into_iter().filter(is_float).collect();
        self.untrained.extend(nested.iter().map(|x| (x.name.clone(), "it is inside a subgraph")));
        let large = nested.iter().filter(|tensor| tensor.dims.iter().any(|&size| size > 1));
        let large: Vec<_> = large.map(|tensor| &tensor.name).collect();
        if !large.is_empty() {
            log::warn!(
                "initializers inside subgraphs are not trained, unless they are moved to the main \
                 graph: {}",
                some_of(&large)
            );
        }
    }

    fn require_some(&self) -> Result<()> {
        if !self.trained.is_empty() {
            return Ok(());
        }
        let hint = match self.untrained.first() {
            Some((name, reason)) => format!("{name:?}, for one, is left out because {reason}"),
            None => "only floating-point initializers are trained".to_owned(),
        };
        Err(Error::input("the model has no weight to train").hint(hint))
    }

    fn warn_if_merged(&self, shared: &[&str]) {
        let is_variable = |name: &&String| shared.contains(&name.as_str());
        let merged: Vec<_> =
            self.trained.iter().chain(&self.statistics).filter(is_variable).collect();
        if !merged.is_empty() {
            log::warn!(
                "the exporter seems to have merged equal weights, which will now stay equal: {}. \
                 See docs/exporting.md",
                some_of(&merged)
            );
        }
    }

    fn warn_if_quantised(&self, model: &Model) {
        let quantises = model.summary().op_counts.keys().any(|op| op.ends_with("QuantizeLinear"));
        let cut_off = self.untrained.iter().filter(|(_, reason)| *reason == NO_GRADIENT);
        let cut_off: Vec<_> = cut_off.map(|(name, _)| name).collect();
        if quantises && !cut_off.is_empty() {
            log::warn!(
                "no gradient passes through quantisation, so these are not trained, though the \
                 scales of DequantizeLinear may be: {}",
                some_of(&cut_off)
            );
        }
    }

    fn warn_if_folded(&self) {
        let is_folded =
            |name: &&String| name.starts_with("onnx::Conv_") || name.ends_with("weight_bias");
        let folded: Vec<_> = self.trained.iter().filter(is_folded).collect();
        if !folded.is_empty() {
            log::warn!(
                "the exporter seems to have folded batch norm into convolutions, so none is \
                 trained: {}. See docs/exporting.md",
                some_of(&folded)
            );
        }
    }
}

fn nested_initializers(graph: &GraphProto) -> Vec<&TensorProto> {
    let bodies = graph.node.iter().flat_map(|node| &node.attribute).flat_map(|x| &x.g);
    bodies.flat_map(|body| body.initializer.iter().chain(nested_initializers(body))).collect()
}

/// Whether an initializer that was taken for a constant for `reason` may well be a parameter.
///
/// Somebody chose its name, or else it may be a reshaped scale that has lost its own.
fn is_doubtful(name: &str, reason: &str) -> bool {
    !is_generated(name) || reason == UNNAMED
}

fn warn_of_guesses(guessed: &[&str]) {
    if !guessed.is_empty() {
        log::warn!(
            "initializers that look like constants are not trained, unless a train pattern \
             matches them: {}. A freeze pattern confirms the guess",
            some_of(guessed)
        );
    }
}

fn require_own_statistics(shared: &[&str]) -> Result<()> {
    if shared.is_empty() {
        return Ok(());
    }
    let problem = format!("batch norm cannot update {} through other nodes", some_of(shared));
    Err(Error::unsupported(problem)
        .hint("the exporter may have merged them: see docs/exporting.md"))
}

/// Why an initializer that has a gradient is no weight, if it is none.
fn why_constant(name: &str, value: &Literal, usage: &Usage) -> Result<Option<&'static str>> {
    let is_parameter =
        usage.is_layer_parameter || name.ends_with("weight") || name.ends_with("bias");
    if value.ty().rank() == 0 || (value.ty().count() <= 1 && !is_parameter) {
        return Ok(Some("it is a scalar"));
    }
    let elements = first_elements(&value.evaluate()?);
    let row = value.ty().shape.last().copied().unwrap_or(1);
    Ok(if elements.iter().any(|x| x.is_nan() || x.abs() >= HUGE) {
        Some("it has huge or non-finite values, as a mask has")
    } else if !usage.is_layer_parameter && is_binary(&elements) {
        Some("it is a mask of zeros and ones")
    } else if is_sinusoid(&elements, row) || is_frequencies(&elements) {
        Some("it is a table of positions")
    } else if !is_parameter && is_generated(name) && !is_noisy(&elements) {
        Some(UNNAMED)
    } else {
        None
    })
}

fn first_elements(tensor: &Tensor) -> Vec<f64> {
    tensor.scalars().take(MAX_EXAMINED).map(|element| element.to_f64()).collect()
}

/// A fresh scale or bias is all ones or all zeros, but never both.
fn is_binary(elements: &[f64]) -> bool {
    elements.iter().all(|&x| x == 0.0 || x == 1.0)
        && elements.contains(&0.0)
        && elements.contains(&1.0)
}

/// Sines and cosines of positions: of 0 in the first row, and of 1 somewhere in the second.
fn is_sinusoid(elements: &[f64], row: usize) -> bool {
    let Some((first, second)) = elements.get(..2 * row).map(|rows| rows.split_at(row)) else {
        return false;
    };
    let is_of_one = |x: &f64| [1f64.sin(), 1f64.cos()].iter().any(|y| (x - y).abs() < 2e-3);
    first.iter().all(|&x| x == 0.0 || x == 1.0)
        && second.first().is_some_and(is_of_one)
        && elements.iter().all(|x| x.abs() <= 1.0)
}

/// The frequencies of rotary embeddings: powers of one ratio, from 1 down.
fn is_frequencies(elements: &[f64]) -> bool {
    let [1.0, ratio, _, _, ..] = *elements else { return false };
    (1e-3..0.99).contains(&ratio)
        && elements[..4].windows(2).all(|pair| (pair[1] / pair[0] / ratio - 1.0).abs() < 1e-2)
}

/// Whether the elements rise and fall as random ones do, which turn at two places in three.
fn is_noisy(elements: &[f64]) -> bool {
    let turns = elements.windows(3).filter(|x| (x[1] - x[0]) * (x[2] - x[1]) < 0.0).count();
    elements.len() >= 16 && 5 * turns >= 2 * elements.len()
}

fn is_generated(name: &str) -> bool {
    let stem = name.trim_end_matches(|x: char| x.is_ascii_digit() || x == '_');
    GENERATED.iter().any(|start| name.starts_with(start))
        || stem.is_empty()
        || FOLDED_OPS.contains(&stem)
}

/// Patterns cannot choose weights that have lost their names, which is easy to miss.
pub(super) fn warn_of_unnamed(trained: &[String]) {
    let unnamed: Vec<_> = trained.iter().filter(|name| is_generated(name)).collect();
    if !unnamed.is_empty() {
        log::warn!(
            "the exporter renamed weights, which are trained unless a pattern has their new \
             names: {}",
            some_of(&unnamed)
        );
    }
}
