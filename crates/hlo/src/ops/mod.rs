//! The importer of each opcode.

mod bits;
mod control;
mod conv;
mod counting;
mod elementwise;
mod indexing;
mod markers;
mod movement;
mod norm;
mod operands;
mod pool;
mod random;
mod reduce;
mod softmax;

use tremula_ir::{Error, Result};

use crate::frame::{Node, Value};

/// Adds one instruction.
pub(crate) fn import<'p>(node: &Node<'_, 'p>) -> Result<Value<'p>> {
    operands::check(node)?;
    let array = match &*node.hlo.opcode {
        "after-all" => return Ok(Value::Tuple(Vec::new())),
        "add-dependency" | "copy" | "opt-barrier" => return Ok(node.operands[0].clone()),
        "batch-norm-grad" => return norm::gradient(node),
        "batch-norm-training" => return norm::training(node),
        "call" => return node.frame.run(node.callee(0)?, &node.operands),
        "conditional" => return control::conditional(node),
        "constant" => return movement::constant(node),
        "custom-call" => return markers::custom_call(node),
        "get-tuple-element" => return movement::tuple_element(node),
        "reduce" => return reduce::reduce(node),
        "rng-bit-generator" => return random::bit_generator(node),
        "sort" => return reduce::sort(node),
        "topk" => return reduce::top_k(node),
        "tuple" => return Ok(Value::Tuple(node.operands.clone())),
        "while" => return control::repeat(node),

        "batch-norm-inference" => norm::inference(node),
        "bitcast-convert" => bits::bitcast(node),
        "broadcast" => movement::broadcast(node),
        "concatenate" => movement::concatenate(node),
        "convolution" => conv::convolution(node),
        "dot" => conv::dot(node),
        "dynamic-slice" => indexing::dynamic_slice(node),
        "dynamic-update-slice" => indexing::dynamic_update(node),
        "gather" => indexing::gather(node),
        "get-dimension-size" => movement::dimension_size(node),
        "iota" => movement::iota(node),
        "pad" => movement::pad(node),
        "reduce-window" => pool::reduce_window(node),
        "reshape" => movement::reshape(node),
        "reverse" => movement::reverse(node),
        "rng" => random::rng(node),
        "scatter" => indexing::scatter(node),
        "select-and-scatter" => pool::select_and_scatter(node),
        "set-dimension-size" => movement::set_dimension_size(node),
        "slice" => movement::slice(node),
        "transpose" => movement::transpose(node),
        _ => elementwise::import(node),
    };
    array.map(Value::Array)
}

fn unsupported<T>(what: impl std::fmt::Display) -> Result<T> {
    Err(Error::unsupported(format!("{what} is not supported")))
}
