//! Quantising a tensor by its own range, in two passes.

use std::slice;
use std::sync::atomic::{AtomicI32, AtomicU32, Ordering::Relaxed};

use tremula_base::ByteScale;

use crate::isa::with_isa;
use crate::{Context, View};

/// Threads share the elements in whole cache lines of bytes.
const LINE: usize = 64;

/// See [`Kernel::Quantise`](crate::Kernel::Quantise), whose contract this has.
pub(crate) unsafe fn quantise(context: Context, [x, bytes, step, zero]: [View; 4]) {
    let (count, target) = (x.layout.count(), context.target);
    // SAFETY: the caller vouches for the dense input.
    let elements = unsafe { slice::from_raw_parts(x.at::<f32>(0), count) };
    let part = |lines: std::ops::Range<usize>| lines.start * LINE..count.min(lines.end * LINE);

    // As unsigned integers, negative floats rank highest and by size. As signed ones, positive
    // floats do. Either way NaN ranks above infinity, and integers vectorise without ceremony.
    let (lowest, highest) = (AtomicU32::new((-0f32).to_bits()), AtomicI32::new(0));
    context.split(count.div_ceil(LINE), LINE / 8, |lines| {
        let bits = elements[part(lines)].iter().map(|x| x.to_bits());
        let widen = |(low, high): (u32, i32), x: u32| (low.max(x), high.max(x as i32));
        let (low, high) = with_isa!(target, |_isa| bits.clone().fold((0, 0), widen));
        lowest.fetch_max(low, Relaxed);
        highest.fetch_max(high, Relaxed);
    });
    let [low, high] = [lowest.into_inner(), highest.into_inner() as u32].map(f32::from_bits);
    let scale = ByteScale::spanning(low, high);

    context.split(count.div_ceil(LINE), LINE / 4, |lines| {
        let own = part(lines);
        // SAFETY: the caller vouches for the output, and this part is this task's alone.
        let to = unsafe { slice::from_raw_parts_mut(bytes.at(own.start as isize), own.len()) };
        let from = &elements[own];
        with_isa!(target, |_isa| for (byte, &x) in to.iter_mut().zip(from) {
            *byte = scale.byte(x);
        });
    });
    // SAFETY: the caller vouches for both outputs.
    unsafe { (*step.at(0), *zero.at(0)) = (scale.step, scale.zero) };
}
