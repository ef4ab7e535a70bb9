//! A decoded module, and its import as a whole.

use std::cell::{Cell, RefCell};

use prost::Message;
use rustc_hash::{FxHashMap, FxHashSet};
use tremula_ir::{Builder, Error, Expr, Origin, Phase, Result, Type, ensure, interrupt};

use crate::frame::{Frame, Value};
use crate::proto::{self, Computation, Instruction};

/// How deep computations may call one another.
const MAX_DEPTH: usize = 64;

/// The most instructions that an import may visit. Calls and loops multiply them.
const MAX_INSTRUCTIONS: usize = 1 << 22;

/// What an infeed gives in place of the host's data. Random integers and Booleans are zero, which
/// is a valid label and index.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Generated {
    /// This number throughout.
    Constant(i64),
    /// Normal, with mean 0 and deviation 1.
    Normal,
    /// Uniform from 0 to 1.
    Uniform,
}

/// The choices that change what a module means.
#[derive(Clone, Copy, Debug)]
pub struct Options {
    /// Whether batch normalisation subtracts the mean before it squares.
    pub stable_statistics: bool,
    /// How many neighbouring replicas share the statistics of batch normalisation.
    pub norm_group_size: usize,
    /// If set, infeeds take nothing from the host.
    pub generated: Option<Generated>,
}

/// The results of a module.
pub struct Imported<'p> {
    /// What the function returns.
    pub outputs: Vec<Expr<'p>>,
    /// The number of each parameter that is written, and its next value.
    pub updates: Vec<(usize, Expr<'p>)>,
}

/// One traced function.
pub struct Module {
    computations: FxHashMap<i64, Computation>,
    entry: i64,
    /// The parameter that each result, if any, is the next value of.
    aliases: FxHashMap<usize, usize>,
}

/// What all the graphs of one import share.
pub(crate) struct Import<'m> {
    pub(crate) module: &'m Module,
    pub(crate) options: Options,
    /// How many random ops have been given a key.
    pub(crate) draws: Cell<u32>,
    /// Why each op could not be imported.
    pub(crate) problems: RefCell<Vec<(Origin, String)>>,
    /// How many instructions have been visited.
    visited: Cell<usize>,
}

impl Import<'_> {
    /// Counts one walk over `computation`.
    pub(crate) fn visit(&self, computation: &Computation) -> Result<()> {
        self.visited.set(self.visited.get() + 1 + computation.instructions.len());
        self.may_go_on()
    }

    /// Fails for the reasons that are no one op's problem.
    pub(crate) fn may_go_on(&self) -> Result<()> {
        require_few(self.visited.get()).and_then(|()| interrupt::check())
    }
}

fn require_few(instructions: usize) -> Result<()> {
    ensure!(
        instructions <= MAX_INSTRUCTIONS,
        "the module needs over {MAX_INSTRUCTIONS} instructions"
    );
    Ok(())
}

