//! What an estimate is told besides the program.

use std::collections::{BTreeMap, BTreeSet};

use tremula_ir::{DType, Error, Origin, Phase, Result, Type};

use crate::{Chip, Machine};

/// More than any system gives one replica, and few enough to list.
pub(crate) const MAX_IPUS: usize = 1024;
const GRADIENT_PREFIX: &str = "the gradient of ";

/// The machine, and the options of the original stack that trade its memory for its time.
#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    /// The generation.
    pub chip: Chip,
    /// The tiles of each IPU, if not all that the chip has.
    pub tiles: Option<usize>,
    /// How many of them only move data, so that transfers overlap with computing.
    pub io_tiles: usize,
    /// The IPUs of a replica. The default is one for each stage.
    pub ipus: Option<usize>,
    /// The IPU of each stage. Stages beyond these take the IPUs in turn.
    pub stage_ipus: Vec<usize>,
    /// Whether stages work on different iterations of their loop at once.
    pub pipelined: bool,
    /// The share of a tile's memory that a product may use while it runs.
    pub memory_proportion: ForProducts<f64>,
    /// The same for all products of an IPU, in place of that.
    pub ipu_proportions: BTreeMap<usize, f64>,
    /// Whether float16 products are summed in float16.
    pub half_partials: ForProducts<bool>,
    /// What holds for single places in the model and their gradients, by their description.
    pub layers: BTreeMap<String, LayerSettings>,
    /// The variables that are loaded from streaming memory where they are used.
    pub off_chip: BTreeSet<String>,
    /// Whether equal ops share their code.
    pub outlining: bool,
    /// Whether shared code is given each input just before it is used, rather than all on entry.
    pub copies_just_in_time: bool,
    /// Whether the code of kernels is counted, which a simulator may leave out.
    pub kernel_code: bool,
    /// Changes to the program that are only supposed.
    pub what_if: WhatIf,
    /// Why an option could not be read, if one could not. There is then no estimate.
    pub fault: Option<String>,
}

/// A value for each kind of product.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ForProducts<T> {
    /// For matrix products.
    pub matmuls: T,
    /// For convolutions and their gradients.
    pub convolutions: T,
}

impl<T: Copy> From<T> for ForProducts<T> {
    fn from(both: T) -> Self {
        Self { matmuls: both, convolutions: both }
    }
}

impl<T: Copy> ForProducts<T> {
    pub(crate) fn get(self, is_convolution: bool) -> T {
        if is_convolution { self.convolutions } else { self.matmuls }
    }
}

/// What one place in the model has of its own.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct LayerSettings {
    /// Its IPU.
    pub ipu: Option<usize>,
    /// Its available memory proportion.
    pub memory_proportion: Option<f64>,
    /// Whether its partial sums are float16.
    pub half_partials: Option<bool>,
}

/// Changes whose saving can be planned without building the program again.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct WhatIf {
    /// Every float32 tensor but the optimizer's state is float16.
    pub half_precision: bool,
    /// The optimizer's state is divided among the replicas.
    pub sharded_state: bool,
    /// The optimizer's state is off chip.
    pub off_chip_state: bool,
    /// The code of a called graph is loaded for each call.
    pub code_on_demand: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            chip: Chip::default(),
            tiles: None,
            io_tiles: 0,
            ipus: None,
            stage_ipus: Vec::new(),
            pipelined: false,
            memory_proportion: 0.6.into(),
            ipu_proportions: BTreeMap::new(),
            half_partials: false.into(),
            layers: BTreeMap::new(),
            off_chip: BTreeSet::new(),
            outlining: true,
            copies_just_in_time: false,
            kernel_code: true,
            what_if: WhatIf::default(),
            fault: None,
        }
    }
}

