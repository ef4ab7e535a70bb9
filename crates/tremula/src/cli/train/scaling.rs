//! The options of `tremula train` that scale a step out.

use std::path::PathBuf;

use clap::Args;
use tremula_base::Result;

use crate::sizes::parse_size;
use crate::{Offload, Options, Recompute, StepOrder};

#[derive(Args)]
#[command(next_help_heading = "Scaling")]
pub(super) struct ScalingChoice {
    /// Replicas in each process [default: what poprun gives, or else 1]
    #[arg(long, value_name = "N")]
    replicas: Option<usize>,
    /// Train alone, even under mpiexec or poprun
    #[arg(long)]
    no_distributed: bool,
    /// Give each replica only its share of the optimizer's state
    #[arg(long)]
    shard_optimizer: bool,
    /// Shard only for weights with this many elements [default: 8192]
    #[arg(long, value_name = "N")]
    shard_threshold: Option<usize>,
    /// Reduce gradients in buckets of up to this size
    #[arg(long, value_name = "SIZE", value_parser = size)]
    bucket_bytes: Option<usize>,
    /// Take batch statistics over groups of this many replicas
    #[arg(long, value_name = "N")]
    sync_batch_norm: Option<usize>,
    /// Split the model into this many pipeline stages
    #[arg(long, value_name = "N")]
    pipeline_stages: Option<usize>,
    /// Start a stage with this node or after this tensor; may be repeated
    #[arg(long, value_name = "PATTERN")]
    stage_at: Vec<String>,
    /// What the backward pass computes again: norms, stages or auto
    #[arg(long, value_name = "WHAT")]
    recompute: Option<Recompute>,
    /// Keep these tensors, and recompute what leads up to them; may be repeated
    #[arg(long, value_name = "PATTERN")]
    keep: Vec<String>,
    /// Recompute as little as makes each replica's arena fit, such as 2G
    #[arg(long, value_name = "SIZE", value_parser = size)]
    memory_budget: Option<usize>,
    /// How steps are ordered: best, clustering, post_order, look_ahead or shortest_path
    #[arg(long, default_value = "best")]
    ordering: StepOrder,
    /// Keep apart from the arena: optimizer, weights or activations; may be repeated
    #[arg(long, value_name = "WHAT")]
    offload: Vec<Offload>,
    /// Keep what is offloaded in mapped files in this folder
    #[arg(long, value_name = "DIR")]
    offload_dir: Option<PathBuf>,
}

pub(in crate::cli) fn size(text: &str) -> Result<usize> {
    parse_size(text).map(|bytes| usize::try_from(bytes).unwrap_or(usize::MAX))
}

impl ScalingChoice {
    pub fn add_to(&self, options: Options) -> Options {
        let mut options = options
            .distributed(!self.no_distributed)
            .shard_optimizer(self.shard_optimizer)
            .ordering(self.ordering);
        options = self.replicas.into_iter().fold(options, Options::replicas);
        options = self.shard_threshold.into_iter().fold(options, Options::shard_threshold);
        options = self.bucket_bytes.into_iter().fold(options, Options::bucket_bytes);
        options = self.sync_batch_norm.into_iter().fold(options, Options::sync_batch_norm);
        options = self.pipeline_stages.into_iter().fold(options, Options::pipeline_stages);
        options = self.stage_at.iter().map(String::as_str).fold(options, Options::stage_at);
        options = self.recompute.into_iter().fold(options, Options::recompute);
        options = self.keep.iter().map(String::as_str).fold(options, Options::keep);
        options = self.memory_budget.into_iter().fold(options, Options::memory_budget);
        options = self.offload.iter().copied().fold(options, Options::offload);
        self.offload_dir.iter().fold(options, Options::offload_dir)
    }
}
