//! `tremula compile`.

use std::cell::Cell;
use std::path::PathBuf;
use std::time::Instant;

use clap::Args;
use tremula_base::{Error, Result};
use tremula_runtime::Plan;

use super::inputs::InputShapes;
use super::settings::Settings;
use crate::cache::Cache;
use crate::engine::Event;
use crate::report::plan_flops;
use crate::sizes::format_size;
use crate::terminal::Table;

#[derive(Args)]
pub(super) struct Compile {
    /// An ONNX file
    model: PathBuf,
    #[command(flatten)]
    inputs: InputShapes,
    #[command(flatten)]
    settings: Settings,
}

impl Compile {
    pub fn execute(self) -> Result<String> {
        let start = Instant::now();
        let session = self.settings.open(&self.model)?;
        let inputs = self.inputs.resolve(&session.model)?;
        let source = Cell::new(Event::Compiling);
        let executable = session.whole_plan(&inputs.given(), &|event| source.set(event))?;
        let executable = executable.ok_or_else(|| session.model.locate(in_pieces()))?;
        let milliseconds = start.elapsed().as_secs_f64() * 1e3;

        let cache = session.engine.cache();
        cache.map_or(Ok(()), require_stored)?;
        let mut table = Table::new("<<");
        table.row(["inputs", &inputs.describe()]);
        add_sizes(&mut table, executable.plan());
        table.row(["cache", &cache.map_or("none".into(), |cache| cache.dir().to_string_lossy())]);
        let outcome = match source.get() {
            Event::Compiling => "compiled",
            Event::LoadedFromCache => "loaded from the cache",
        };
        Ok(format!("{outcome} in {milliseconds:.1} ms\n{table}"))
    }
}

pub(super) fn in_pieces() -> Error {
    Error::unsupported(
        "the model has no one plan, since it has shapes that depend on data, sequences, optional \
         values or random ops",
    )
    .hint("`tremula run` compiles its pieces as they are needed, and fills the cache")
}

fn require_stored(cache: &Cache) -> Result<()> {
    if cache.has_failed() {
        return Err(Error::io("fill the cache", "the model compiled, but was not stored")
            .hint("choose another folder with --cache-dir"));
    }
    if cache.demand() > cache.limit() {
        let (demand, limit) = (format_size(cache.demand()), format_size(cache.limit()));
        let cause = format!("the model needs {demand}, and the limit is {limit}");
        return Err(Error::io("fill the cache", cause).hint("raise TREMULA_CACHE_LIMIT"));
    }
    Ok(())
}

/// Appends how much a plan does and how much memory it takes.
pub(super) fn add_sizes(table: &mut Table, plan: &Plan) {
    let steps: usize = plan.segments.iter().map(|segment| segment.steps.len()).sum();
    table.row(["steps", &steps.to_string()]);
    table.row(["work", &format!("{:.3} GFLOP", plan_flops(plan) / 1e9)]);
    table.row(["arena", &format_size(plan.main().frame_size as u64)]);
    table.row(["weights", &format_size(plan.weight_sizes.iter().sum::<usize>() as u64)]);
}
