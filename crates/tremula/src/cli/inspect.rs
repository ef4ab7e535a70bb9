//! `tremula inspect`.

use std::cmp::Reverse;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::thread;

use clap::Args;
use tremula_base::{Error, Result};
use tremula_compiler::Options;
use tremula_ir::Program;
use tremula_kernels::Target;
use tremula_onnx::{Model, Summary};

use super::compile::{add_sizes, in_pieces};
use super::inputs::InputShapes;
use crate::report::plan_table;
use crate::session::required_inputs;
use crate::sizes::format_size;
use crate::staged::Staged;
use crate::terminal::Table;

#[derive(Args)]
pub(super) struct Inspect {
    /// An ONNX file
    model: PathBuf,
    /// Print the optimised graph
    #[arg(long)]
    graph: bool,
    /// Print the plan's steps, and the sizes of its arena and weights
    #[arg(long)]
    plan: bool,
    #[command(flatten)]
    inputs: InputShapes,
    /// Threads to read the model with [default: all that the process may use]
    #[arg(long, value_name = "N")]
    threads: Option<NonZeroUsize>,
}

impl Inspect {
    pub fn execute(self) -> Result<String> {
        let threads = self.threads.or_else(|| thread::available_parallelism().ok());
        let model = Model::open(&self.model, threads.map_or(1, usize::from))?;
        if !self.graph && !self.plan {
            return match self.inputs.is_empty() {
                true => Ok(describe(&model)),
                false => Err(Error::input("--input, --dim and --shape need --graph or --plan")),
            };
        }
        let inputs = self.inputs.resolve(&model)?;
        let whole = Staged::new(&model).whole_program(&model, &inputs.given())?;
        let program = whole.ok_or_else(|| model.locate(in_pieces()))?.program;
        let mut sections = Vec::new();
        if self.graph {
            let optimised = tremula_compiler::optimise(program.clone(), &Options::default())?;
            sections.push(optimised.to_string());
        }
        if self.plan {
            sections.push(describe_plan(program)?);
        }
        Ok(sections.join("\n"))
    }
}

fn describe_plan(program: Program) -> Result<String> {
    let target = Target::from_environment()?;
    let plan = tremula_compiler::compile(program, &Options::default(), target)?.plan;
    let mut sizes = Table::new("<<");
    sizes.row(["target", target.name()]);
    add_sizes(&mut sizes, &plan);
    Ok(format!("{}\n{sizes}", plan_table(&plan)))
}

fn describe(model: &Model) -> String {
    let mut tensors = Table::new("<<<");
    let inputs = required_inputs(model).map(|input| ("input", input));
    for (role, tensor) in inputs.chain(model.outputs().iter().map(|output| ("output", output))) {
        tensors.row([role, &tensor.name, &tensor.to_string()]);
    }
    format!("{}\n{tensors}\n{}", overview(model), op_counts(model.summary()))
}

fn overview(model: &Model) -> Table {
    let Summary { producer, ir_version, opsets, parameter_count, parameter_bytes, .. } =
        model.summary();
    let opsets: Vec<_> = opsets.iter().map(|(name, version)| format!("{name} {version}")).collect();
    let size = format_size(*parameter_bytes as u64);
    let mut table = Table::new("<<");
    table.row(["producer", if producer.is_empty() { "unknown" } else { producer }]);
    table.row(["IR version", &ir_version.to_string()]);
    table.row(["opsets", &opsets.join(", ")]);
    table.row(["parameters", &format!("{parameter_count} ({size})")]);
    let optional = model.inputs().iter().filter(|input| input.optional).count();
    if optional > 0 {
        table.row(["optional inputs", &optional.to_string()]);
    }
    table
}

fn op_counts(summary: &Summary) -> Table {
    let mut counts: Vec<_> = summary.op_counts.iter().collect();
    counts.sort_by_key(|&(_, count)| Reverse(count));
    let mut table = Table::new("<>");
    table.row(["op", "count"]);
    for (op, count) in counts {
        table.row([op, &count.to_string()]);
    }
    table
}
