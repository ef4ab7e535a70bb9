//! When each transfer of a run took place, from which a front end works out latencies.

use std::time::Instant;

use tremula_base::Result;
use tremula_runtime::{Host, Port};

/// For each stream, the start and the end of each transfer, in seconds since the run began.
/// A transfer lasts until the last replica has made it.
pub type TransferTimes = Vec<Vec<(f64, f64)>>;

/// A host whose transfers are timed.
pub(super) struct TimedHost<'a> {
    host: &'a mut dyn Host,
    times: &'a mut TransferTimes,
    origin: Instant,
}

impl<'a> TimedHost<'a> {
    /// Overwrites `times`, which has a list for each stream.
    pub fn new(host: &'a mut dyn Host, times: &'a mut TransferTimes) -> Self {
        times.iter_mut().for_each(Vec::clear);
        Self { host, times, origin: Instant::now() }
    }

    fn timed(&mut self, port: Port, work: impl FnOnce(&mut dyn Host) -> Result<()>) -> Result<()> {
        let start = self.origin.elapsed().as_secs_f64();
        work(self.host)?;
        let (times, end) = (&mut self.times[port.index], self.origin.elapsed().as_secs_f64());
        match times.last_mut().filter(|_| port.replica > 0) {
            Some(last) => last.1 = end,
            None => times.push((start, end)),
        }
        Ok(())
    }
}

impl Host for TimedHost<'_> {
    fn load(&mut self, port: Port, into: &mut [u8]) -> Result<()> {
        self.timed(port, |host| host.load(port, into))
    }

    fn store(&mut self, port: Port, from: &[u8]) -> Result<()> {
        self.timed(port, |host| host.store(port, from))
    }
}
