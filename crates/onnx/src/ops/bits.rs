//! Codes of a few bits, packed into words with the low bits first.

use tremula_ir::{Binary, DType, Error, Expr, Result, ensure};

use super::util::{merged, product, resized, select, stack, to_size, unsqueezed};
use super::{Operator, op};
use crate::node::Node;

pub(super) const OPERATORS: &[Operator] = &[
    op("Pack", 29, 1, pack).with("axis bits group_size output_type=2|12 radix"),
    op("Unpack", 29, 2, unpack).with("axis bits group_size radix"),
];

/// `x` with its last axis, which is a multiple of `size`, cut into runs of that size.
pub(super) fn in_runs(x: Expr<'_>, size: usize) -> Result<Expr<'_>> {
    let (mut shape, last) = (x.shape(), x.rank() - 1);
    shape[last] /= size;
    shape.push(size);
    x.reshape(&shape)
}

/// The fields of `bits` bits in the low `width` bits of each word of the last axis.
///
/// A run of `run` words gives their lowest fields, then their next ones, and so on. Nothing here
/// grows by a broadcast or is gathered, so the compiler unpacks a constant ahead of time.
pub(super) fn fields(words: Expr<'_>, [width, bits]: [usize; 2], run: usize) -> Result<Expr<'_>> {
    if bits == width {
        return Ok(words);
    }
    let (runs, last) = (in_runs(words, run)?, words.rank() - 1);
    let field = |shift: usize| {
        let shifted =
            if shift == 0 { runs } else { runs.binary(Binary::ShiftRight, shift as i64)? };
        shifted.binary(Binary::And, (1i64 << bits) - 1)
    };
    let planes = (0..width).step_by(bits).map(field).collect::<Result<Vec<_>>>()?;
    merged(stack(&planes, last + 1)?, last, last + 2)
}

/// The numbers whose `count` digits in `radix`, lowest first, lie along the last axis.
pub(super) fn from_digits(digits: Expr<'_>, radix: i64, count: usize) -> Result<Expr<'_>> {
    let runs = in_runs(digits, count)?;
    let digit = |index| select(runs, digits.rank(), index);
    (0..count - 1).rev().try_fold(digit(count - 1)?, |high, index| (high * radix)? + digit(index))
}

/// The float32 entries of `table` at `codes`. A gather would be left for every run.
pub(super) fn looked_up<'p>(
    codes: Expr<'p>,
    table: &[impl Copy + Into<f64>; 16],
) -> Result<Expr<'p>> {
    let entry = |code: usize| codes.builder().scalar(DType::F32, table[code].into());
    (1..16)
        .try_fold(entry(0)?, |rest, code| entry(code)?.where_else(codes.equal(code as i64)?, rest))
}

/// The bits of the last axis, which holds words of `from` bits, as `count` words of `to` bits.
fn regrouped(
    words: Expr<'_>,
    [from, to]: [usize; 2],
    count: usize,
    dtype: DType,
) -> Result<Expr<'_>> {
    let divides_both = |unit: &usize| from.is_multiple_of(*unit) && to.is_multiple_of(*unit);
    let unit = (1..=to).rev().find(divides_both).unwrap_or(1);
    let units = fields(words, [from, unit], 1)?;
    let units = resized(units, words.rank() - 1, product([count, to / unit]))?;
    from_digits(units.cast(dtype)?, 1 << unit, to / unit)
}

/// How codes are stored: each `group` of them as the digits of a number of `width` bits.
struct Coding {
    radix: i64,
    group: usize,
    width: usize,
}

impl Coding {
    fn of(node: Node<'_>) -> Result<Self> {
        let (radix, group) = match (node.int("bits")?, node.int("radix")?, node.int("group_size")?)
        {
            (Some(bits @ 1..=8), None, None) => (1 << bits, 1),
            (None, Some(radix @ 2..=256), Some(group @ 1..=62)) => (radix, group as u32),
            _ => {
                let needs = "either bits from 1 to 8, or a radix from 2 to 256 and a group_size";
                return Err(Error::invalid(format!("it needs {needs}")));
            }
        };
        let too_large = || Error::invalid(format!("{group} digits in base {radix} exceed 63 bits"));
        let numbers = i64::checked_pow(radix, group).ok_or_else(too_large)?;
        Ok(Self { radix, group: group as usize, width: (numbers - 1).ilog2() as usize + 1 })
    }

    /// The type that holds a group's number.
    fn dtype(&self) -> DType {
        if self.width <= 8 { DType::U8 } else { DType::I64 }
    }

    fn words_for(&self, codes: usize, word: DType) -> usize {
        product([codes.div_ceil(self.group), self.width]).div_ceil(8 * word.size())
    }
}

fn pack(node: Node<'_>) -> Result<Expr<'_>> {
    let (x, coding) = (node.input(0)?, Coding::of(node)?);
    ensure!(x.dtype() == DType::U8, "the codes should be uint8, not {}", x.ty());
    let (axis, word) = (node.axis(-1, x.rank())?, node.dtype("output_type")?.unwrap_or(DType::U8));
    let (count, last) = (x.shape()[axis], x.rank() - 1);
    let digits = resized(x.move_axis(axis, last)?, last, count.next_multiple_of(coding.group))?;
    let numbers = from_digits(digits.cast(coding.dtype())?, coding.radix, coding.group)?;
    let widths = [coding.width, 8 * word.size()];
    regrouped(numbers, widths, coding.words_for(count, word), word)?.move_axis(last, axis)
}

fn unpack(node: Node<'_>) -> Result<Expr<'_>> {
    let (x, coding) = (node.input(0)?, Coding::of(node)?);
    let (axis, count) = (node.axis(-1, x.rank())?, to_size(node.known_scalar(1)?.to_i64())?);
    let is_packed = matches!(x.dtype(), DType::U8 | DType::U32)
        && x.shape()[axis] == coding.words_for(count, x.dtype());
    ensure!(is_packed, "axis {axis} of {} does not hold {count} packed codes", x.ty());
    let (last, widths) = (x.rank() - 1, [8 * x.dtype().size(), coding.width]);
    let groups = count.div_ceil(coding.group);
    let mut codes = regrouped(x.move_axis(axis, last)?, widths, groups, coding.dtype())?;
    if coding.group > 1 {
        let places: Vec<_> = (0..coding.group as u32).map(|n| coding.radix.pow(n)).collect();
        let places = node.builder().vector(&places)?.cast(codes.dtype())?;
        let digits = (unsqueezed(codes, last + 1)? / places)?.binary(Binary::Rem, coding.radix)?;
        codes = merged(digits, last, last + 1)?;
    }
    resized(codes.cast(DType::U8)?, last, count)?.move_axis(last, axis)
}
