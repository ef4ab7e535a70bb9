//! The generations of the IPU.

use std::str::FromStr;

use serde::Serialize;
use tremula_ir::{Error, Result};

/// The worker threads of a tile, which take turns.
pub(crate) const WORKERS: u64 = 6;
/// What one tile receives in a cycle. It is not confirmed.
pub(crate) const EXCHANGE_BYTES_PER_CYCLE: f64 = 4.0;
/// A sync of all tiles, and the start of their workers. It is not confirmed.
pub(crate) const SYNC_CYCLES: u64 = 300;
/// Two links of 128 Gibit/s at 85% efficiency, as between neighbours in a ladder.
const LINK_BYTES_PER_SECOND: f64 = 2.0 * 0.85 * (16u64 << 30) as f64;
/// 100 Gbit/s, to the host and to streaming memory alike. It is not confirmed.
const HOST_BYTES_PER_SECOND: f64 = 12.5e9;
/// A linear mapping gives a tile at least this much of a tensor, in whole vectors.
const LEAST_TILE_BYTES: u64 = 128;
const VECTOR_BYTES: u64 = 8;

/// A generation of the IPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize)]
pub enum Chip {
    /// The first, `ipu1`.
    Mk1,
    /// The second, `ipu2`.
    #[default]
    Mk2,
    /// The second at a higher clock.
    Bow,
    /// The PCIe card, `ipu21`.
    C600,
}

impl Chip {
    /// What it is called in a report.
    pub fn name(self) -> &'static str {
        match self {
            Self::Mk1 => "Mk1",
            Self::Mk2 => "Mk2",
            Self::Bow => "Bow",
            Self::C600 => "C600",
        }
    }

    /// The whole chip.
    pub fn machine(self) -> Machine {
        let (tiles, kib, clock_hertz) = match self {
            Self::Mk1 => (1216, 256, 1.6e9),
            Self::Mk2 => (1472, 624, 1.33e9),
            Self::Bow => (1472, 624, 1.85e9),
            Self::C600 => (1472, 624, 1.5e9),
        };
        let name = self.name().to_owned();
        Machine { chip: self, name, tiles, io_tiles: 0, tile_bytes: kib << 10, clock_hertz }
    }
}

impl FromStr for Chip {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match &*name.trim().to_ascii_lowercase() {
            "mk1" | "ipu1" => Ok(Self::Mk1),
            "mk2" | "ipu2" => Ok(Self::Mk2),
            "bow" => Ok(Self::Bow),
            "c600" | "ipu21" => Ok(Self::C600),
            _ => Err(Error::input(format!("there is no IPU called {name:?}"))
                .hint("choose mk1 (ipu1), mk2 (ipu2), bow or c600 (ipu21)")),
        }
    }
}

/// One IPU.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Machine {
    /// Its generation.
    pub chip: Chip,
    /// The name of that.
    pub name: String,
    /// Its tiles.
    pub tiles: usize,
    /// How many of them only move data.
    pub io_tiles: usize,
    /// The memory of each.
    pub tile_bytes: u64,
    /// Its clock.
    pub clock_hertz: f64,
}

/// What a tile's matrix unit holds at a time, and how fast rows pass through it.
#[derive(Clone, Copy)]
pub(crate) struct MatrixUnit {
    pub inputs: u64,
    pub outputs: u64,
    pub cycles_per_row: u64,
}

impl Machine {
    pub(crate) fn compute_tiles(&self) -> u64 {
        (self.tiles - self.io_tiles) as u64
    }

    /// Where the interleaved memory starts, in which the matrix unit's partial sums must lie.
    pub(crate) fn upper_memory_start(&self) -> u64 {
        if self.chip == Chip::Mk1 { 128 << 10 } else { 208 << 10 }
    }

    /// The size of the narrowest float that the matrix unit takes.
    pub(crate) fn least_element_bytes(&self) -> u64 {
        if self.chip == Chip::C600 { 1 } else { 2 }
    }

    /// The unit for elements and partial sums of these sizes. From Mk2 on it is twice as wide,
    /// unless float16 is summed in float32.
    pub(crate) fn matrix_unit(&self, element_bytes: u64, partial_bytes: u64) -> MatrixUnit {
        let is_wide = self.chip != Chip::Mk1 && partial_bytes <= element_bytes.max(2);
        let (inputs, cycles_per_row) = (32 / element_bytes, 2 * element_bytes.max(2));
        MatrixUnit { inputs, outputs: if is_wide { 16 } else { 8 }, cycles_per_row }
    }

    /// What each tile that has a part of a linearly mapped tensor holds of it.
    pub(crate) fn share_of(&self, bytes: u64) -> u64 {
        let even = bytes.div_ceil(self.compute_tiles()).next_multiple_of(VECTOR_BYTES);
        even.max(LEAST_TILE_BYTES).min(bytes)
    }

    /// How many tiles have a part of such a tensor.
    pub(crate) fn tiles_for(&self, bytes: u64) -> u64 {
        bytes.div_ceil(self.share_of(bytes).max(1))
    }

    pub(crate) fn link_cycles(&self, bytes: u64) -> u64 {
        (bytes as f64 / LINK_BYTES_PER_SECOND * self.clock_hertz).ceil() as u64
    }

    pub(crate) fn host_cycles(&self, bytes: u64) -> u64 {
        (bytes as f64 / HOST_BYTES_PER_SECOND * self.clock_hertz).ceil() as u64
    }
}
