//! Profiling inference.

use tremula_base::{Error, Result, TensorRef};
use tremula_compiler::{compile, convert_precision};
use tremula_ipu::{Estimate, Settings};
use tremula_onnx::Given;

use super::{Figures, Profile, ProfileOptions, Recorder, is_too_large_to_run};
use crate::panics::catch_panic;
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
        options.checked()?;
        let inputs: Vec<_> = inputs.into_iter().map(|(name, input)| (name, input.into())).collect();
        let mut inputs: Vec<_> =
            inputs.iter().map(|(name, x)| (name.as_ref(), x.clone())).collect();
        inputs.sort_by_key(|&(name, _)| name);
        let given: Vec<_> = inputs.iter().map(|(name, input)| Given::tensor(name, input)).collect();
        let run =
            |recorder: &mut Recorder| self.run_named(inputs.clone(), Some(recorder)).map(drop);
        if options.only_plans() {
            return self.profile_of_plan(&given, options);
        }
        match options.record(false, run) {
            Err(error) if !self.staged.is_needed() && is_too_large_to_run(&error) => {
                self.profile_of_plan(&given, options)
            }
            recorder => self.profile_of(&given, &recorder?, options),
        }
    }

    /// A profile for which nothing is run, and no weight is made.
    pub(crate) fn profile_of_plan(
        &self,
        given: &[Given],
        options: &ProfileOptions,
    ) -> Result<Profile> {
        let plan = catch_panic(|| {
            let whole = self.staged.whole_program(&self.model, given)?;
            let program = whole.ok_or_else(|| Error::input(IN_PIECES).hint(ONLY_RUNS))?.program;
            let program = convert_precision(program, self.options.precision)?;
            Ok(compile(program, &self.options.for_compiler(), self.engine.context().target)?.plan)
        });
        self.profile_of(given, &Recorder::of_plan(plan.map_err(|x| self.model.locate(x))?), options)
    }

    fn profile_of(
        &self,
        given: &[Given],
        recorder: &Recorder,
        options: &ProfileOptions,
    ) -> Result<Profile> {
        let ipu = self.ipu_estimate(given, &options.checked()?);
        let (types, context) = (given.iter().map(|x| (x.name, x.ty)), self.engine.context());
        let mut figures = Figures::new("inference", types, recorder, context, ipu);
        figures.memory.compare_with(options, |excess| self.host_remedies(given, excess));
        figures.into_profile()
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
