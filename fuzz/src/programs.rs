//! The readers of programs. What they accept is compiled, and run if it is small.

use std::sync::LazyLock;

use tremula::frontend::train::{Anchor, Schedule, Transfer};
use tremula::frontend::{BatchedModel, Flow, ModelSource, Placement, executable_description};
use tremula::internal::compiler::{Compiled, Options, compile};
use tremula::internal::ir::{
    Buffer, DType, Digest, GraphId, Op, Phase, Program, ProgramBuilder, Scalar, Type,
};
use tremula::internal::onnx::{Declaration, Dim, Given, Model};
use tremula::internal::runtime::{Bindings, Host, Port, Role};
use tremula::internal::{Engine, hlo as xla};
use tremula::{Result, SessionOptions, Tensor};

use crate::save;

/// The most elements that a program may compute and still be run.
const MAX_WORK: usize = 1 << 16;

static ENGINE: LazyLock<Engine> = LazyLock::new(|| Engine::new(Some(1), None).unwrap());

/// A model, which is also read as an executable of PopART's if it says that it is one.
pub fn onnx(data: &[u8]) -> Result<()> {
    static EXTERNAL_DATA: std::sync::Once = std::sync::Once::new();
    EXTERNAL_DATA.call_once(|| _ = save("scratch", "onnx", "weights.bin", &[1; 8192]));
    let path = save("scratch", "onnx", "model.onnx", data);
    let source = ModelSource::File(path.clone());
    let model = Model::open(&path, 1)?;
    if executable_description(&source)?.is_some() {
        return popart_executable(&source, &model);
    }
    let types = input_types(&model)?;
    let given: Vec<_> = types.iter().map(|(name, ty)| Given::of_type(name, ty)).collect();
    // Where shapes depend on data, only a session can tell how large they are.
    if let Some(large) = model.specialise(&given).ok().filter(|x| !is_small(&x.program)) {
        return compile_and_run(large.program);
    }
    let mut inputs = tremula::Tensors::new();
    for (name, ty) in types {
        let is_sequence = model.inputs().iter().any(|x| x.name == name && x.is_sequence);
        for suffix in if is_sequence { &["[0]", "[1]"][..] } else { &[""] } {
            inputs.insert(format!("{name}{suffix}"), sample(&ty)?);
        }
    }
    SessionOptions::new().threads(1).open(&path)?.run(&inputs).map(drop)
}

fn popart_executable(source: &ModelSource, model: &Model) -> Result<()> {
    let transfer = Transfer::Streams { narrow_integers: true };
    let flow = Flow {
        schedule: Schedule { iterations: 2, transfer, ..Schedule::default() },
        anchors: model.outputs().iter().map(|x| (x.name.clone(), Anchor::All)).collect(),
        input_types: input_types(model)?.into_iter().collect(),
        constant_weights: true,
        strided_groups: false,
        locations: Vec::new(),
        placement: Placement { is_manual: false, ipus: None, pipelines: false },
        training: None,
    };
    let batched = BatchedModel::new(source, flow)?;
    batched.host_weights().initial().try_for_each(|weight| weight.map(drop))?;
    compile_and_run(batched.step().program.clone())
}

/// The declared types, with whatever they leave open filled in.
fn input_types(model: &Model) -> Result<Vec<(String, Type)>> {
    let size = |dim: &Dim| if let Dim::Fixed(size) = *dim { size } else { 2 };
    let entry = |input: &Declaration| {
        let shape = input.shape.iter().flatten().map(size).collect();
        let ty = Type { dtype: input.dtype.unwrap_or(DType::F32), shape }.checked()?;
        Ok((input.name.clone(), ty))
    };
    model.inputs().iter().filter(|input| !input.optional).map(entry).collect()
}

pub fn hlo(data: &[u8]) -> Result<()> {
    compile_and_run(import_hlo(data)?)
}

fn import_hlo(data: &[u8]) -> Result<Program> {
    let (module, program) = (xla::Module::decode(data)?, ProgramBuilder::default());
    let main = program.main();
    let parameters = module.parameters()?.into_iter().map(|ty| main.input("parameter", ty));
    let parameters = parameters.collect::<Result<Vec<_>>>()?;
    let key = main.input("key", Type::new(DType::U32, &[2]))?;
    let options = xla::Options { stable_statistics: true, norm_group_size: 1, generated: None };
    let imported = module.import(main, (&parameters, key), Phase::Forward, options)?;
    let updates = imported.updates.into_iter().map(|(_, value)| value);
    imported.outputs.into_iter().chain(updates).try_for_each(|x| main.output("result", x))?;
    Ok(program.finish())
}

