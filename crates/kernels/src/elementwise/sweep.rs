//! Running a [chain](super::chain) along the rows of a block.

use std::cell::Cell;
use std::slice;

use smallvec::SmallVec;
use tremula_base::{Compare, DType, Scalar, bf16};

use super::chain::{Action, Chain, Link, Slot};
use super::evaluator::Block;
use super::lanes;
use crate::View;
use crate::isa::{Isa, LINE_FLOATS, MAX_LANES, Several, Vectors};
use crate::math::apply_in_place;
use crate::rounding::round_run;
use crate::scratch::{Area, with_scratch};

/// The most vectors that go through a chain together: half of the registers of AVX2.
const VECTORS: usize = 8;

/// The elements in the room for one instruction's result.
const ROOM: usize = VECTORS * MAX_LANES;

/// How many bytes ahead the operands are prefetched. Reading several by turns defeats the
/// processor's own prefetching.
const AHEAD: isize = 2048;

/// Where a slot's elements are in the current row.
#[derive(Clone, Copy)]
struct Place {
    start: *mut u8,
    /// The bytes from one column to the next. Room is used again for each few columns.
    step: u32,
    is_scalar: bool,
}

/// One thread's run of a chain.
pub(super) struct Sweep<'a> {
    chain: &'a Chain,
    operands: &'a [View<'a>],
    index_strides: &'a [isize],
    places: [Place; Slot::MAX as usize + 1],
    /// The inputs that are not broadcast, and how many bytes ahead each is prefetched.
    streams: SmallVec<[(Slot, isize); 8]>,
    /// The logical index of the row's first element, and the step to the next.
    indices: (u32, u32),
}

thread_local!(static ROOMS: Cell<Area> = Cell::default());

impl<'a> Sweep<'a> {
    /// Calls `work` with a sweep of the chain of `program`.
    pub(super) fn with(
        chain: &'a Chain,
        program: &'a super::ElementProgram,
        operands: &'a [View<'a>],
        work: impl FnOnce(&mut Self),
    ) {
        with_scratch(&ROOMS, |area| {
            let rooms = area.take::<f32>((program.instructions.len() + 1) * ROOM);
            rooms[program.instructions.len() * ROOM..].fill(0.0);
            let nowhere = Place { start: std::ptr::null_mut(), step: 0, is_scalar: false };
            let mut places = [nowhere; Slot::MAX as usize + 1];
            for (place, operand) in places.iter_mut().zip(operands) {
                let is_scalar = operand.strides() == [0];
                let step = if is_scalar { 0 } else { operand.dtype.size() as u32 };
                *place = Place { step, is_scalar, ..nowhere };
            }
            for (place, room) in places[operands.len()..].iter_mut().zip(rooms.chunks_mut(ROOM)) {
                place.start = room.as_mut_ptr().cast();
            }
            let inputs = operands[..program.input_count()].iter().zip(0..);
            let is_stream = |x: &View| x.layout.distinct_count() == x.layout.count();
            let streams =
                inputs.filter(|(x, _)| is_stream(x)).map(|(_, slot)| (slot, AHEAD)).collect();
            let index_strides = &program.index_strides;
            work(&mut Self { chain, operands, index_strides, places, streams, indices: (0, 0) });
        });
    }

    /// Computes as many columns of `block` as fill whole vectors, and gives their number.
    ///
    /// # Safety
    /// The block must lie in the operands, which must keep the contract of the kernel.
    #[inline(always)]
    pub(super) unsafe fn run<I: Isa>(&mut self, isa: I, block: &Block) -> usize {
        for (place, operand) in self.places.iter_mut().zip(self.operands) {
            place.start = operand.at(block.offset_in(operand));
        }
        for (slot, ahead) in self.streams.iter_mut().filter(|_| block.rows > 1) {
            let operand = &self.operands[usize::from(*slot)];
            let [row, _] = operand.strides();
            let is_dense = row == block.columns as isize;
            *ahead = if is_dense { AHEAD } else { 2 * row * operand.dtype.size() as isize };
        }
        let (first, [down, across]) = block.indices(self.index_strides);
        self.indices = (first, across);
        let mut column = 0;
        for _ in 0..block.rows {
            column = 0;
            // SAFETY: the caller vouches for the block, and each call stays within its columns.
            unsafe {
                self.run_row(Several::<I, VECTORS>(isa), &mut column, block.columns);
                self.run_row(Several::<I, { VECTORS / 2 }>(isa), &mut column, block.columns);
                self.run_row(Several::<I, 1>(isa), &mut column, block.columns);
            }
            for (place, operand) in self.places.iter_mut().zip(self.operands) {
                let bytes = operand.strides::<2>()[0] * operand.dtype.size() as isize;
                place.start = place.start.wrapping_offset(bytes);
            }
            self.indices.0 = self.indices.0.wrapping_add(down);
        }
        column
    }

    /// Advances `column` towards `end`, `N` vectors at a time.
    #[inline(always)]
    unsafe fn run_row<I: Isa, const N: usize>(
        &self,
        isa: Several<I, N>,
        column: &mut usize,
        end: usize,
    ) {
        let (len, start) = (Several::<I, N>::LEN, *column);
        if start + len > end {
            return;
        }
        *column = end - (end - start) % len;
        isa.0.enter(
            #[inline(always)]
            || {
                let (len, links) = (Several::<I, N>::LEN, &self.chain[..]);
                for column in (0..(end - start) / len).map(|part| start + part * len) {
                    let at = Cursor { isa, sweep: self, column };
                    self.streams.iter().for_each(|&stream| at.prefetch(stream));
                    let mut running = isa.splat(0.0);
                    for link in links {
                        // SAFETY: these columns lie in the row, and each room holds them.
                        running = unsafe { at.follow(link, running) };
                    }
                }
            },
        );
    }
}

