//! Runs a program both ways and compares.

use fastrand::Rng;
use tremula_compiler::{Compiled, Options, compile};
use tremula_ir::*;
use tremula_kernels::Target;
use tremula_runtime::{Bindings, Executable, Host, Port, Runtime};

/// How many tensors each stream from the host holds.
const STREAM_LENGTH: usize = 3;

/// Floats from -2 to 2, small integers, or Booleans.
pub fn random_tensor(rng: &mut Rng, ty: &Type) -> Tensor {
    let mut element = || match ty.dtype {
        DType::Bool => rng.bool().into(),
        dtype if dtype.is_float() => Scalar::Float(rng.f64() * 4.0 - 2.0),
        _ => rng.i64(-9..10).into(),
    };
    Tensor::from_fn(ty.clone(), |_| Ok(element())).unwrap()
}

/// The seeds to try: `count` of them, or `TREMULA_TEST_SEEDS` as `START..END` for a longer search.
pub fn seeds(count: u64) -> std::ops::Range<u64> {
    let range = std::env::var("TREMULA_TEST_SEEDS").unwrap_or(format!("0..{count}"));
    let (start, end) = range.split_once("..").unwrap();
    start.parse().unwrap()..end.parse().unwrap()
}

/// A program with data for one run.
pub struct Case {
    pub program: Program,
    pub options: Options,
    pub inputs: Vec<Tensor>,
    variables: Vec<Tensor>,
    streams: Vec<Vec<Tensor>>,
}

/// What a run gave: its outputs, then its variables, then what is in each stream.
type Results = Vec<Tensor>;

struct Streams(Vec<(Vec<Tensor>, usize)>);

impl Host for Streams {
    fn load(&mut self, Port { index, .. }: Port, into: &mut [u8]) -> Result<()> {
        let (tensors, loads) = &mut self.0[index];
        into.copy_from_slice(tensors[*loads % tensors.len()].as_bytes());
        *loads += 1;
        Ok(())
    }

    fn store(&mut self, Port { index, stream, .. }: Port, from: &[u8]) -> Result<()> {
        self.0[index].0.push(Tensor::from_bytes(stream.ty.dtype, &stream.ty.shape, from)?);
        Ok(())
    }
}

impl Case {
    pub fn new(program: Program, rng: &mut Rng) -> Self {
        let main = program.main();
        let mut data = |variable| {
            let inputs = main.inputs.iter().filter(|input| input.variable == variable);
            inputs.map(|input| random_tensor(rng, main.ty(input.value))).collect()
        };
        let (inputs, variables) = (data(false), data(true));
        let contents = |stream: &Stream| {
            let length = if stream.to_host { 0 } else { STREAM_LENGTH };
            (0..length).map(|_| random_tensor(rng, &stream.ty)).collect()
        };
        let streams = program.streams.iter().map(contents).collect();
        Self { program, options: Options::default(), inputs, variables, streams }
    }

    pub fn interpret(&self) -> Result<Results> {
        let mut interpreter = Interpreter::new(&self.program);
        interpreter.variables = self.variables.clone();
        interpreter
            .streams
            .iter_mut()
            .zip(&self.streams)
            .for_each(|(stream, data)| stream.tensors = data.clone());
        let outputs = interpreter.run(&self.inputs)?;
        let streams = interpreter.streams.into_iter().flat_map(|stream| stream.tensors);
        Ok(outputs.into_iter().chain(interpreter.variables).chain(streams).collect())
    }

    /// Compiles the program, by way of the bytes that a cache would keep.
    pub fn compile(&self, target: Target) -> Result<Executable> {
        let bytes =
            compile(self.program.clone(), &self.options, target)?.to_bytes(&self.program)?;
        let Compiled { plan, weights } = Compiled::from_bytes(&bytes, &self.program, target)?;
        let runtime = Runtime::new(Some(2), target)?;
        let weights = weights
            .iter()
            .map(|weight| weight.prepare(runtime.context()))
            .collect::<Result<_>>()?;
        // SAFETY: the plan is the compiler's, and `run` is given the same target.
        unsafe { Executable::new(plan, weights) }
    }

    pub fn run(&self, executable: &Executable, target: Target, threads: usize) -> Result<Results> {
        let inputs: Vec<TensorRef> = self.inputs.iter().map(Tensor::view).collect();
        let mut variables = self
            .variables
            .iter()
            .map(|x| Buffer::copy_of(x.as_bytes()))
            .collect::<Result<Vec<_>>>()?;
        let mut streams = Streams(self.streams.iter().map(|data| (data.clone(), 0)).collect());
        let bindings = Bindings {
            inputs: &inputs,
            variables: &mut variables,
            host: Some(&mut streams),
            remote: &mut tremula_runtime::Site::default().remote_buffers(executable.plan())?,
            times: None,
        };
        let mut results = Runtime::new(Some(threads), target)?.run(executable, bindings)?;
        for (before, data) in self.variables.iter().zip(variables) {
            results.push(Tensor::from_buffer(before.ty().clone(), data)?);
        }
        results.extend(streams.0.into_iter().flat_map(|(tensors, _)| tensors));
        Ok(results)
    }

    /// Checks that every instruction set agrees with the interpreter to within `tolerance` of the
    /// largest element, and gives the same bits on 1, 2 and 3 threads.
    pub fn check(&self, name: &str, tolerance: f64) {
        let context = || format!("{name}\n{}", self.program);
        let expected = self.interpret().unwrap_or_else(|error| panic!("{error}\n{}", context()));
        for &target in Target::available() {
            let fail = |problem: &dyn std::fmt::Display| -> ! {
                panic!("{}: {problem}\n{}", target.name(), context())
            };
            let executable = self.compile(target).unwrap_or_else(|error| fail(&error));
            let [one, two, three] = [1, 2, 3].map(|threads| {
                self.run(&executable, target, threads).unwrap_or_else(|error| fail(&error))
            });
            if one != two || one != three || one.len() != expected.len() {
                fail(&"the results depend on the number of threads, or some are missing");
            }
            for (index, (found, expected)) in one.iter().zip(&expected).enumerate() {
                if let Some(difference) = difference(found, expected, tolerance) {
                    fail(&format!("result {index}: {difference}"));
                }
            }
        }
    }
}

fn difference(found: &Tensor, expected: &Tensor, tolerance: f64) -> Option<String> {
    if found.ty() != expected.ty() {
        return Some(format!("{} is not {}", found.ty(), expected.ty()));
    }
    let sizes = expected.scalars().map(|x| x.to_f64().abs());
    let largest = sizes.filter(|size| size.is_finite()).fold(1.0, f64::max);
    // A narrow result can round the other way, by one unit in its last place.
    let allowed = largest
        * match expected.dtype() {
            DType::F16 => tolerance.max(1e-3),
            DType::BF16 => tolerance.max(8e-3),
            _ => tolerance,
        };
    let differs = |(_, pair): &(usize, (Scalar, Scalar))| match *pair {
        (Scalar::Float(a), Scalar::Float(b)) => {
            !(a == b || (a - b).abs() <= allowed || (a.is_nan() && b.is_nan()))
        }
        (a, b) => a != b,
    };
    let (index, (a, b)) = found.scalars().zip(expected.scalars()).enumerate().find(differs)?;
    Some(format!("element {index} of {} is {a}, not {b}", found.ty()))
}
