//! The innermost loop of a product of bytes: a few rows times a few panels, summed exactly.

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;

use super::pack::{Header, LINE, PANEL_COLUMNS, QUAD, panel_size};
use crate::Target;
#[cfg(target_arch = "x86_64")]
use crate::isa::Choice;

pub(super) const TILE_ROWS: usize = 6;
pub(super) const TILE_PANELS: usize = 4;

type Lanes = [i32; PANEL_COLUMNS];

/// The sums of a tile, by row and panel.
pub(super) type Sums = [[Lanes; TILE_PANELS]; TILE_ROWS];

/// Rows of `k` bytes, and panels that lie one after another.
#[derive(Clone, Copy)]
pub(super) struct Tile {
    /// Those past `row_count` repeat the last.
    pub(super) rows: [*const u8; TILE_ROWS],
    pub(super) row_count: usize,
    pub(super) panels: *const u8,
    pub(super) panel_count: usize,
    pub(super) k: usize,
}

impl Tile {
    /// # Safety
    /// The tile must have that panel.
    #[inline(always)]
    pub(super) unsafe fn header(&self, panel: usize) -> Header {
        // SAFETY: a panel starts with its header.
        unsafe { self.panels.add(panel * panel_size(self.k)).cast::<Header>().read_unaligned() }
    }
}

/// A way to add, to each of 16 sums, the product of four unsigned bytes and a column of a line.
trait Dot {
    /// Either a line or its sums.
    type Vector: Copy;

    /// # Safety
    /// The CPU must have the instructions, and the line must be readable.
    unsafe fn add(sums: Self::Vector, quad: u32, line: *const u8) -> Self::Vector;
}

struct Plain;

impl Dot for Plain {
    type Vector = Lanes;

    #[inline(always)]
    unsafe fn add(mut sums: Lanes, quad: u32, line: *const u8) -> Lanes {
        // SAFETY: the caller vouches for the line.
        let columns = unsafe { line.cast::<[[i8; QUAD]; PANEL_COLUMNS]>().read() };
        for (sum, column) in sums.iter_mut().zip(columns) {
            let products = quad.to_le_bytes().into_iter().zip(column);
            *sum = sum.wrapping_add(products.map(|(a, b)| i32::from(a) * i32::from(b)).sum());
        }
        sums
    }
}

/// AVX2 adds pairs of products in 16 bits, with saturation. That is exact for magnitudes up to 64,
/// which models are often quantised to for this reason. Otherwise the top bit goes separately.
#[cfg(target_arch = "x86_64")]
struct Pairs<const IS_SMALL: bool>;

#[cfg(target_arch = "x86_64")]
impl<const IS_SMALL: bool> Dot for Pairs<IS_SMALL> {
    type Vector = [__m256i; 2];

    #[inline(always)]
    unsafe fn add(mut sums: [__m256i; 2], quad: u32, line: *const u8) -> [__m256i; 2] {
        // SAFETY: the caller vouches for the instructions and the line.
        unsafe {
            let (whole, top) = (_mm256_set1_epi32(quad as i32), _mm256_set1_epi8(i8::MIN));
            let parts = [_mm256_andnot_si256(top, whole), _mm256_and_si256(top, whole)];
            for (half, sum) in sums.iter_mut().enumerate() {
                let columns = _mm256_loadu_si256(line.cast::<__m256i>().add(half));
                for &part in if IS_SMALL { std::slice::from_ref(&whole) } else { &parts[..] } {
                    let pairs = _mm256_maddubs_epi16(part, columns);
                    *sum = _mm256_add_epi32(*sum, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
                }
            }
        }
        sums
    }
}

#[cfg(target_arch = "x86_64")]
struct Vnni;

#[cfg(target_arch = "x86_64")]
impl Dot for Vnni {
    type Vector = __m512i;

