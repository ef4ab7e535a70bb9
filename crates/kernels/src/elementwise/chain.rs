//! Float programs as chains: actions on a running result that stays in vector registers.
//!
//! Going through a block once for each instruction stores and reloads every result. Here a few
//! vectors go through the whole program at a time, from the inputs' memory to the outputs', and a
//! result is put aside only if something other than the next action reads it. The arithmetic is that
//! of the [evaluator](super::evaluator), so the bits are too. [`sweep`](super::sweep) runs a chain.

use smallvec::{SmallVec, smallvec};
use tremula_base::rounding::Noise;
use tremula_base::{Binary, Compare, DType, Overflow, Unary};

use super::{ElementOp, ElementProgram, Instruction};
use crate::View;

/// Memory that a link reads or writes: an operand of the kernel, or after those the room for the
/// result of an instruction.
pub(super) type Slot = u8;

/// What is done with the running result `x`, and with the link's slots `a` and `b`.
#[derive(Clone, Copy)]
pub(super) enum Action {
    Nothing,
    Add,
    Sub,
    SubFrom,
    Mul,
    Div,
    DivInto,
    Max,
    Min,
    /// `x + a · b`, rounded twice, where `b` is one number for the row.
    AddScaled,
    Compare(Compare),
    /// `b ? x : a`
    KeepIf,
    /// The same where `b` is one stored Boolean for the row.
    KeepAllIf,
    /// `x ? a : b`
    Choose,
    Sqrt,
    /// These three use `a` as room to work in.
    Function(Unary),
    Narrow(DType),
    Round(DType, Overflow, Option<Noise>),
    /// Converts the operand `a`, of this type, into `b`, and leaves `x` alone.
    Widen(DType),
    /// Converts `a` into the operand `b`, of this type, and leaves `x` alone.
    Output(DType),
}

#[derive(Clone, Copy)]
pub(super) struct Link {
    /// What replaces the running result first.
    pub(super) load: Option<Slot>,
    pub(super) action: Action,
    pub(super) a: Slot,
    pub(super) b: Slot,
    /// Where the running result is stored afterwards.
    pub(super) store: Option<Slot>,
}

pub(super) type Chain = SmallVec<[Link; 48]>;

/// The chain for `program`, if all of it suits one. The operands are its inputs, then its outputs.
///
/// # Safety
/// Inputs that are one number throughout may be read, so they must be valid.
pub(super) unsafe fn chain_for(program: &ElementProgram, operands: &[View]) -> Option<Chain> {
    let (instructions, first_output) = (&program.instructions[..], program.input_count());
    let has_rows = |(index, x): (usize, &View)| {
        x.strides() == [1] || (x.strides() == [0] && index < first_output)
    };
    // One more slot holds the zeros that a cast to Booleans compares with.
    if operands.len() + instructions.len() > Slot::MAX.into()
        || !operands.iter().enumerate().all(has_rows)
    {
        return None;
    }
    let mut linker = Linker {
        instructions,
        operands,
        // SAFETY: the caller vouches for the inputs.
        sources: unsafe { sources(instructions, operands) },
        reads: smallvec![0; instructions.len()],
        links: Chain::new(),
        made_by: smallvec![None; instructions.len()],
        running: None,
    };
    let reads = instructions.iter().flat_map(|x| x.op.operands());
    reads.chain(program.outputs.iter().copied()).for_each(|read| linker.reads[read] += 1);
    let outputs = program.outputs.iter().copied().zip(first_output..operands.len());
    let mut outputs: SmallVec<[_; 8]> = outputs.collect();
    for index in 0..instructions.len() {
        // SAFETY: as above.
        unsafe { linker.add(index) }?;
        // A product that is left to its addition has yet to read its operands.
        if linker.input(index).is_some() || linker.scaled(index).is_some() {
            continue;
        }
        outputs.retain(|&mut (result, output)| {
            let source = linker.sources[result];
            let is_made = result <= index || (source <= index && linker.input(source).is_none());
            let is_due = is_made && !linker.is_read_after(index, &operands[output]);
            is_due.then(|| linker.output(result, output as Slot)).is_none()
        });
    }
    Some(linker.links)
}

/// The input that `instruction` reads, if it is one number throughout.
fn fixed<'a>(instruction: &Instruction, operands: &'a [View<'a>]) -> Option<&'a View<'a>> {
    let ElementOp::Input(input) = instruction.op else { return None };
    Some(&operands[input]).filter(|x| x.layout.distinct_count() == 1)
}

