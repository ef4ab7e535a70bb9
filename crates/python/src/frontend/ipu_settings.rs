//! The options of the IPU front ends that act on the estimate.

use std::str::FromStr;

use pyo3::prelude::*;
use tremula::frontend::{Interface, IpuHints};
use tremula::internal::ipu::{self, Chip, ForProducts, LayerSettings, WhatIf};
use tremula::{Error, Result};

const PROPORTION: &str = "availableMemoryProportion";

/// `popart._estimate.Layer`.
type Layer = (String, Option<usize>, Option<f64>, Option<bool>);

/// The IPU of each stage, and the layers.
pub type Hints = (Vec<usize>, Vec<Layer>);

/// The fields of `popart._estimate.IpuSettings`.
#[derive(FromPyObject)]
pub struct IpuSettings {
    interface: String,
    version: String,
    tiles: String,
    io_tiles: String,
    matmul_proportion: String,
    convolution_proportion: String,
    ipu_proportions: Vec<(usize, String)>,
    ipus: Option<usize>,
    stage_ipus: Vec<usize>,
    layers: Vec<Layer>,
    outlining: bool,
    copies_just_in_time: bool,
    shards_state: bool,
}

impl IpuSettings {
    pub fn interface(&self) -> Interface {
        match &*self.interface {
            "Popxl" => Interface::Popxl,
            "Poptorch" => Interface::Poptorch,
            "TensorFlow" => Interface::TensorFlow,
            _ => Interface::Popart,
        }
    }

    /// An option that cannot be read becomes the estimate's error, and the program still runs.
    pub fn convert(&self) -> ipu::Settings {
        let unreadable = |error: Error| Some(error.to_string());
        self.read().unwrap_or_else(|x| ipu::Settings { fault: unreadable(x), ..Default::default() })
    }

    fn read(&self) -> Result<ipu::Settings> {
        let layer = |(place, ipu, memory_proportion, half_partials): Layer| {
            (place, LayerSettings { ipu, memory_proportion, half_partials })
        };
        let of_ipu = |(ipu, text): &(usize, String)| Ok((*ipu, number(PROPORTION, text)?));
        let tiles = Some(&self.tiles).filter(|tiles| !tiles.is_empty());
        Ok(ipu::Settings {
            chip: chip(&self.version)?,
            tiles: tiles.map(|tiles| number("the number of tiles", tiles)).transpose()?,
            io_tiles: number("the number of IO tiles", &self.io_tiles)?,
            memory_proportion: ForProducts {
                matmuls: number(PROPORTION, &self.matmul_proportion)?,
                convolutions: number(PROPORTION, &self.convolution_proportion)?,
            },
            ipu_proportions: self.ipu_proportions.iter().map(of_ipu).collect::<Result<_>>()?,
            ipus: self.ipus,
            stage_ipus: self.stage_ipus.clone(),
            layers: self.layers.iter().cloned().map(layer).collect(),
            outlining: self.outlining,
            copies_just_in_time: self.copies_just_in_time,
            what_if: WhatIf { sharded_state: self.shards_state, ..WhatIf::default() },
            ..ipu::Settings::default()
        })
    }
}

pub fn to_hints(IpuHints { stage_ipus, layers }: IpuHints) -> Hints {
    let layer =
        |(place, x): (_, LayerSettings)| (place, x.ipu, x.memory_proportion, x.half_partials);
    (stage_ipus, layers.into_iter().map(layer).collect())
}

/// The chip of a version such as `ipu2`, or of a system such as `ipu:BOW-POD16`.
fn chip(version: &str) -> Result<Chip> {
    let lower = version.to_ascii_lowercase();
    match lower.strip_prefix("ipu:") {
        Some(system) if system.contains("bow") => Ok(Chip::Bow),
        Some(system) if system.contains("c600") => Ok(Chip::C600),
        Some(system) if system.contains("pod") || system.contains("m2000") => Ok(Chip::Mk2),
        _ => version.parse(),
    }
}

fn number<T: FromStr>(option: &str, text: &str) -> Result<T> {
    text.trim().parse().map_err(|_| Error::input(format!("{option} cannot be {text:?}")))
}
