//! A whole program for one set of input types.

use tremula_ir::{Program, ProgramBuilder, Result, Tensor, Type};

use crate::frame::{Frame, Value, elements_needed};
use crate::mode::exported_for_training;
use crate::{Given, Mode, Model};

/// A model for given inputs.
#[derive(Debug)]
pub struct Specialised {
    /// Its main graph takes the given inputs in their order, and returns the model's outputs.
    pub program: Program,
    /// The positions, in increasing order, of the inputs whose elements decide a shape.
    ///
    /// The program holds their elements as constants and does not read them, so it serves only
    /// calls that repeat those elements. With other elements, other inputs may be listed.
    pub baked_inputs: Vec<usize>,
}

/// Whether an import is for a session, and how that is to run the model.
#[derive(PartialEq)]
enum Session {
    No,
    Whole,
    InPieces,
}

/// Whether a session compiles again for each value of a tensor that decides a shape. A larger one
/// seldom repeats, so what follows from it is computed first.
pub(crate) fn is_worth_baking(ty: &Type) -> bool {
    ty.count() <= 32
}

impl Model {
    /// [Checks](Self::check_inputs) the inputs, and builds the program for them.
    ///
    /// If an input that decides a shape is given without its elements, the error is of kind
    /// [`Input`](tremula_ir::ErrorKind::Input).
    pub fn specialise(&self, given: &[Given<'_>]) -> Result<Specialised> {
        self.require_inference()?;
        self.specialise_in(Mode::AsWritten, given, &mut Session::No)
    }

    /// As [`specialise`](Self::specialise), or `None` if the model is better run in
    /// [pieces](crate::staged).
    pub fn specialise_if_static(&self, given: &[Given<'_>]) -> Result<Option<Specialised>> {
        self.require_inference()?;
        let mut session = Session::Whole;
        let outcome = self.specialise_in(Mode::AsWritten, given, &mut session);
        if session == Session::InPieces { Ok(None) } else { outcome.map(Some) }
    }

    pub(crate) fn require_inference(&self) -> Result<()> {
        let Some(step) = self.stray_training_step() else { return Ok(()) };
        Err(self.locate(exported_for_training("batch normalisation").at(&step.origin)))
    }

    /// As [`specialise`](Self::specialise), in [evaluation mode](Mode::Evaluation).
    pub fn specialise_for_evaluation(&self, given: &[Given<'_>]) -> Result<Specialised> {
        self.specialise_in(Mode::Evaluation, given, &mut Session::No)
    }

    fn specialise_in(
        &self,
        mode: Mode<'static>,
        given: &[Given<'_>],
        session: &mut Session,
    ) -> Result<Specialised> {
        self.check_inputs(given)?;
        // Each attempt that stops for want of an input's elements bakes that input into the next.
        let mut baked_inputs = Vec::new();
        loop {
            let program = ProgramBuilder::default();
            let frame = Frame::new(self, program.main(), mode);
            let frame = if *session == Session::No { frame } else { frame.in_session(None) };
            let Err(error) = self.build(&frame, given, &baked_inputs) else {
                return Ok(Specialised { program: program.finish(), baked_inputs });
            };
            let deciding = frame.deciding_inputs();
            let is_large = |&input: &usize| !is_worth_baking(given[input].ty);
            if *session == Session::Whole && (frame.is_blocked() || deciding.iter().any(is_large)) {
                *session = Session::InPieces;
                return Err(error);
            }
            if deciding.iter().any(|&input| given[input].bytes.is_none()) {
                let names = deciding.iter().map(|&input| given[input].name);
                return Err(self.locate(elements_needed(names.collect())));
            }
            if deciding.is_empty() {
                return Err(self.locate(match self.symbol_conflict(given) {
                    Some(conflict) => error.hint(conflict),
                    None => error,
                }));
            }
            baked_inputs.extend(deciding);
            baked_inputs.sort_unstable();
        }
    }

    fn build(&self, frame: &Frame<'_>, given: &[Given<'_>], baked: &[usize]) -> Result<()> {
        let main = frame.builder;
        for (index, &Given { name, ty, bytes }) in given.iter().enumerate() {
            let input = Value::checked(main, main.input(name, ty.clone())?)?;
            let value = match bytes.filter(|_| baked.binary_search(&index).is_ok()) {
                Some(bytes) => Tensor::from_bytes(ty.dtype, &ty.shape, bytes)?.into(),
                None => input,
            };
            frame.bind(self.slot(name)?, value);
        }
        let values = frame.import_tensors(&self.main.outputs)?;
        let mut outputs = self.outputs.iter().zip(values);
        outputs.try_for_each(|(output, value)| main.output(&output.name, main.expr(value)))
    }
}