/// For each instruction, the one whose lanes it has. Casts to float32 or from Booleans change none,
/// and a choice by a fixed condition is made here.
///
/// # Safety
/// As for [`chain_for`].
unsafe fn sources(instructions: &[Instruction], operands: &[View]) -> SmallVec<[usize; 64]> {
    let mut sources: SmallVec<[usize; 64]> = SmallVec::new();
    for (index, &Instruction { op, dtype }) in instructions.iter().enumerate() {
        let is_computed = |x: &usize| !matches!(instructions[*x].op, ElementOp::Input(_));
        let same = match op {
            ElementOp::Cast(from) => (dtype == DType::F32
                || instructions[from].dtype == DType::Bool)
                .then(|| sources[from]),
            ElementOp::Select(holds, a, b) => fixed(&instructions[holds], operands)
                // SAFETY: the caller vouches for the input, which is a Boolean.
                .map(|flag| sources[if unsafe { *flag.at::<u8>(0) } != 0 { a } else { b }])
                .filter(is_computed),
            _ => None,
        };
        sources.push(same.unwrap_or(index));
    }
    sources
}

struct Linker<'a> {
    instructions: &'a [Instruction],
    operands: &'a [View<'a>],
    sources: SmallVec<[usize; 64]>,
    /// How often each instruction is read.
    reads: SmallVec<[u8; 64]>,
    links: Chain,
    /// For each instruction, the link after which its result is running or has been widened.
    made_by: SmallVec<[Option<usize>; 64]>,
    /// The instruction whose result is running.
    running: Option<usize>,
}

