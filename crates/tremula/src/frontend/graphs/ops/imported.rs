//! Ops of ONNX and of `ai.graphcore`, each imported as a model of one node.

use tremula_ir::ops::HalfProduct;
use tremula_ir::{
    Builder, DType, Expr, Exprs, Op, Overflow, ProgramBuilder, Result, Rounding, Type,
};
use tremula_onnx::Model;
use tremula_onnx::proto::{GraphProto, ModelProto, OperatorSetIdProto, ValueInfoProto};

use crate::frontend::writer::{broadcast_failure, require_one_dtype};
use crate::frontend::{Attribute, Operation};

/// PopXL's ops mean what ONNX's do at this opset.
const OPSET: i64 = 11;

/// The attributes that are not the importer's.
const COMMON: [&str; 5] = ["in_place", "partials", "memory_proportion", "meta_shape", "fp8"];

/// Adds `op`. An attribute that is a tensor called `input N` is the constant input at position `N`.
pub(super) fn apply<'p>(
    graph: Builder<'p>,
    op: &Operation,
    operands: &[Expr<'p>],
) -> Result<Expr<'p>> {
    let types: Vec<Type> = operands.iter().map(|operand| operand.ty()).collect();
    let types: Vec<&Type> = types.iter().collect();
    require_one_dtype(&op.op_type, &types)?;
    let is_half = types.iter().all(|ty| ty.dtype == DType::F16 && ty.count() > 0);
    let result = match op.text("partials").ok().filter(|_| is_half).as_deref() {
        Some("float16") => with_half_partials(graph, op, operands),
        // Session options ask for half partials only of float16 nodes.
        Some(_) => {
            let wide = operands.iter().map(|x| x.widen()).collect::<Result<Vec<_>>>()?;
            import(graph, op, &wide)?.cast(DType::F16)
        }
        None => import(graph, op, operands),
    };
    result.map_err(|error| broadcast_failure(&op.op_type, &types).unwrap_or(error))
}

fn import<'p>(graph: Builder<'p>, op: &Operation, operands: &[Expr<'p>]) -> Result<Expr<'p>> {
    let (mut plain, mut operands) = (op.clone(), operands.to_vec());
    plain.attributes.retain(|(name, value)| {
        let position = name.strip_prefix("input ").and_then(|number| number.parse().ok());
        if let (Some(position), Attribute::Tensor(tensor)) = (position, value) {
            operands.insert(position, graph.constant(tensor.clone()));
        }
        position.is_none() && !COMMON.contains(&name.as_str())
    });
    let inputs: Vec<String> = (0..operands.len()).map(|index| format!("input {index}")).collect();
    let bindings: Vec<_> = inputs.iter().map(String::as_str).zip(operands).collect();
    Ok(model_of(&plain, &inputs)?.import(graph, &bindings, &["output"])?[0])
}

fn model_of(op: &Operation, inputs: &[String]) -> Result<Model> {
    let untyped = |name: &String| ValueInfoProto { name: name.clone(), ..Default::default() };
    let graph = Some(GraphProto {
        node: vec![op.to_node("", inputs.to_vec(), vec!["output".to_owned()])],
        input: inputs.iter().map(untyped).collect(),
        ..Default::default()
    });
    let domain = op.domain.clone();
    let version = if domain.is_empty() { OPSET } else { 1 };
    let opset_import = vec![OperatorSetIdProto { domain, version }];
    Model::from_proto(&ModelProto { graph, opset_import, ..Default::default() }, 1)
}

/// Imports `op` apart, and copies its nodes with products whose running sums are float16.
fn with_half_partials<'p>(
    graph: Builder<'p>,
    op: &Operation,
    operands: &[Expr<'p>],
) -> Result<Expr<'p>> {
    let apart = ProgramBuilder::default();
    let inputs = operands.iter().map(|x| apart.main().input("", x.ty()));
    let result = import(apart.main(), op, &inputs.collect::<Result<Vec<_>>>()?)?;
    apart.main().output("", result)?;
    let apart = apart.finish();
    let results = graph.replay(apart.main(), operands, |node, x| {
        let (matrices, run) = match &node.op {
            Op::Constant(constant) => {
                return Ok(Exprs::from_slice(&[graph.constant(apart[constant.id].clone())]));
            }
            Op::MatMul(_) => ([x[0].widen()?, x[1].widen()?], x[0].shape()[x[0].rank() - 1]),
            Op::Conv(conv) => (conv.as_matrices(x[0].widen()?, x[1].widen()?)?, x[1].shape()[1]),
            op => return graph.apply(op.clone(), x),
        };
        let rounding = Rounding { overflow: Overflow::Saturate, site: None };
        let (product, ty) = (HalfProduct { run, rounding }, apart.main().ty(node.results[0]));
        Ok(Exprs::from_slice(&[graph
            .apply_one(product, &matrices)?
            .reshape(&ty.shape)?
            .cast(ty.dtype)?]))
    })?;
    Ok(results[0])
}
