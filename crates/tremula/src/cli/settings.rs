//! The options that several subcommands share.

use std::env;
use std::path::{Path, PathBuf};

use clap::Args;
use tremula_base::Result;
use tremula_onnx::Model;

use crate::cache::Cache;
use crate::engine::Engine;
use crate::{Options, Session};

#[derive(Args)]
pub(super) struct Settings {
    /// Threads to run on [default: as many as the process may use]
    #[arg(long, value_name = "N")]
    threads: Option<usize>,
    #[command(flatten)]
    location: CacheLocation,
    /// Neither read nor write the cache
    #[arg(long)]
    no_cache: bool,
}

#[derive(Args)]
pub(super) struct CacheLocation {
    /// The cache's folder [default: $TREMULA_CACHE_DIR, or else the user's cache folder]
    #[arg(long, value_name = "DIR", global = true)]
    cache_dir: Option<PathBuf>,
}

impl Settings {
    pub fn engine(&self) -> Result<Engine> {
        self.engine_with(None)
    }

    /// An engine on `default_threads`, unless `--threads` is given.
    pub fn engine_with(&self, default_threads: Option<usize>) -> Result<Engine> {
        let cache = if self.no_cache { None } else { self.location.cache()? };
        Engine::new(self.threads.or(default_threads), cache)
    }

    /// As [`open`](Self::open), with the numerics of `options`.
    pub fn open_with(&self, model: &Path, options: Options) -> Result<Session> {
        options.check_for_session()?;
        let mut session = self.open(model)?;
        session.options = options;
        Ok(session)
    }

    /// Opens a model without compiling it, so that a mistake in the inputs is reported at once.
    pub fn open(&self, model: &Path) -> Result<Session> {
        let engine = self.engine()?;
        Ok(Session::uncompiled(Model::open(model, engine.context().threads.count())?, engine))
    }
}

impl CacheLocation {
    /// The cache, unless none is named and the user has no home.
    pub fn cache(&self) -> Result<Option<Cache>> {
        let named = self.cache_dir.clone().or_else(Cache::dir_from_environment);
        named.or_else(|| Some(user_cache_dir()?.join("tremula"))).map(Cache::new).transpose()
    }
}

fn user_cache_dir() -> Option<PathBuf> {
    let in_home = if cfg!(target_os = "macos") { "Library/Caches" } else { ".cache" };
    let named = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|dir| dir.is_absolute());
    named.or_else(|| Some(env::home_dir().filter(|home| home.is_absolute())?.join(in_home)))
}