    #[inline(always)]
    unsafe fn add(sums: __m512i, quad: u32, line: *const u8) -> __m512i {
        // SAFETY: the caller vouches for the instructions and the line.
        unsafe {
            _mm512_dpbusd_epi32(
                sums,
                _mm512_set1_epi32(quad as i32),
                _mm512_loadu_si512(line.cast()),
            )
        }
    }
}

/// As with an instruction set, VNNI is used only once it has agreed with plain arithmetic.
#[cfg(target_arch = "x86_64")]
static HAS_VNNI: std::sync::LazyLock<bool> = std::sync::LazyLock::new(|| {
    // SAFETY: the instructions are there, and the tiles are readable.
    let multiply = |tile: &Tile, sums: &mut Sums| unsafe { with_vnni(tile, sums) };
    is_x86_feature_detected!("avx512vnni")
        && is_x86_feature_detected!("avx512bw")
        && is_exact(multiply)
});

/// Whether `multiply` gives what [`Plain`] does, on tiles of every size.
#[cfg(any(target_arch = "x86_64", test))]
fn is_exact(multiply: impl Fn(&Tile, &mut Sums)) -> bool {
    const K: usize = 11;
    let bytes: Vec<u8> = (0..TILE_PANELS * panel_size(K)).map(|at| (at * 151) as u8).collect();
    let rows = std::array::from_fn(|row| bytes[row * K..].as_ptr());
    (0..TILE_ROWS * TILE_PANELS).all(|size| {
        let (row_count, panel_count) = (1 + size % TILE_ROWS, 1 + size / TILE_ROWS);
        let tile = Tile { rows, row_count, panels: bytes.as_ptr(), panel_count, k: K };
        let (mut found, mut expected) = <(Sums, Sums)>::default();
        multiply(&tile, &mut found);
        // SAFETY: the rows and the panels lie in `bytes`.
        unsafe { in_parts::<Plain, 1, 1>(&tile, &mut expected) };
        (0..row_count).all(|row| found[row][..panel_count] == expected[row][..panel_count])
    })
}

/// Fills the tile's part of `sums`.
///
/// # Safety
/// The rows and the panels must be readable.
pub(super) unsafe fn multiply(target: Target, tile: &Tile, sums: &mut Sums) {
    // SAFETY: the contract is the same, and the target proves the instructions that are not detected.
    unsafe {
        match target.0 {
            #[cfg(target_arch = "x86_64")]
            Choice::Avx512(_) if *HAS_VNNI => with_vnni(tile, sums),
            #[cfg(target_arch = "x86_64")]
            Choice::Avx512(_) | Choice::Avx2(_) => with_avx2(tile, sums),
            _ => in_parts::<Plain, 2, 1>(tile, sums),
        }
    }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512f,avx512bw,avx512vnni")]
unsafe fn with_vnni(tile: &Tile, sums: &mut Sums) {
    // SAFETY: the contract is that of `multiply`.
    unsafe { in_32_registers::<Vnni>(tile, sums) }
}

#[cfg(any(target_arch = "x86_64", test))]
#[inline(always)]
unsafe fn in_32_registers<D: Dot>(tile: &Tile, sums: &mut Sums) {
    // SAFETY: the contract is that of `multiply`.
    unsafe {
        match (tile.row_count, tile.panel_count) {
            (..=2, TILE_PANELS) => in_parts::<D, 2, TILE_PANELS>(tile, sums),
            (_, TILE_PANELS) => in_parts::<D, TILE_ROWS, TILE_PANELS>(tile, sums),
            _ => in_parts::<D, TILE_ROWS, 1>(tile, sums),
        }
    }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
unsafe fn with_avx2(tile: &Tile, sums: &mut Sums) {
    // SAFETY: the contract is that of `multiply`.
    unsafe {
        let peaks = (0..tile.panel_count).flat_map(|panel| tile.header(panel).peaks);
        match (peaks.fold(0, i32::max) <= 64, tile.row_count) {
            (true, 1) => in_parts::<Pairs<true>, 1, 1>(tile, sums),
            (true, _) => in_parts::<Pairs<true>, 3, 1>(tile, sums),
            (false, 1) => in_parts::<Pairs<false>, 1, 1>(tile, sums),
            (false, _) => in_parts::<Pairs<false>, 3, 1>(tile, sums),
        }
    }
}

/// Goes through the tile in parts whose sums fit the registers. `PANELS` must divide its count.
#[inline(always)]
unsafe fn in_parts<D: Dot, const ROWS: usize, const PANELS: usize>(tile: &Tile, sums: &mut Sums) {
    for panel in (0..tile.panel_count).step_by(PANELS) {
        for row in (0..tile.row_count).step_by(ROWS) {
            // SAFETY: the caller vouches for the tile, and a vector is 16 sums of any bits.
            unsafe {
                let part = part::<D, ROWS, PANELS>(tile, row, panel);
                for (to, from) in sums[row..].iter_mut().zip(part) {
                    to[panel..].as_mut_ptr().cast::<[D::Vector; PANELS]>().write_unaligned(from);
                }
            }
        }
    }
}

#[inline(always)]
unsafe fn part<D: Dot, const ROWS: usize, const PANELS: usize>(
    tile: &Tile,
    first_row: usize,
    first_panel: usize,
) -> [[D::Vector; PANELS]; ROWS] {
    let (stride, whole, rest) = (panel_size(tile.k), tile.k / QUAD, tile.k % QUAD);
    let rows: [*const u8; ROWS] = std::array::from_fn(|row| tile.rows[first_row + row]);
    // SAFETY: no more than `k` bytes of a row are read, and each panel has a line for each quad.
    // Zero bits are a valid vector.
    unsafe {
        let lines = tile.panels.add(first_panel * stride + size_of::<Header>());
        let mut sums = [[std::mem::zeroed::<D::Vector>(); PANELS]; ROWS];
        macro_rules! step {
            ($index:expr, |$row:ident| $quad:expr) => {
                for (sums, &$row) in sums.iter_mut().zip(&rows) {
                    let quad = $quad;
                    for (panel, sum) in sums.iter_mut().enumerate() {
                        *sum = D::add(*sum, quad, lines.add(panel * stride + $index * LINE));
                    }
                }
            };
        }
        for index in 0..whole {
            step!(index, |row| row.cast::<u32>().add(index).read_unaligned());
        }
        if rest > 0 {
            step!(whole, |row| last_bytes(row.add(whole * QUAD), rest));
        }
        sums
    }
}

/// One to three bytes, and zeros. They must be readable.
#[inline(always)]
unsafe fn last_bytes(from: *const u8, count: usize) -> u32 {
    // SAFETY: the caller vouches for that many.
    let byte = |at: usize| if at < count { unsafe { *from.add(at) } } else { 0 };
    u32::from_le_bytes([byte(0), byte(1), byte(2), 0])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_parts_that_vnni_takes_cover_every_tile() {
        // SAFETY: `is_exact` gives readable tiles.
        assert!(is_exact(|tile, sums| unsafe { in_32_registers::<Plain>(tile, sums) }));
        assert!(!is_exact(|_, _| {}));
    }
}