impl Linker<'_> {
    fn room(&self, index: usize) -> Slot {
        (self.operands.len() + index) as Slot
    }

    fn input(&self, index: usize) -> Option<&View<'_>> {
        let ElementOp::Input(input) = self.instructions[index].op else { return None };
        Some(&self.operands[input])
    }

    fn is_scalar(&self, index: usize, dtype: DType) -> bool {
        self.input(index).is_some_and(|x| x.dtype == dtype && x.strides() == [0])
    }

    /// The factors of a product with one number that only an addition reads, which then does both.
    fn scaled(&self, index: usize) -> Option<(usize, usize)> {
        let Instruction { op: ElementOp::Binary(Binary::Mul, a, b), dtype: DType::F32 } =
            self.instructions[index]
        else {
            return None;
        };
        let next =
            self.instructions[index + 1..].iter().find(|x| !matches!(x.op, ElementOp::Input(_)))?;
        let is_added =
            matches!(next.op, ElementOp::Binary(Binary::Add, x, y) if y == index && x != index);
        (is_added && self.reads[index] == 1 && self.is_scalar(b, DType::F32)).then_some((a, b))
    }

    /// Whether an instruction after `index` needs what is now in the memory of `output`.
    fn is_read_after(&self, index: usize, output: &View) -> bool {
        let is_overwritten = |read: usize| {
            self.input(self.sources[read]).is_some_and(|x| x.at::<u8>(0) == output.at(0))
        };
        let later = self.instructions.iter().enumerate().skip(index + 1);
        // A choice that has been made reads nothing.
        let later =
            later.filter(|&(at, x)| self.sources[at] == at || matches!(x.op, ElementOp::Cast(_)));
        later.flat_map(|(_, x)| x.op.operands()).any(is_overwritten)
    }

    /// Where the lanes of an instruction can be read as float32.
    fn slot(&mut self, index: usize) -> Slot {
        let (index, room) = (self.sources[index], self.room(self.sources[index]));
        let Instruction { op, dtype } = self.instructions[index];
        match (op, self.made_by[index]) {
            (ElementOp::Input(input), _) if dtype == DType::F32 => return input as Slot,
            (ElementOp::Input(input), None) => {
                self.made_by[index] = Some(self.links.len());
                self.push(None, Action::Widen(dtype), [input as Slot, room]);
            }
            (ElementOp::Input(_), Some(_)) => {}
            (_, link) => {
                // If the result goes to an output, it is read from there.
                let link = link.expect("operands come first");
                return *self.links[link].store.get_or_insert(room);
            }
        }
        room
    }

    fn push(&mut self, load: Option<Slot>, action: Action, [a, b]: [Slot; 2]) {
        self.links.push(Link { load, action, a, b, store: None });
    }

    fn is_running(&self, index: usize) -> bool {
        self.running == Some(self.sources[index])
    }

    /// Adds `action` on the result of the instruction `x`.
    fn act(&mut self, x: usize, action: Action, slots: [Slot; 2]) {
        let load = (!self.is_running(x)).then(|| self.slot(x));
        self.push(load, action, slots);
    }

    fn act_on_pair(&mut self, (x, a): (usize, usize), action: Action, reversed: Option<Action>) {
        let swaps = self.is_running(a) || (!self.is_running(x) && self.is_scalar(x, DType::F32));
        let (x, a, action) = reversed.filter(|_| swaps).map_or((x, a, action), |it| (a, x, it));
        let a = self.slot(a);
        self.act(x, action, [a; 2]);
    }

    /// # Safety
    /// As for [`chain_for`].
    unsafe fn add(&mut self, index: usize) -> Option<()> {
        let (Instruction { op, dtype }, room) = (self.instructions[index], [self.room(index); 2]);
        let is_single = |index: usize| {
            matches!(
                self.instructions[index].dtype,
                DType::F32 | DType::F16 | DType::BF16 | DType::Bool
            )
        };
        // A float holds any byte, so a chain can quantise and dequantise.
        let suits = |index: usize| {
            let is_byte = matches!(self.instructions[index].dtype, DType::U8 | DType::I8);
            is_single(index) || (is_byte && matches!(op, ElementOp::Cast(_)))
        };
        match op {
            ElementOp::Input(_) => return Some(()),
            ElementOp::Round(..) => {}
            _ if !op.operands().chain([index]).all(suits) => return None,
            _ if self.scaled(index).is_some() => return Some(()),
            _ if self.sources[index] != index => {
                // An input is widened here and now, before an output can overwrite it.
                self.input(self.sources[index]).is_some().then(|| self.slot(index));
                return Some(());
            }
            _ => {}
        }
        match op {
            ElementOp::Input(_) => {}
            ElementOp::Unary(Unary::Sqrt, x) => self.act(x, Action::Sqrt, room),
            ElementOp::Unary(function, x) => self.act(x, Action::Function(function), room),
            ElementOp::Binary(op, x, a) => self.binary(op, x, a)?,
            ElementOp::Compare(op, x, a) => {
                let is_symmetric = matches!(op, Compare::Equal | Compare::NotEqual);
                self.act_on_pair(
                    (x, a),
                    Action::Compare(op),
                    is_symmetric.then_some(Action::Compare(op)),
                );
            }
            ElementOp::Select(holds, a, b) => self.select(holds, a, b),
            ElementOp::Cast(x) if dtype == DType::Bool => {
                let zeros = self.room(self.instructions.len());
                self.act(x, Action::Compare(Compare::NotEqual), [zeros; 2]);
            }
            ElementOp::Cast(x) => self.act(x, Action::Narrow(dtype), room),
            ElementOp::Round(rounding, x, seed) => {
                let seed = seed.map(|seed| fixed(&self.instructions[seed], self.operands));
                let seed = seed.map_or(Some(None), |found| found.map(Some))?;
                // SAFETY: the caller vouches for the input, which is a uint64.
                let noise =
                    seed.zip(rounding.site).map(|(x, site)| Noise::new(unsafe { *x.at(0) }, site));
                self.act(x, Action::Round(dtype, rounding.overflow, noise), room);
            }
        }
        if dtype.is_narrow() && matches!(op, ElementOp::Unary(..) | ElementOp::Binary(..)) {
            self.push(None, Action::Narrow(dtype), room);
        }
        (self.made_by[index], self.running) = (Some(self.links.len() - 1), Some(index));
        Some(())
    }

    fn binary(&mut self, op: Binary, x: usize, a: usize) -> Option<()> {
        if let Some((a, b)) = self.scaled(a) {
            let slots = [self.slot(a), self.slot(b)];
            self.act(x, Action::AddScaled, slots);
            return Some(());
        }
        let (action, reversed) = match op {
            Binary::Add => (Action::Add, Some(Action::Add)),
            Binary::Sub => (Action::Sub, Some(Action::SubFrom)),
            Binary::Mul | Binary::And => (Action::Mul, Some(Action::Mul)),
            Binary::Div => (Action::Div, Some(Action::DivInto)),
            Binary::Max | Binary::Or => (Action::Max, None),
            Binary::Min => (Action::Min, None),
            _ => return None,
        };
        self.act_on_pair((x, a), action, reversed);
        Some(())
    }

    fn select(&mut self, holds: usize, a: usize, b: usize) {
        if let (ElementOp::Input(flag), true) =
            (self.instructions[holds].op, self.is_scalar(holds, DType::Bool))
        {
            let b = self.slot(b);
            self.act(a, Action::KeepAllIf, [b, flag as Slot]);
        } else if self.is_running(holds) {
            let slots = [self.slot(a), self.slot(b)];
            self.act(holds, Action::Choose, slots);
        } else {
            let slots = [self.slot(b), self.slot(holds)];
            self.act(a, Action::KeepIf, slots);
        }
    }

    fn output(&mut self, result: usize, output: Slot) {
        let dtype = self.operands[usize::from(output)].dtype;
        let is_latest = self.is_running(result)
            && self.made_by[self.sources[result]] == Some(self.links.len() - 1);
        if dtype != DType::F32 {
            let from = self.slot(result);
            return self.push(None, Action::Output(dtype), [from, output]);
        }
        if !is_latest || self.links[self.links.len() - 1].store.is_some() {
            self.act(result, Action::Nothing, [output; 2]);
            self.running = Some(self.sources[result]);
        }
        let last = self.links.len() - 1;
        self.links[last].store = Some(output);
    }
}
