//! Changes to numbers, words and lines.

use std::ops::Range;

use fastrand::Rng;
use prost::encoding::encode_varint;

/// A number near `old`, a small one, or one at the edge of a type.
pub fn number_after(old: i64, rng: &mut Rng) -> i64 {
    match rng.u8(..8) {
        0 | 1 => old.wrapping_add(rng.i64(-2..=2)),
        2..=4 => rng.i64(-3..=8),
        5 => rng.i64(0..30),
        _ => {
            let edge = 1i64 << rng.choice([7, 8, 16, 20, 24, 31, 32, 40, 45, 62, 63]).unwrap_or(0);
            edge.wrapping_add(rng.i64(-1..=1)).wrapping_mul(if rng.u8(..4) == 0 { -1 } else { 1 })
        }
    }
}

/// Where the runs of bytes that are `wanted` lie.
fn runs(data: &[u8], wanted: fn(&u8) -> bool) -> Vec<Range<usize>> {
    let runs = data.chunk_by(|a, b| wanted(a) == wanted(b)).filter(|run| wanted(&run[0]));
    let start = |run: &[u8]| run.as_ptr().addr() - data.as_ptr().addr();
    runs.map(|run| start(run)..start(run) + run.len()).collect()
}

fn replaced(data: &[u8], part: Range<usize>, new: &[u8]) -> Vec<u8> {
    [&data[..part.start], new, &data[part.end..]].concat()
}

/// Changes a decimal number, or puts one word or line in the place of another.
pub fn text(data: &[u8], rng: &mut Rng) -> Option<Vec<u8>> {
    if rng.u8(..3) > 0 {
        let part = rng.choice(runs(data, u8::is_ascii_digit))?;
        let old = str::from_utf8(&data[part.clone()]).ok()?.parse().unwrap_or(0);
        return Some(replaced(data, part, (number_after(old, rng) as u64).to_string().as_bytes()));
    }
    let kinds: [fn(&u8) -> bool; 3] =
        [u8::is_ascii_alphanumeric, |x| !x.is_ascii_whitespace(), |&x| x != b'\n'];
    let parts = runs(data, rng.choice(kinds)?);
    let (old, new) = (rng.choice(&parts)?.clone(), rng.choice(&parts)?.clone());
    Some(replaced(data, old, if rng.u8(..4) == 0 { &[] } else { &data[new] }))
}

/// Takes any byte for a variable-length integer, and changes that.
pub fn varint(data: &[u8], rng: &mut Rng) -> Option<Vec<u8>> {
    let (at, mut new) = (rng.choice(0..data.len())?, Vec::new());
    encode_varint(number_after(data[at].into(), rng) as u64, &mut new);
    Some(replaced(data, at..at + 1, &new))
}
