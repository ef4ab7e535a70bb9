//! What a program would cost on IPUs, and what would help where memory is short.
//!
//! An estimate starts from the program as it was imported, so it needs no plan and no run.

mod changes;
pub(crate) mod host;
mod remedies;
mod session;

use tremula_compiler::{Options, Pipelining, Recomputation, optimise_for_accelerator};
use tremula_ipu::{Estimate, ForProducts, Settings};
use tremula_ir::{GraphId, Node, NodeId, Op, Phase, Program, Result, Tags};
use tremula_train::Variable;

pub use self::changes::Interface;
pub(crate) use self::session::of_model;
use crate::panics::catch_panic;

/// Makes the same program with its batch or micro-batch cut into so many parts.
pub(crate) type Smaller<'a> = Option<&'a dyn Fn(usize) -> Result<Program>>;

/// A program, with all that its estimate depends on.
#[derive(Clone)]
pub(crate) struct Subject {
    program: Program,
    choices: Choices,
    interface: Interface,
}

/// What a remedy can change.
#[derive(Clone)]
struct Choices {
    options: Options,
    settings: Settings,
    /// How many parts the batch or the micro-batch is cut into.
    parts: usize,
}

impl Subject {
    /// Partials and pipelining that `options` ask for count as if `settings` did.
    pub fn new(program: Program, options: &Options, settings: &Settings) -> Self {
        let (asked, set) = (options.numerics.half_partials, settings.half_partials);
        let settings = Settings {
            half_partials: ForProducts {
                matmuls: asked.matmuls || set.matmuls,
                convolutions: asked.convolutions || set.convolutions,
            },
            pipelined: settings.pipelined || options.pipelining != Pipelining::Off,
            ..settings.clone()
        };
        let choices = Choices { options: options.clone(), settings, parts: 1 };
        Self { program, choices, interface: Interface::Native }
    }

    /// Notes which variables are off chip.
    pub fn with_variables(mut self, variables: &[Variable]) -> Self {
        let off_chip = variables.iter().filter(|variable| variable.off_chip);
        self.choices.settings.off_chip.extend(off_chip.map(|variable| variable.name.clone()));
        self
    }

    /// Has remedies name the options of `interface`.
    pub fn through(self, interface: Interface) -> Self {
        Self { interface, ..self }
    }

    /// The estimate, with remedies if the program does not fit.
    pub fn estimate(&self, smaller: Smaller) -> Result<Estimate> {
        catch_panic(|| {
            self.choices.settings.machine()?;
            let mut planner = Planner { subject: self, smaller, prepared: Vec::new() };
            let mut estimate = planner.plan(&self.choices)?;
            if !estimate.fits() {
                estimate.remedies = remedies::find(&mut planner, &estimate);
                estimate.advice = smaller.map_or_else(|| remedies::on_batch(&estimate), |_| None);
            }
            if matches!(self.choices.options.recomputation, Recomputation::Budget(_)) {
                let assumed = "automatic, in place of the host's memory budget";
                estimate.assumptions.push(("recomputation".to_owned(), assumed.to_owned()));
            }
            Ok(estimate)
        })
    }

    fn has_node(&self, wanted: impl Fn(&Node) -> bool) -> bool {
        self.program.graphs.iter().flat_map(|graph| graph.nodes()).any(wanted)
    }

    /// Whether the user has said where ops run.
    fn is_placed(&self) -> bool {
        self.has_node(|node| node.origin.tags().stage.is_some())
            || self.choices.settings.layers.values().any(|layer| layer.ipu.is_some())
    }
}

/// Estimates one subject under different choices, and runs the passes once for those that agree.
struct Planner<'a> {
    subject: &'a Subject,
    smaller: Smaller<'a>,
    prepared: Vec<((Options, usize), Program)>,
}

impl Planner<'_> {
    fn plan(&mut self, choices: &Choices) -> Result<Estimate> {
        let key = (self.options_for(choices), choices.parts);
        let known = self.prepared.iter().position(|(known, _)| *known == key);
        if known.is_none() {
            let mut program = match self.smaller.filter(|_| choices.parts > 1) {
                Some(smaller) => smaller(choices.parts)?,
                None => self.subject.program.clone(),
            };
            if matches!(key.0.pipelining, Pipelining::Automatic(_)) {
                ensure_forward_pass(&mut program);
            }
            self.prepared.push((key.clone(), optimise_for_accelerator(program, &key.0)?));
        }
        let (_, program) = &self.prepared[known.unwrap_or(self.prepared.len() - 1)];
        tremula_ipu::estimate(program, &choices.settings)
    }

    fn options_for(&self, Choices { options, settings, .. }: &Choices) -> Options {
        let pipelining = match (options.pipelining, settings.ipus) {
            (Pipelining::Off, Some(ipus @ 2..)) if !self.subject.is_placed() => {
                Pipelining::Automatic(ipus)
            }
            (pipelining, _) => pipelining,
        };
        // A budget is for the host. An IPU keeps calls, to share their code.
        let recomputation = match options.recomputation {
            Recomputation::Budget(_) => Recomputation::Automatic,
            other => other,
        };
        let inline_calls = matches!(pipelining, Pipelining::Automatic(_));
        Options { pipelining, recomputation, inline_calls, ..options.clone() }
    }
}

/// Only a forward pass can be cut into stages. A program without phases is all one.
fn ensure_forward_pass(program: &mut Program) {
    let mut nodes = program.graphs.iter().flat_map(|graph| graph.nodes());
    if nodes.any(|node| node.origin.tags().phase == Phase::Forward) {
        return;
    }
    let main = &mut program.graphs[GraphId::MAIN.index()];
    for node in (0..main.nodes().len()).map(NodeId::new) {
        if !matches!(main[node].op, Op::Load(_) | Op::Store(_)) {
            main.set_tags(node, Tags { phase: Phase::Forward, ..main[node].origin.tags() });
        }
    }
}
