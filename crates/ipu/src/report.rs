//! An estimate, as plain data.

use serde::Serialize;

use crate::Machine;

/// What one run of a program would cost on the IPUs of one replica. No figure is a measurement.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Estimate {
    /// Each of the IPUs.
    pub machine: Machine,
    /// The number of replicas, each of which needs the same.
    pub replicas: usize,
    /// The settings that were assumed, as names and values.
    pub assumptions: Vec<(String, String)>,
    /// The memory and the work of each IPU.
    pub ipus: Vec<Ipu>,
    /// The bytes in streaming memory: off-chip variables and remote buffers.
    pub off_chip_bytes: u64,
    /// The cycles from the start of a run to its end. Stages that overlap count once.
    pub cycles: Cycles,
    /// The places in the user's model, in the order in which they first run.
    pub layers: Vec<Layer>,
    /// How far each kind of figure can be trusted. Show these wherever figures are shown.
    pub accuracy: Vec<Accuracy>,
    /// If an IPU is too small, what would help, with the greatest saving first.
    pub remedies: Vec<Remedy>,
    /// What else might help, though it could not be planned.
    pub advice: Option<String>,
}

impl Estimate {
    /// The bytes of the fullest tile of any IPU.
    pub fn fullest_tile_bytes(&self) -> u64 {
        self.ipus.iter().map(|ipu| ipu.fullest_tile_bytes).max().unwrap_or(0)
    }

    /// Whether every tile has room.
    pub fn fits(&self) -> bool {
        self.fullest_tile_bytes() <= self.machine.tile_bytes
    }

    /// The time of a run at the machine's clock.
    pub fn seconds(&self) -> f64 {
        self.cycles.total() as f64 / self.machine.clock_hertz
    }
}

/// The memory and the work of one IPU.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Ipu {
    /// What is held for the whole run, over all tiles.
    pub always_live_bytes: u64,
    /// The always-live bytes and each tile's own peak of the rest, over all tiles.
    pub peak_bytes: u64,
    /// The tile with the highest peak.
    pub fullest_tile: usize,
    /// Its peak, which decides whether the program fits.
    pub fullest_tile_bytes: u64,
    /// The same with the gap below the operands that must lie in the tile's upper memory.
    pub fullest_tile_bytes_with_gaps: u64,
    /// The layer that runs when the IPU holds the most.
    pub peak_layer: String,
    /// What the IPU holds then, by kind.
    pub at_peak: Breakdown,
    /// The largest tensors then, the largest first.
    pub largest: Vec<LiveTensor>,
    /// The bytes that it holds at each of its steps, thinned to 512 maxima at most.
    pub live_bytes: Vec<u64>,
    /// The cycles for which it works in a run.
    pub cycles: Cycles,
}

/// What a piece of an IPU's memory is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Use {
    /// Variables and constants of the model.
    Weights,
    /// Variables of the optimizer.
    OptimizerState,
    /// Activations, gradients and their accumulators.
    Activations,
    /// The activations of a pipeline's micro-batches that are under way.
    Stashes,
    /// What an op needs while it runs: copies of operands, and partial sums.
    Temporary,
    /// Code for kernels and exchanges, and the state of their vertices.
    Code,
}

impl Use {
    /// All, in the order in which they are shown.
    pub const ALL: [Self; 6] = [
        Self::Weights,
        Self::OptimizerState,
        Self::Activations,
        Self::Stashes,
        Self::Temporary,
        Self::Code,
    ];
}

/// Bytes for each [`Use`], in the order of [`Use::ALL`].
pub type Breakdown = Vec<(Use, u64)>;

/// A tensor in an IPU's memory.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct LiveTensor {
    /// A variable's name, or the place in the user's model that makes it.
    pub name: String,
    /// Its type, such as `float16[8,768]`.
    pub ty: String,
    /// What it is for.
    pub kind: Use,
    /// Its size, with all the rows of a stash.
    pub bytes: u64,
}

/// Cycles, by what they are spent on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Cycles {
    /// Computing.
    pub compute: u64,
    /// Moving data between the tiles of an IPU.
    pub exchange: u64,
    /// Synchronising tiles, and starting their workers.
    pub sync: u64,
    /// Moving data between IPUs.
    pub links: u64,
    /// Moving data to and from the host and streaming memory.
    pub host: u64,
}

impl Cycles {
    /// All of them.
    pub fn total(&self) -> u64 {
        self.by_kind().iter().fold(0, |sum, (_, cycles)| sum.saturating_add(*cycles))
    }

    /// Each kind, with what it is called in a report.
    pub fn by_kind(&self) -> [(&'static str, u64); 5] {
        [
            ("compute", self.compute),
            ("exchange", self.exchange),
            ("sync", self.sync),
            ("links", self.links),
            ("host", self.host),
        ]
    }
}

/// What one place in the user's model costs.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Layer {
    /// The description of its nodes' origin, as the host's plan has it.
    pub name: String,
    /// The IPU that it runs on. A place that runs on several is listed for each.
    pub ipu: usize,
    /// Its cycles in a run.
    pub cycles: Cycles,
    /// The most temporary memory that it needs on a tile.
    pub temporary_tile_bytes: u64,
    /// How its costliest product is split over tiles, if it has one.
    pub split: Option<String>,
    /// Those of its cycles that products of a calibrated kind spend on the chip.
    pub calibrated_cycles: u64,
}

/// How far one kind of figure can be trusted.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Accuracy {
    /// Which figures.
    pub figure: String,
    /// Their median error on workloads that were not fitted. Without one they are uncalibrated.
    pub median_error_percent: Option<f64>,
    /// A sentence that says both.
    pub label: String,
}

/// A change that lowers the fullest tile, as planning again with it has shown.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Remedy {
    /// What to do, such as "lower the available memory proportion to 0.2".
    pub change: String,
    /// The option that does it, in the interface that the program came through.
    pub option: String,
    /// The fullest tile afterwards.
    pub fullest_tile_bytes: u64,
    /// How much less that is.
    pub saved_tile_bytes: u64,
    /// The cycles of a run afterwards.
    pub cycles: u64,
    /// Whether the program then fits.
    pub fits: bool,
}
