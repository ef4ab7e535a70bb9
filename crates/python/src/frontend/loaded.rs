//! Compiling a program, and running it on the caller's arrays.

use std::borrow::Cow;
use std::cell::RefCell;

use pyo3::prelude::*;
use tremula::frontend::{self, Sections};
use tremula::internal::runtime::HostArrays;
use tremula::internal::{Event, ir};
use tremula_base::ForkSafeMutex;

use super::callbacks::{Callbacks, IN_CALLBACK};
use super::convert::{message, popart_runtime_error, raising, to_tensor};
use super::settings::Settings;
use crate::arrays::{Array, WritableArray};
use crate::errors::lost_in_fork;
use crate::signals::{interruptible, until_pressed};

/// A finished program.
#[pyclass(frozen, module = "popart._native")]
pub struct Program(pub ir::Program);

/// A finished step, which knows how its variables are stored.
#[pyclass(frozen, module = "popart._native")]
pub struct Step(pub frontend::train::Step);

#[derive(FromPyObject)]
enum Source {
    Program(Py<Program>),
    Step(Py<Step>),
}

/// For each stream, its index in the program and its array.
type Connections<'py> = Vec<(usize, Bound<'py, PyAny>)>;

/// See [`frontend::Loaded`]. The lock is taken only while the GIL is released.
#[pyclass(frozen, module = "popart._native")]
pub struct Loaded(ForkSafeMutex<frontend::Loaded>);

#[pymethods]
impl Loaded {
    /// `observer` is told whether the plan comes from the cache.
    #[new]
    fn new(
        py: Python<'_>,
        source: Source,
        settings: Settings,
        observer: Py<PyAny>,
    ) -> PyResult<Self> {
        interruptible(py, || {
            let (settings, told) = (settings.convert()?, RefCell::new(Ok(())));
            let tell = |event| {
                let is_cached = event == Event::LoadedFromCache;
                *told.borrow_mut() =
                    Python::attach(|py| observer.call1(py, (is_cached,)).map(drop));
            };
            let loaded = raising(|| match &source {
                Source::Program(x) => frontend::Loaded::new(x.get().0.clone(), &settings, &tell),
                Source::Step(x) => frontend::Loaded::for_step(&x.get().0, &settings, &tell),
            })?;
            told.into_inner().map(|()| Self(ForkSafeMutex::new(loaded)))
        })?
    }

    fn local_replicas(&self, py: Python<'_>) -> PyResult<usize> {
        self.with(py, |loaded| Ok(loaded.local_replicas()))
    }

    /// Without a replica, writes a whole tensor to all. With one, writes what that one stores.
    #[pyo3(signature = (index, data, replica = None))]
    fn write_variable(
        &self,
        index: usize,
        data: &Bound<'_, PyAny>,
        replica: Option<usize>,
    ) -> PyResult<()> {
        let array = Array::new(data, "a variable")?;
        let bytes = array.as_bytes();
        self.with(data.py(), |loaded| match replica {
            Some(at) => loaded.variable(at, index, bytes.len()).map(|x| x.copy_from_slice(bytes)),
            None => loaded.state().write_bytes(index, bytes),
        })
    }

    #[pyo3(signature = (index, into, replica = None))]
    fn read_variable(
        &self,
        index: usize,
        into: &Bound<'_, PyAny>,
        replica: Option<usize>,
    ) -> PyResult<()> {
        self.fill(into, |loaded, bytes| match replica {
            Some(at) => loaded.variable(at, index, bytes.len()).map(|x| bytes.copy_from_slice(x)),
            None => loaded.state().read_bytes(index, bytes),
        })
    }

    /// `entry` is the buffer and the entry in it.
    fn write_remote(
        &self,
        entry: (usize, usize),
        data: &Bound<'_, PyAny>,
        replica: usize,
    ) -> PyResult<()> {
        let array = Array::new(data, "a remote variable")?;
        let bytes = array.as_bytes();
        self.with(data.py(), |loaded| {
            loaded.remote(replica, entry, bytes.len()).map(|x| x.copy_from_slice(bytes))
        })
    }

    fn read_remote(
        &self,
        entry: (usize, usize),
        into: &Bound<'_, PyAny>,
        replica: usize,
    ) -> PyResult<()> {
        self.fill(into, |loaded, bytes| {
            loaded.remote(replica, entry, bytes.len()).map(|x| bytes.copy_from_slice(x))
        })
    }

    fn set_inputs(&self, py: Python<'_>, arrays: Vec<Bound<'_, PyAny>>) -> PyResult<()> {
        let tensors = arrays.iter().map(to_tensor).collect::<PyResult<_>>()?;
        self.with(py, |loaded| {
            loaded.set_inputs(tensors);
            Ok(())
        })
    }

