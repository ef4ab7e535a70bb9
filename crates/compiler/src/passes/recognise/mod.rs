//! Finds composites that an exporter decomposed, and folds scales and shifts into their sources.
//!
//! Each rule looks at how a value was made and may give another way to make it. All of them can
//! change rounding, and none applies to anything but floats.

mod activation;
mod affine;
mod attention;
mod norm;
mod products;
mod softmax;

use rustc_hash::{FxHashMap, FxHashSet};
use tremula_ir::{
    Binary, DType, Expr, Graph, GraphId, Op, Origin, ProgramBuilder, Result, ValueId,
};

use super::rebuild::{just, rebuild};
use crate::debug;

/// A rule's verdict: `None` if it does not apply, and otherwise the value that it built.
type Outcome<'p> = Option<Result<Expr<'p>>>;

/// What rules know besides the graph.
#[derive(Default)]
struct Site {
    /// How often values are read. Those that a rule made along the way are read once.
    uses: FxHashMap<ValueId, u32>,
    origin: Origin,
    /// Whether the node's result is only a term of a further sum.
    is_term: bool,
}

impl Site {
    fn uses(&self, x: Expr) -> u32 {
        self.uses.get(&x.id()).copied().unwrap_or(1)
    }
}

pub(super) fn run(program: &ProgramBuilder, id: GraphId) -> Result<()> {
    let builder = program.graph(id);
    let (old_uses, mut site) = (builder.graph().use_counts(), Site::default());
    let terms = terms(&builder.graph(), &old_uses);
    rebuild(program, id, |node, operands| {
        let mut results = builder.apply(node.op.clone(), operands)?;
        site.origin = node.origin.clone();
        site.is_term = node.results.first().is_some_and(|result| terms.contains(result));
        let outcome = results
            .first()
            .filter(|x| x.dtype().is_float())
            .and_then(|&x| recognise(&site, &node.op, x));
        if let Some(replacement) = outcome.filter(|_| debug::may_rewrite(&node.origin)) {
            results = just(replacement?);
        }
        site.uses.extend(
            results.iter().zip(&node.results).map(|(new, old)| (new.id(), old_uses[old.index()])),
        );
        Ok(results)
    })
}

/// The values that one addition reads, and nothing else.
fn terms(graph: &Graph, uses: &[u32]) -> FxHashSet<ValueId> {
    let sums = graph.nodes().iter().filter(|node| node.op == Op::Binary(Binary::Add));
    sums.flat_map(|node| node.operands.iter().copied()).filter(|x| uses[x.index()] == 1).collect()
}

fn recognise<'p>(site: &Site, op: &Op, x: Expr<'p>) -> Outcome<'p> {
    match op {
        Op::Binary(Binary::Mul | Binary::Div) => activation::gelu(x)
            .or_else(|| activation::silu(x))
            .or_else(|| norm::layer_norm(x))
            .or_else(|| affine::fold_scale(site, x)),
        Op::Binary(Binary::Add) => {
            affine::fold_shift(site, x).or_else(|| products::merge_sum(site, x))
        }
        Op::Binary(Binary::Sub) => softmax::log_softmax(x),
        Op::Reshape(_) => norm::group_norm(site, x),
        Op::MatMul(_) => attention::attention(site, x),
        _ => None,
    }
}

/// Whether `found` is `exact` but for being written down in `dtype`, and perhaps multiplied once.
fn is_about(found: f64, exact: f64, dtype: DType) -> bool {
    let tolerance = match dtype {
        DType::BF16 => 8e-3,
        DType::F16 => 1e-3,
        DType::F32 => 3e-7,
        _ => 1e-15,
    };
    (found - exact).abs() <= tolerance * exact.abs()
}
