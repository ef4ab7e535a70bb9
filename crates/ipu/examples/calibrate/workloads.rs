//! Turns a row into a program, which is estimated as any model's is.

use tremula_ipu::Settings;
use tremula_ir::{
    Builder, DType, Error, Expr, Origin, Phase, Program, ProgramBuilder, Result, Type, Window,
    ensure,
};

use crate::rows::Row;

/// The ops that are scored.
pub const OPS: [&str; 3] = ["conv", "matmul", "fully_connected"];

pub struct Workload {
    pub line: u64,
    pub op: String,
    pub name: String,
    pub program: Program,
    pub settings: Settings,
    pub cycles: usize,
    pub memory: usize,
    pub fullest_tile: Option<usize>,
}

#[derive(Default)]
struct Passes {
    forward: bool,
    input_gradient: bool,
    weight_update: bool,
}

impl Workload {
    /// That of `row`, unless it is of another op.
    pub fn of(row: &Row) -> Result<Option<Self>> {
        Self::read(row).map_err(|error| error.within(format!("line {}", row.line)))
    }

    /// The first word of its name: the network that it is a layer of.
    pub fn family(&self) -> &str {
        self.name.split('_').next().unwrap_or_default()
    }

    fn read(row: &Row) -> Result<Option<Self>> {
        let op =
            row.parsed("op", "the name of an op", |x| (!x.is_empty()).then(|| x.to_owned()))?;
        if !OPS.contains(&&*op) {
            return Ok(None);
        }
        let fullest = Some("max_tile_bytes_with_gaps").filter(|x| !row.text(x).is_empty());
        Ok(Some(Self {
            line: row.line,
            name: row.text("name"),
            program: program(row, &op)?,
            settings: settings(row)?,
            cycles: row.count("cycles")?,
            memory: row.count("total_memory_bytes")?,
            fullest_tile: fullest.map(|column| row.count(column)).transpose()?,
            op,
        }))
    }
}

fn settings(row: &Row) -> Result<Settings> {
    let share =
        |text: &str| text.replace(',', ".").parse::<f64>().ok().filter(|x| (0.0..=1.0).contains(x));
    let answers = [("yes", true), ("no", false), ("true", true), ("false", false)];
    Ok(Settings {
        chip: row.parsed("target", "ipu1, ipu2 or ipu21", |name| name.parse().ok())?,
        tiles: Some(row.count("tiles")?),
        memory_proportion: row.parsed("available_memory_proportion", "from 0 to 1", share)?.into(),
        half_partials: row.choice("partials", &[("half", true), ("float", false)])?.into(),
        kernel_code: row.choice("code_compiled", &answers)?,
        // The benchmarks call the libraries directly.
        outlining: false,
        ..Settings::default()
    })
}

fn passes(text: &str) -> Option<Passes> {
    let mut passes = Passes::default();
    for name in text.split('+') {
        *match name.trim() {
            "fwd" => &mut passes.forward,
            "bwd" => &mut passes.input_gradient,
            "wu" => &mut passes.weight_update,
            _ => return None,
        } = true;
    }
    Some(passes)
}

/// All operands and results are variables, since the figures leave the host out.
fn program(row: &Row, op: &str) -> Result<Program> {
    let program = ProgramBuilder::default();
    let main = program.main();
    let dtype = row.choice("dtype", &[("half", DType::F16), ("float", DType::F32)])?;
    let passes = row.parsed("passes", "some of fwd+bwd+wu", passes)?;
    program.set_origin(Origin::new(op).in_phase(Phase::Forward));
    let [x, weights, y] =
        if op == "conv" { convolution(row, main, dtype)? } else { product(row, main, dtype)? };
    if passes.forward && row.text("other").contains("accumulates_into_c=true") {
        let c = main.variable("c", y.ty())?;
        assign(c, (c + y)?)?;
    } else if passes.forward {
        assign(main.variable("y", y.ty())?, y)?;
    }
    let sources = [(x, passes.input_gradient), (weights, passes.weight_update)];
    let sources: Vec<_> = sources.into_iter().filter(|x| x.1).map(|x| x.0).collect();
    if !sources.is_empty() {
        let gradients = main.gradients(&[(y, main.variable("dy", y.ty())?)], &sources)?;
        if passes.input_gradient {
            assign(main.variable("dx", x.ty())?, gradients.or_zeros(x)?)?;
        }
        if passes.weight_update {
            program.set_origin(Origin::new("the update").in_phase(Phase::Update));
            assign(weights, (weights - gradients.or_zeros(weights)? * 0.01)?)?;
        }
    }
    let unneeded = main.graph().producer_id(y.id()).filter(|_| !passes.forward);
    let mut program = program.finish();
    let main = &mut program.graphs[0];
    let kept =
        (0..main.nodes().len()).map(tremula_ir::NodeId::new).filter(|&x| Some(x) != unneeded);
    main.reorder(kept.collect::<Vec<_>>());
    Ok(program)
}

fn assign<'p>(variable: Expr<'p>, value: Expr<'p>) -> Result<()> {
    let main = variable.builder();
    let position = main.graph().inputs.iter().position(|input| input.value == variable.id());
    main.add_output("", value, position)
}

/// The input, the weights and the result.
fn product<'p>(row: &Row, main: Builder<'p>, dtype: DType) -> Result<[Expr<'p>; 3]> {
    let [groups, m, k, n] =
        [row.count("groups")?, row.count("m")?, row.count("k")?, row.count("n")?];
    let x = main.variable("x", Type::new(dtype, &[groups, m, k]))?;
    let weights = main.variable("weights", Type::new(dtype, &[groups, k, n]))?;
    Ok([x, weights, x.matmul(weights)?])
}

fn convolution<'p>(row: &Row, main: Builder<'p>, dtype: DType) -> Result<[Expr<'p>; 3]> {
    let (groups, field, kernel) = (row.count("groups")?, row.sizes("field")?, row.sizes("kernel")?);
    let (strides, lower, upper) =
        (row.sizes("stride")?, row.sizes("pad_lower")?, row.sizes("pad_upper")?);
    ensure!(
        [&kernel, &strides, &lower, &upper].iter().all(|sizes| sizes.len() == field.len()),
        "field, kernel, stride, pad_lower and pad_upper should have as many sizes each"
    );
    let window = |axis: usize| Window {
        stride: strides[axis],
        padding: (lower[axis], upper[axis]),
        ..Window::of_size(kernel[axis])
    };
    let all_groups = |column| {
        row.count(column)?
            .checked_mul(groups)
            .ok_or_else(|| Error::input("there are too many channels"))
    };
    let x = [&[row.count("batch")?, all_groups("in_channels")?], &field[..]].concat();
    let weights = [&[all_groups("out_channels")?, row.count("in_channels")?], &kernel[..]].concat();
    let x = main.variable("x", Type::new(dtype, &x))?;
    let weights = main.variable("weights", Type::new(dtype, &weights))?;
    Ok([x, weights, x.conv(weights, (0..field.len()).map(window).collect(), groups)?])
}