/// `N` vectors of the current row.
#[derive(Clone, Copy)]
struct Cursor<'a, I, const N: usize> {
    isa: Several<I, N>,
    sweep: &'a Sweep<'a>,
    column: usize,
}

impl<I: Isa, const N: usize> Cursor<'_, I, N> {
    const LEN: usize = Several::<I, N>::LEN;

    #[inline(always)]
    fn address<T>(self, slot: Slot) -> *mut T {
        let place = &self.sweep.places[usize::from(slot)];
        place.start.wrapping_add(self.column * place.step as usize).cast()
    }

    #[inline(always)]
    fn prefetch(self, (slot, ahead): (Slot, isize)) {
        let start = self.address::<u8>(slot).wrapping_offset(ahead).cast::<f32>();
        for line in 0..const { Self::LEN.div_ceil(LINE_FLOATS) } {
            self.isa.0.prefetch(start.wrapping_add(line * LINE_FLOATS));
        }
    }

    /// `function` of the vectors of a float32 slot.
    #[inline(always)]
    unsafe fn with(
        self,
        slot: Slot,
        function: impl FnOnce(Vectors<I, N>) -> Vectors<I, N>,
    ) -> Vectors<I, N> {
        // SAFETY: the slot holds one number or all the vectors.
        unsafe {
            match self.sweep.places[usize::from(slot)].is_scalar {
                true => function(self.isa.splat(*self.address(slot))),
                false => function(self.isa.read(self.address(slot))),
            }
        }
    }

    /// One vector of a float32 slot at a time, which leaves registers free for other operands.
    #[inline(always)]
    unsafe fn vector(self, slot: Slot, index: usize) -> I::Vector {
        let (isa, start) = (self.isa.0, self.address::<f32>(slot));
        // SAFETY: as above.
        unsafe {
            match self.sweep.places[usize::from(slot)].is_scalar {
                true => isa.splat(*start),
                false => isa.read(start.add(index * I::LANES)),
            }
        }
    }

    /// The running vectors after `link`, whose slots must be valid here.
    #[inline(always)]
    unsafe fn follow(self, link: &Link, mut x: Vectors<I, N>) -> Vectors<I, N> {
        let (isa, zero, one) = (self.isa, self.isa.splat(0.0), self.isa.splat(1.0));
        macro_rules! with {
            ($slot:expr, |$a:ident| $result:expr) => {
                self.with(
                    $slot,
                    #[inline(always)]
                    |$a| $result,
                )
            };
        }
        macro_rules! each_vector {
            (|$x:ident, $a:ident, $b:ident| $result:expr) => {{
                for (index, vector) in x.iter_mut().enumerate() {
                    let ($x, $a, $b) =
                        (*vector, self.vector(link.a, index), self.vector(link.b, index));
                    *vector = $result;
                }
                x
            }};
        }
        // SAFETY: the caller vouches for the slots.
        unsafe {
            if let Some(slot) = link.load {
                x = with!(slot, |a| a);
            }
            x = match link.action {
                Action::Nothing => x,
                Action::Add => with!(link.a, |a| isa.add(x, a)),
                Action::Sub => with!(link.a, |a| isa.sub(x, a)),
                Action::SubFrom => with!(link.a, |a| isa.sub(a, x)),
                Action::Mul => with!(link.a, |a| isa.mul(x, a)),
                Action::Div => with!(link.a, |a| isa.div(x, a)),
                Action::DivInto => with!(link.a, |a| isa.div(a, x)),
                Action::Max => with!(link.a, |a| isa.nan_or(x, isa.max(x, a))),
                Action::Min => with!(link.a, |a| isa.nan_or(x, isa.min(x, a))),
                Action::AddScaled => {
                    let factor = isa.splat(*self.address(link.b));
                    with!(link.a, |a| isa.add(x, isa.mul(a, factor)))
                }
                Action::Compare(Compare::Less) => with!(link.a, |a| isa.if_less(x, a, (one, zero))),
                Action::Compare(Compare::Equal) => {
                    with!(link.a, |a| isa.if_equal(x, a, (one, zero)))
                }
                Action::Compare(Compare::NotEqual) => {
                    with!(link.a, |a| isa.if_equal(x, a, (zero, one)))
                }
                Action::Compare(Compare::LessOrEqual) => {
                    with!(link.a, |a| isa.if_less(x, a, (one, isa.if_equal(x, a, (one, zero)))))
                }
                Action::KeepIf => each_vector!(|x, a, b| isa.0.if_less(zero[0], b, (x, a))),
                Action::KeepAllIf if *self.address::<u8>(link.b) != 0 => x,
                Action::KeepAllIf => with!(link.a, |a| a),
                Action::Choose => each_vector!(|x, a, b| isa.0.if_less(zero[0], x, (a, b))),
                Action::Sqrt => isa.sqrt(x),
                Action::Function(function) => self.in_room(
                    link.a,
                    x,
                    #[inline(always)]
                    |room| apply_in_place(isa.0, function, room),
                ),
                Action::Narrow(dtype) => self.in_room(
                    link.a,
                    x,
                    #[inline(always)]
                    |room| lanes::round_singles::<I, ROOM>(isa.0, dtype, room),
                ),
                Action::Round(dtype, overflow, noise) => {
                    let (first, step) = self.sweep.indices;
                    let indices = (first.wrapping_add(step.wrapping_mul(self.column as u32)), step);
                    self.in_room(
                        link.a,
                        x,
                        #[inline(always)]
                        |room| round_run(room, (dtype, overflow), noise, indices),
                    )
                }
                Action::Widen(dtype) => {
                    self.widen(dtype, link);
                    x
                }
                Action::Output(dtype) => {
                    self.output(dtype, link);
                    x
                }
            };
            if let Some(slot) = link.store {
                isa.write(self.address(slot), x);
            }
        }
        x
    }

    /// `x` after `work` has changed it in the room `slot`.
    #[inline(always)]
    unsafe fn in_room(
        self,
        slot: Slot,
        x: Vectors<I, N>,
        work: impl FnOnce(&mut [f32]),
    ) -> Vectors<I, N> {
        let room = self.address(slot);
        // SAFETY: the room holds the vectors, and nothing else uses it.
        unsafe {
            self.isa.write(room, x);
            work(slice::from_raw_parts_mut(room, Self::LEN));
            self.isa.read(room)
        }
    }

    #[inline(always)]
    unsafe fn widen(self, dtype: DType, link: &Link) {
        // SAFETY: the operand has one element or all, and the room has all.
        unsafe {
            let to = slice::from_raw_parts_mut(self.address::<f32>(link.b), Self::LEN);
            let from = self.address::<u8>(link.a);
            match dtype {
                _ if self.sweep.places[usize::from(link.a)].is_scalar => {
                    let number = Scalar::read(dtype, slice::from_raw_parts(from, dtype.size()));
                    to.fill(number.to_f64() as f32);
                }
                DType::F16 => {
                    self.isa.0.widen_halves(slice::from_raw_parts(from.cast(), Self::LEN), to)
                }
                DType::BF16 => {
                    lanes::each(slice::from_raw_parts(from.cast(), Self::LEN), to, bf16::to_f32)
                }
                DType::U8 => lanes::each(slice::from_raw_parts(from, Self::LEN), to, f32::from),
                DType::I8 => {
                    lanes::each(slice::from_raw_parts(from.cast::<i8>(), Self::LEN), to, f32::from)
                }
                _ => {
                    lanes::each(slice::from_raw_parts(from, Self::LEN), to, |x| f32::from(x.min(1)))
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn output(self, dtype: DType, link: &Link) {
        // SAFETY: a result that is not float32 is in a room, and the operand has all the elements.
        unsafe {
            let from = slice::from_raw_parts(self.address::<f32>(link.a), Self::LEN);
            let to = self.address::<u8>(link.b);
            match dtype {
                DType::F16 => {
                    self.isa.0.narrow_halves(from, slice::from_raw_parts_mut(to.cast(), Self::LEN))
                }
                DType::BF16 => lanes::each(
                    from,
                    slice::from_raw_parts_mut(to.cast(), Self::LEN),
                    bf16::from_f32,
                ),
                _ => lanes::each(from, slice::from_raw_parts_mut(to, Self::LEN), lanes::low_byte),
            }
        }
    }
}
