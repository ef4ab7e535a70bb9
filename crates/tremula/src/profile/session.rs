//! Profiling inference.

use tremula_base::{Error, Result, TensorRef};
use tremula_ipu::{Estimate, Settings};
use tremula_onnx::Given;

use super::{Figures, Profile, ProfileOptions, Recorder};
use crate::{Session, estimate};

const IN_PIECES: &str = "the model runs as several plans, since it has sequences, optional values, \
                         random ops or shapes that depend on data";
const ONLY_RUNS: &str = "only a run finds those plans, so ask for at least one";

impl Session {
    /// Measures runs on `inputs`, which are as for [`run`](Self::run), and estimates what one would
    /// take on IPUs.
    pub fn profile<'a, N, T>(
        &self,
        inputs: impl IntoIterator<Item = (N, T)>,
        options: &ProfileOptions,
    ) -> Result<Profile>
    where
        N: AsRef<str>,
        T: Into<TensorRef<'a>>,
    {
        let settings = options.checked()?;
        let inputs: Vec<_> = inputs.into_iter().map(|(name, input)| (name, input.into())).collect();
        let mut inputs: Vec<_> =
            inputs.iter().map(|(name, x)| (name.as_ref(), x.clone())).collect();
        inputs.sort_by_key(|&(name, _)| name);
        let given: Vec<_> = inputs.iter().map(|(name, input)| Given::tensor(name, input)).collect();
        let run =
            |recorder: &mut Recorder| self.run_named(inputs.clone(), Some(recorder)).map(drop);
        let recorder =
            if options.only_plans() { self.plan_only(&given) } else { options.record(false, run) }?;
        let ipu = self.ipu_estimate(&given, &settings);
        let (types, context) = (given.iter().map(|x| (x.name, x.ty)), self.engine.context());
        let mut figures = Figures::new("inference", types, &recorder, context, ipu);
        figures.memory.compare_with(options, |excess| self.host_remedies(&given, excess));
        figures.into_profile()
    }

    fn plan_only(&self, given: &[Given]) -> Result<Recorder> {
        let executable = self.whole_plan(given, &|_| {})?;
        let executable = executable.ok_or_else(|| Error::input(IN_PIECES).hint(ONLY_RUNS))?;
        Ok(Recorder::before_running(&executable, 1))
    }

    fn ipu_estimate(&self, given: &[Given], settings: &Settings) -> Result<Estimate, String> {
        let estimate = |given| estimate::of_model(&self.model, given, &self.options, settings);
        if !self.staged.is_needed() {
            return estimate(given).map_err(|error| error.to_string());
        }
        // Given the elements, importing would fold away all the work that decides a shape.
        let types: Vec<_> = given.iter().map(|x| Given::of_type(x.name, x.ty)).collect();
        estimate(&types).map_err(|_| IN_PIECES.to_owned())
    }
}
