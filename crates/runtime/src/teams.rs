//! Dividing the threads among replicas and stages that run side by side.

use std::sync::{Arc, Mutex, PoisonError};

use tremula_base::{Error, ForkSafeMutex, Result};
use tremula_kernels::{Serial, Threads};

use crate::Pool;

/// One of several jobs, given its number and the threads that it may use.
pub(crate) type Job<'a> = &'a (dyn Fn(usize, &dyn Threads) -> Result<()> + Sync);

/// A pool, and the same number of threads in equal teams.
pub(crate) struct Teams {
    pub(crate) pool: Arc<Pool>,
    /// Started at first use. Threads that have no work sleep, so only one division is awake.
    divisions: ForkSafeMutex<Vec<Arc<Division>>>,
}

struct Division {
    leaders: Pool,
    teams: Vec<Pool>,
}

impl Teams {
    pub(crate) fn new(pool: Arc<Pool>) -> Self {
        Self { pool, divisions: ForkSafeMutex::default() }
    }

    /// Runs `count` jobs, none of which waits for another, and gives the first one's error.
    pub(crate) fn side_by_side(&self, count: usize, job: Job) -> Result<()> {
        if count == 1 {
            return job(0, &*self.pool);
        }
        let failures: Mutex<Vec<(usize, Error)>> = Mutex::default();
        let attempt = |index: usize, threads: &dyn Threads| {
            if let Err(error) = job(index, threads) {
                failures.lock().unwrap_or_else(PoisonError::into_inner).push((index, error));
            }
        };
        if self.pool.count() < 2 * count {
            self.pool.run(count, &|index| attempt(index, &Serial));
        } else if count > 0 {
            let Division { leaders, teams } = &*self.division(count)?;
            leaders.run(count, &|index| attempt(index, &teams[index]));
        }
        let failures = failures.into_inner().unwrap_or_else(PoisonError::into_inner);
        failures.into_iter().min_by_key(|(index, _)| *index).map_or(Ok(()), |(_, error)| Err(error))
    }

    fn division(&self, count: usize) -> Result<Arc<Division>> {
        let mut divisions = self.divisions.lock_or_start_afresh();
        if let Some(division) = divisions.iter().find(|division| division.teams.len() == count) {
            return Ok(division.clone());
        }
        let teams = (0..count).map(|_| Pool::start(self.pool.count() / count));
        let division =
            Division { leaders: Pool::start(count)?, teams: teams.collect::<Result<_>>()? };
        divisions.push(Arc::new(division));
        Ok(divisions[divisions.len() - 1].clone())
    }
}