impl Settings {
    /// One of the IPUs, unless a setting is out of range.
    pub fn machine(&self) -> Result<Machine> {
        let whole = self.chip.machine();
        let (tiles, io_tiles) = (self.tiles.unwrap_or(whole.tiles), self.io_tiles);
        let problem = if let Some(fault) = &self.fault {
            fault.clone()
        } else if !(1..=whole.tiles).contains(&tiles) {
            format!("a {} has from 1 to {} tiles, not {tiles}", whole.name, whole.tiles)
        } else if io_tiles >= tiles {
            format!("{io_tiles} IO tiles leave none of {tiles} tiles to compute")
        } else if let Some(ipus) = self.ipus.filter(|ipus| !(1..=MAX_IPUS).contains(ipus)) {
            format!("the number of IPUs must be from 1 to {MAX_IPUS}, not {ipus}")
        } else if let Some(share) = self.proportions().find(|share| !(0.0..).contains(share)) {
            format!("an available memory proportion is a share of a tile such as 0.6, not {share}")
        } else {
            return Ok(Machine { tiles, io_tiles, ..whole });
        };
        Err(Error::input(problem))
    }

    /// Every available memory proportion that is set.
    fn proportions(&self) -> impl Iterator<Item = f64> {
        let ForProducts { matmuls, convolutions } = self.memory_proportion;
        let of_layers = self.layers.values().filter_map(|layer| layer.memory_proportion);
        let of_ipus = self.ipu_proportions.values().copied();
        [matmuls, convolutions].into_iter().chain(of_ipus).chain(of_layers)
    }

    /// The same settings, with no available memory proportion above `limit`.
    pub fn with_proportions_up_to(mut self, limit: f64) -> Self {
        let ForProducts { matmuls, convolutions } = &mut self.memory_proportion;
        let of_layers = self.layers.values_mut().filter_map(|x| x.memory_proportion.as_mut());
        let all = [matmuls, convolutions].into_iter().chain(self.ipu_proportions.values_mut());
        all.chain(of_layers).for_each(|proportion| *proportion = proportion.min(limit));
        self
    }

    /// What holds for the place that a node comes from, or is the gradient of.
    pub(crate) fn layer(&self, origin: &Origin) -> LayerSettings {
        let place = origin.description().unwrap_or_default();
        let forward = place.strip_prefix(GRADIENT_PREFIX).unwrap_or(place);
        self.layers.get(forward).copied().unwrap_or_default()
    }

    /// The size of an element on an IPU, which has no 64-bit types.
    pub(crate) fn element_bytes(&self, dtype: DType) -> u64 {
        let most = if self.what_if.half_precision && dtype.is_float() { 2 } else { 4 };
        dtype.size().min(most) as u64
    }

    pub(crate) fn bytes_of(&self, ty: &Type) -> u64 {
        ty.count() as u64 * self.element_bytes(ty.dtype)
    }

    pub(crate) fn described(&self) -> Vec<(String, String)> {
        let both = |matmuls: String, convolutions: String| match matmuls == convolutions {
            true => matmuls,
            false => format!("{matmuls} for matmuls, {convolutions} for convolutions"),
        };
        let ForProducts { matmuls, convolutions } = self.memory_proportion;
        let mut proportion = both(matmuls.to_string(), convolutions.to_string());
        proportion
            .extend(self.ipu_proportions.iter().map(|(ipu, x)| format!(", {x} on IPU {ipu}")));
        if self.layers.values().any(|layer| layer.memory_proportion.is_some()) {
            proportion += ", except where an op has its own";
        }
        let name = |is_half| if is_half { "half" } else { "float" }.to_owned();
        let partials =
            both(name(self.half_partials.matmuls), name(self.half_partials.convolutions));
        let copying = if self.copies_just_in_time { "just in time" } else { "on enter and exit" };
        let pairs = [
            ("available memory proportion", proportion),
            ("partials", partials),
            ("outlining", if self.outlining { "on" } else { "off" }.to_owned()),
            ("subgraph copying", copying.to_owned()),
            ("IO tiles", self.io_tiles.to_string()),
        ];
        pairs.into_iter().map(|(name, value)| (name.to_owned(), value)).collect()
    }
}

/// Whether a node belongs to a backward pass, also in a program whose nodes have no phases.
pub(crate) fn is_gradient(origin: &Origin) -> bool {
    let (tags, place) = (origin.tags(), origin.description().unwrap_or_default());
    (tags.phase == Phase::Backward && !tags.recompute) || place.starts_with(GRADIENT_PREFIX)
}