pub fn text(data: &[u8]) -> Result<()> {
    let program: Program = String::from_utf8_lossy(data).parse()?;
    let printed = format!("{program:#}");
    printed.parse::<Program>().expect("what is printed parses back");
    compile_and_run(program)
}

/// Writes the text and the plan of a program in any of the three forms.
pub fn derive_seeds(data: &[u8]) -> Result<()> {
    let from_onnx = || -> Result<Program> {
        let model = Model::from_bytes(data.to_vec(), 1)?;
        let types = input_types(&model)?;
        let given: Vec<_> = types.iter().map(|(name, ty)| Given::of_type(name, ty)).collect();
        Ok(model.specialise(&given)?.program)
    };
    let parsed = String::from_utf8_lossy(data).parse::<Program>();
    let program: Program = parsed.or_else(|_| from_onnx()).or_else(|_| import_hlo(data))?;
    let name = Digest::of_bytes(data).to_string();
    let text: String = format!("{program:#}").lines().map(without_result_types).collect();
    save("seeds", "text", &name, text.as_bytes());
    let (target, empty) = (ENGINE.context().target, ProgramBuilder::default().finish());
    let stored = compile(program, &Options::default(), target)?.to_bytes(&empty)?;
    Compiled::from_bytes(&stored, &empty, target).expect("what is stored loads");
    save("seeds", "cache", &name, &stored);
    Ok(())
}

/// The parser compares stated types with those that it infers, which would stop most mutations.
fn without_result_types(line: &str) -> String {
    let is_op = line.split_once(" = ").is_some_and(|(_, op)| op.starts_with(char::is_uppercase));
    format!("{}\n", line.split_once(" : ").filter(|_| is_op).map_or(line, |(start, _)| start))
}

fn sample(ty: &Type) -> Result<Tensor> {
    Tensor::from_fn(ty.clone(), |index| Ok(Scalar::Int((index as i128 + 1) % 3)))
}

fn is_small(program: &Program) -> bool {
    let mut work = vec![0usize; program.graphs.len()];
    for id in program.callees_first(GraphId::MAIN) {
        let graph = &program[id];
        for node in graph.nodes() {
            let repeats = match &node.op {
                Op::Loop(op) => op.count,
                Op::Pipeline(op) => op.count,
                _ => 1,
            };
            let size = |&x| graph.ty(x).shape.iter().map(|&size| size.max(1)).product();
            let sizes = node.operands.iter().chain(&node.results).map(size);
            let callees = node.op.callees().into_iter().map(|callee| work[callee.index()]);
            let own = sizes.chain(callees).fold(1, usize::saturating_add).saturating_mul(repeats);
            work[id.index()] = work[id.index()].saturating_add(own);
        }
    }
    work[0].max(1).saturating_mul(program.replicas) <= MAX_WORK
}

fn compile_and_run(program: Program) -> Result<()> {
    let options = Options::default();
    if !is_small(&program) {
        return compile(program, &options, ENGINE.context().target).map(drop);
    }
    let executable = ENGINE.compile(program, &options, &[], &|_| {})?;
    let plan = executable.plan();
    let types = |role| (0..plan.replicas).flat_map(move |_| plan.main().parameters_with(role));
    let inputs = types(Role::Input).map(|x| sample(&x.ty)).collect::<Result<Vec<_>>>()?;
    let variables = types(Role::State).map(|x| Buffer::zeroed(x.ty.bytes()));
    let bindings = Bindings {
        inputs: &inputs.iter().map(Tensor::view).collect::<Vec<_>>(),
        variables: &mut variables.collect::<Result<Vec<_>>>()?,
        remote: &mut ENGINE.site().remote_buffers(plan)?,
        host: Some(&mut Zeros),
        ..Bindings::default()
    };
    ENGINE.run(&executable, bindings).map(drop)
}

struct Zeros;

impl Host for Zeros {
    fn load(&mut self, _: Port, into: &mut [u8]) -> Result<()> {
        into.fill(0);
        Ok(())
    }

    fn store(&mut self, _: Port, _: &[u8]) -> Result<()> {
        Ok(())
    }
}
