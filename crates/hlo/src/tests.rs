//! Damaged modules. `tests/tensorflow` covers those that TensorFlow makes.

use prost::Message;
use tremula_ir::{DType, Phase, ProgramBuilder, Result, Type};

use crate::proto::{self, Alias, Computation, Instruction, Shape};
use crate::{Module, Options};

const PRED: i32 = 1;
const U8: i32 = 6;
const F32: i32 = 11;
const TUPLE: i32 = 13;

fn array(element_type: i32, dimensions: &[u64]) -> Shape {
    Shape { element_type, dimensions: dimensions.to_vec(), ..Shape::default() }
}

fn op(opcode: &str, shape: Shape, operand_ids: &[i64]) -> Instruction {
    let (opcode, operand_ids) = (opcode.to_owned(), operand_ids.to_vec());
    Instruction { opcode, shape, operand_ids, ..Instruction::default() }
}

fn calling(callees: &[i64], instruction: Instruction) -> Instruction {
    Instruction { called_computation_ids: callees.to_vec(), ..instruction }
}

fn parameter() -> Instruction {
    op("parameter", array(F32, &[2, 2]), &[])
}

/// Everything is numbered from 0. The first computation is the entry, and each ends in its root.
fn module(computations: Vec<Vec<Instruction>>) -> proto::Module {
    let numbered = |(id, instructions): (i64, Vec<Instruction>)| Computation {
        id,
        root_id: instructions.len() as i64 - 1,
        instructions: (0..).zip(instructions).map(|(id, x)| Instruction { id, ..x }).collect(),
    };
    let computations = (0..).zip(computations).map(numbered).collect();
    proto::Module { computations, ..proto::Module::default() }
}

fn import(module: &proto::Module) -> Result<()> {
    let (module, program) = (Module::decode(&module.encode_to_vec())?, ProgramBuilder::default());
    let inputs = module.parameters()?.into_iter().map(|ty| program.main().input("", ty));
    let inputs = inputs.collect::<Result<Vec<_>>>()?;
    let key = program.main().input("key", Type::new(DType::U32, &[2]))?;
    let options = Options { stable_statistics: true, norm_group_size: 1, generated: None };
    module.import(program.main(), (&inputs, key), Phase::Forward, options).map(drop)
}

#[track_caller]
fn assert_refused(module: &proto::Module, phrase: &str) {
    let error = import(module).unwrap_err().to_string();
    assert!(error.contains(phrase), "{error}");
}

#[test]
fn axes_and_operands_that_are_not_there_are_refused() {
    let opcodes = "broadcast concatenate conditional convolution dynamic-slice gather iota pad \
                   dynamic-update-slice get-dimension-size reduce reduce-window rng-bit-generator \
                   scatter select-and-scatter set-dimension-size sort transpose";
    for opcode in opcodes.split_whitespace() {
        for operands in [&[][..], &[0], &[0, 0]] {
            let damaged = op(opcode, array(F32, &[2, 2]), operands);
            let damaged = Instruction { dimensions: vec![2], ..damaged };
            assert_refused(&module(vec![vec![parameter(), damaged]]), opcode);
        }
    }
}

#[test]
fn a_scalar_cannot_be_read_as_a_wider_one() {
    let byte = op("parameter", array(U8, &[]), &[]);
    let cast = op("bitcast-convert", array(F32, &[]), &[0]);
    assert_refused(&module(vec![vec![byte, cast]]), "too few bits");
}

#[test]
fn calls_can_neither_recur_nor_multiply() {
    let call = |callee, operand| calling(&[callee], op("call", array(F32, &[2, 2]), &[operand]));
    assert_refused(&module(vec![vec![parameter(), call(0, 0)]]), "nest more than 64 deep");
    let doubling = (1..40).map(|callee| vec![parameter(), call(callee, 0), call(callee, 1)]);
    assert_refused(&module(doubling.chain([vec![parameter()]]).collect()), "needs over");
}

#[test]
fn tuples_cannot_multiply() {
    let doubling = (0..60).map(|last| op("tuple", array(TUPLE, &[]), &[last, last]));
    let instructions = [parameter()].into_iter().chain(doubling).collect();
    assert_refused(&module(vec![instructions]), "the tuple that it states");
}

#[test]
fn a_loop_that_stands_still_is_refused() {
    let shape = array(PRED, &[]);
    let literal = proto::Literal { shape: shape.clone(), preds: vec![true], ..Default::default() };
    let start = Instruction { literal: Some(literal.into()), ..op("constant", shape.clone(), &[]) };
    let repeat = calling(&[1, 1], op("while", shape.clone(), &[0]));
    let unchanged = vec![op("parameter", shape, &[])];
    assert_refused(&module(vec![vec![start, repeat], unchanged]), "never ends");
}

#[test]
fn a_result_must_alias_a_parameter_that_exists() {
    let mut damaged = module(vec![vec![parameter()]]);
    import(&damaged).unwrap();
    damaged.input_output_alias.entries.push(Alias { parameter_number: 1, ..Alias::default() });
    assert_refused(&damaged, "aliases no parameter");
}