    /// `broadcast` lists the input streams whose arrays have no axis for replicas.
    #[pyo3(signature = (inputs, outputs, broadcast = Vec::new()))]
    fn run(
        &self,
        py: Python<'_>,
        inputs: Connections<'_>,
        outputs: Connections<'_>,
        broadcast: Vec<usize>,
    ) -> PyResult<()> {
        let sources = inputs.iter().map(|(_, array)| Array::new(array, "an input"));
        let sources = sources.collect::<PyResult<Vec<_>>>()?;
        let sinks = outputs.iter().map(|(_, array)| WritableArray::new(array, "an output"));
        let mut sinks = sinks.collect::<PyResult<Vec<_>>>()?;
        require_disjoint(&sinks)?;
        let sources: Vec<_> = sources.iter().map(|source| apart_from(&sinks, source)).collect();
        let mut host = HostArrays::default();
        for ((stream, _), bytes) in inputs.iter().zip(&sources) {
            match broadcast.contains(stream) {
                true => host.connect_broadcast(*stream, bytes),
                false => host.connect_input(*stream, bytes),
            }
        }
        for ((stream, _), sink) in outputs.iter().zip(&mut sinks) {
            // SAFETY: no two outputs overlap, and an input that overlaps one has been copied.
            host.connect_output(*stream, unsafe { sink.as_bytes_mut() });
        }
        // A run that is stopped leaves its variables partly updated, so the user has to insist.
        let outcome = until_pressed(py, 2, || self.when_free(|loaded| loaded.run(&mut host)))?;
        outcome.map_err(runtime_error)
    }

    /// See [`Callbacks`], and [`frontend::Loaded::run_ahead`] for `loads`.
    fn run_with_callbacks(
        &self,
        py: Python<'_>,
        load: Py<PyAny>,
        store: Py<PyAny>,
        loads: Vec<usize>,
    ) -> PyResult<()> {
        let mut host = Callbacks { load, store, raised: None };
        let outcome = self.with(py, |loaded| loaded.run_ahead(&mut host, &loads));
        host.raised.map_or(outcome, Err)
    }

    #[pyo3(signature = (steps, storage, devices, reset, profile = false))]
    fn report(
        &self,
        py: Python<'_>,
        steps: bool,
        storage: bool,
        devices: bool,
        reset: bool,
        profile: bool,
    ) -> PyResult<String> {
        self.with(py, |loaded| {
            let report = loaded.report(Sections { steps, storage, devices, profile })?;
            if reset {
                loaded.reset_times();
            }
            Ok(report)
        })
    }

    /// The estimated cycles of a run, or 0 with the reason why there is no estimate.
    fn ipu_cycles(&self, py: Python<'_>) -> PyResult<(u64, Option<String>)> {
        let cycles = self.with(py, |loaded| loaded.ipu_cycles())?;
        Ok(cycles.map_or_else(|why| (0, Some(why)), |cycles| (cycles, None)))
    }

    fn time_transfers(&self, py: Python<'_>) -> PyResult<()> {
        self.with(py, |loaded| {
            loaded.time_transfers();
            Ok(())
        })
    }

    fn transfer_times(&self, py: Python<'_>) -> PyResult<frontend::TransferTimes> {
        self.with(py, |loaded| Ok(loaded.transfer_times()))
    }
}

impl Loaded {
    pub(super) fn with<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut frontend::Loaded) -> tremula::Result<T> + Send,
    ) -> PyResult<T> {
        py.detach(|| self.when_free(work)).map_err(runtime_error)
    }

    /// Waits for the lock, so the GIL must have been released.
    pub(super) fn when_free<T>(
        &self,
        work: impl FnOnce(&mut frontend::Loaded) -> tremula::Result<T>,
    ) -> tremula::Result<T> {
        // A callback that used its own session would wait for itself.
        if IN_CALLBACK.get() && self.0.is_held() {
            return Err(tremula::Error::input("a session cannot be used while it calls back"));
        }
        work(&mut *self.0.lock_unless_orphaned().ok_or_else(|| lost_in_fork("session"))?)
    }

    fn fill(
        &self,
        into: &Bound<'_, PyAny>,
        work: impl FnOnce(&mut frontend::Loaded, &mut [u8]) -> tremula::Result<()> + Send,
    ) -> PyResult<()> {
        let mut array = WritableArray::new(into, "a variable")?;
        // SAFETY: this call borrows no other array.
        let bytes = unsafe { array.as_bytes_mut() };
        self.with(into.py(), |loaded| work(loaded, bytes))
    }
}

fn runtime_error(error: tremula::Error) -> PyErr {
    popart_runtime_error::new_err(message(&error))
}

fn overlap(a: &Array, b: &Array) -> bool {
    let (a, b) = (a.addresses(), b.addresses());
    a.start.max(b.start) < a.end.min(b.end)
}

fn require_disjoint(sinks: &[WritableArray]) -> PyResult<()> {
    let mut arrays: Vec<_> = sinks.iter().map(WritableArray::as_array).collect();
    arrays.retain(|array| array.ty().bytes() > 0);
    arrays.sort_by_key(|array| array.addresses().start);
    match arrays.windows(2).any(|pair| overlap(pair[0], pair[1])) {
        true => Err(popart_runtime_error::new_err("two output arrays share memory")),
        false => Ok(()),
    }
}

/// The bytes of `source`, copied if the run could overwrite them.
fn apart_from<'a>(sinks: &[WritableArray], source: &'a Array) -> Cow<'a, [u8]> {
    match sinks.iter().any(|sink| overlap(sink.as_array(), source)) {
        true => Cow::Owned(source.as_bytes().to_vec()),
        false => Cow::Borrowed(source.as_bytes()),
    }
}
