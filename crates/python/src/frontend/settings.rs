//! The options of the IPU front ends that act on compiling and running.

use std::path::PathBuf;

use pyo3::prelude::*;
use tremula::frontend;
use tremula::internal::compiler::{
    HalfPartials, Numerics, Options, Overflow, Pipelining, Recomputation, Scheduling, Traps,
};
use tremula::internal::mpi;

use super::convert::raising;
use super::ipu_settings::IpuSettings;
use super::optimizers::unknown;

/// The fields of `popart._compile.Settings`.
#[derive(FromPyObject)]
pub struct Settings {
    inline_calls: bool,
    group_host_transfers: bool,
    stochastic_rounding: bool,
    half_matmuls: bool,
    half_convolutions: bool,
    nan_on_overflow: bool,
    traps: bool,
    stable_norms: bool,
    timed: bool,
    profile_dir: Option<PathBuf>,
    cache_dir: Option<PathBuf>,
    key: Vec<(String, String)>,
    pipelining: bool,
    automatic_stages: Option<usize>,
    recomputation: String,
    scheduling: String,
    bucket_bytes: Option<usize>,
    offloaded_activations: Option<usize>,
    offload_dir: Option<PathBuf>,
    prefetch_depth: usize,
    distributed: bool,
    ipu: IpuSettings,
}

impl Settings {
    /// Joins the job, if the session is distributed.
    pub fn convert(self) -> PyResult<frontend::Settings> {
        let (compiler, network) = (self.compiler()?, self.distributed.then(|| raising(mpi::world)));
        let Self { key, cache_dir, timed, profile_dir, offload_dir, prefetch_depth, .. } = self;
        let network = network.transpose()?.flatten();
        Ok(frontend::Settings {
            compiler,
            key,
            cache_dir,
            timed,
            profile_dir,
            network,
            offload_dir,
            prefetch_depth,
            ipu: self.ipu.convert(),
            interface: self.ipu.interface(),
        })
    }

    fn compiler(&self) -> PyResult<Options> {
        Ok(Options {
            inline_calls: self.inline_calls,
            group_host_transfers: self.group_host_transfers,
            numerics: self.numerics(),
            recomputation: match &*self.recomputation {
                "Marked" => Recomputation::Marked,
                "Stages" => Recomputation::Stages,
                "Norms" => Recomputation::Norms,
                "Automatic" => Recomputation::Automatic,
                "All" => Recomputation::All,
                other => return Err(unknown("kind of recomputation", other)),
            },
            scheduling: match &*self.scheduling {
                "ChooseBest" => Scheduling::ChooseBest,
                "Clustering" => Scheduling::Clustering,
                "PostOrder" => Scheduling::PostOrder,
                "LookAhead" => Scheduling::LookAhead,
                "ShortestPath" => Scheduling::ShortestPath,
                other => return Err(unknown("scheduling algorithm", other)),
            },
            offloaded_activations: self.offloaded_activations,
            pipelining: match self.pipelining {
                true => self.automatic_stages.map_or(Pipelining::Given, Pipelining::Automatic),
                false => Pipelining::Off,
            },
            bucket_bytes: self.bucket_bytes.unwrap_or(Options::default().bucket_bytes),
        })
    }

    fn numerics(&self) -> Numerics {
        Numerics {
            stochastic_rounding: self.stochastic_rounding,
            half_partials: HalfPartials {
                matmuls: self.half_matmuls,
                convolutions: self.half_convolutions,
            },
            overflow: if self.nan_on_overflow { Overflow::Nan } else { Overflow::Saturate },
            traps: if self.traps { Traps::ALL } else { Traps::default() },
            fast_statistics: !self.stable_norms,
            only_identical: false,
        }
    }
}