impl Module {
    /// Decodes an `HloModuleProto`.
    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let module = proto::Module::decode(bytes)
            .map_err(|error| Error::invalid(format!("this is not an HLO module: {error}")))?;
        let aliases = module.input_output_alias.entries.iter().map(|alias| {
            let result = alias.output_shape_index.first().copied().unwrap_or(0);
            (result as usize, alias.parameter_number as usize)
        });
        let module = Self {
            aliases: aliases.collect(),
            entry: module.entry_computation_id,
            computations: module.computations.into_iter().map(|x| (x.id, x.pruned())).collect(),
        };
        module.count_calls(module.entry, 0, &mut 0)?;
        let count = module.computation(module.entry)?.parameters().count();
        ensure!(module.aliases.values().all(|&x| x < count), "a result aliases no parameter");
        Ok(module)
    }

    /// Follows every call, so that whatever does so later is known to end.
    fn count_calls(&self, id: i64, depth: usize, visited: &mut usize) -> Result<()> {
        ensure!(depth <= MAX_DEPTH, "computations nest more than {MAX_DEPTH} deep");
        let instructions = &self.computation(id)?.instructions;
        *visited += 1 + instructions.len();
        require_few(*visited)?;
        let mut callees = instructions.iter().flat_map(|x| &x.called_computation_ids);
        callees.try_for_each(|&callee| self.count_calls(callee, depth + 1, visited))
    }

    /// The type of each parameter.
    pub fn parameters(&self) -> Result<Vec<Type>> {
        let mut parameters: Vec<_> = self.computation(self.entry)?.parameters().collect();
        parameters.sort_by_key(|parameter| parameter.parameter_number);
        parameters.iter().map(|parameter| parameter.shape.ty()).collect()
    }

    /// Adds the function to a graph, given a value for each parameter and a random key.
    ///
    /// Nodes that are not gradients get `phase`. One error lists every op that cannot be imported.
    pub fn import<'p>(
        &self,
        builder: Builder<'p>,
        (parameters, key): (&[Expr<'p>], Expr<'p>),
        phase: Phase,
        options: Options,
    ) -> Result<Imported<'p>> {
        let (draws, problems, visited) = Default::default();
        let import = Import { module: self, options, draws, problems, visited };
        let origin = Origin::new("the traced function").in_phase(phase);
        let frame = Frame { import: &import, builder, key: Some(key), origin };
        let arguments: Vec<_> = parameters.iter().copied().map(Value::Array).collect();
        let results = frame.run(self.computation(self.entry)?, &arguments)?.leaves();
        report(&import.problems.take())?;

        let mut imported = Imported { outputs: Vec::new(), updates: Vec::new() };
        for (index, result) in results.into_iter().enumerate() {
            match self.aliases.get(&index) {
                None => imported.outputs.push(result),
                Some(&number) if parameters[number].id() == result.id() => {}
                Some(&number) => imported.updates.push((number, result)),
            }
        }
        Ok(imported)
    }

    pub(crate) fn computation(&self, id: i64) -> Result<&Computation> {
        let missing = || Error::invalid(format!("the HLO module has no computation {id}"));
        self.computations.get(&id).ok_or_else(missing)
    }

    /// Whether a computation may need a random key.
    pub(crate) fn may_draw(&self, computation: &Computation, options: &Options) -> bool {
        computation.instructions.iter().any(|instruction| {
            let callees = instruction.called_computation_ids.iter();
            instruction.opcode == "rng"
                || (instruction.opcode == "custom-call" && options.generated.is_some())
                || callees
                    .flat_map(|id| self.computations.get(id))
                    .any(|x| self.may_draw(x, options))
        })
    }
}

impl Computation {
    /// Drops what the root does not need, such as TensorFlow's arithmetic on shapes. Operands come
    /// before their readers.
    fn pruned(mut self) -> Self {
        let mut needed = FxHashSet::from_iter([self.root_id]);
        for instruction in self.instructions.iter().rev() {
            if needed.contains(&instruction.id) {
                needed.extend(&instruction.operand_ids);
            }
        }
        self.instructions.retain(|x| x.opcode == "parameter" || needed.contains(&x.id));
        self
    }

    fn parameters(&self) -> impl Iterator<Item = &Instruction> {
        self.instructions.iter().filter(|instruction| instruction.opcode == "parameter")
    }

    pub(crate) fn instruction(&self, id: i64) -> Option<&Instruction> {
        self.instructions.iter().find(|instruction| instruction.id == id)
    }

    /// The root, if it applies to parameters alone, and their numbers.
    pub(crate) fn as_one_op(&self) -> Option<(&Instruction, Vec<u64>)> {
        let root = self.instruction(self.root_id)?;
        let number = |&id| {
            self.instruction(id).filter(|x| x.opcode == "parameter").map(|x| x.parameter_number)
        };
        Some((root, root.operand_ids.iter().map(number).collect::<Option<_>>()?))
    }
}

/// Fails with the first problem of each TensorFlow op.
fn report(problems: &[(Origin, String)]) -> Result<()> {
    let mut seen = FxHashSet::default();
    let named = problems.iter().map(|(origin, why)| (origin.description().unwrap_or("an op"), why));
    let lines =
        named.filter(|(op, _)| seen.insert(*op)).map(|(op, why)| format!("\n  {op}: {why}"));
    let list: String = lines.collect();
    ensure!(problems.is_empty(), "these ops cannot run on Tremula:{list}");
    Ok(())
}
