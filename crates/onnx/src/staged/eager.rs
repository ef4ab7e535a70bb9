//! One node, evaluated by importing it with its actual inputs as constants.

use tremula_ir::{Builder, Literal, ProgramBuilder, Result, Tensor};

use super::{Datum, Place, Scope};
use crate::Mode;
use crate::body::{Body, Slot};
use crate::frame::{Frame, Value};

/// Runs a subgraph on arguments.
type Run<'a> = &'a dyn Fn(&Body, Vec<Datum>) -> Result<Vec<Datum>>;

/// The results of the node at `place`.
pub(super) fn evaluate(
    place: Place<'_>,
    scope: &Scope<'_>,
    run: Run<'_>,
) -> Result<Vec<(Slot, Datum)>> {
    let program = ProgramBuilder::default();
    let call = |frame: &Frame<'_>, body: &Body, arguments: Vec<Value>| {
        let arguments = arguments.iter().map(|value| datum(frame, value));
        let results = run(body, arguments.collect::<Result<_>>()?)?;
        Ok(results.iter().map(|result| value(frame.builder, result)).collect())
    };
    let frame = Frame::new(place.model, program.main(), Mode::AsWritten).eager(&call);
    let mut outside = |slot| Ok(scope.get(slot).map(|datum| value(frame.builder, datum)));
    place.import(&frame, place.start, &mut outside)?;
    let result = |slot| Ok((slot, datum(&frame, &frame.value(slot)?)?));
    let results: Result<_> = place.results(place.start + 1).map(result).collect();
    results.map_err(|error| error.at(&place.step(place.start).origin))
}

fn value(builder: Builder<'_>, datum: &Datum) -> Value {
    let literal = |tensor: &Tensor| Literal::by_address(tensor.clone());
    match datum {
        Datum::Tensor(tensor) => Value::Constant(literal(tensor)),
        Datum::Sequence(items) => {
            Value::Sequence(items.iter().map(|x| builder.constant(literal(x)).id()).collect())
        }
        Datum::Absent => Value::Absent,
    }
}

fn datum(frame: &Frame<'_>, value: &Value) -> Result<Datum> {
    match value {
        Value::Sequence(items) => {
            let items = items.iter().map(|&item| frame.elements(&Value::Tensor(item)));
            items.collect::<Result<_>>().map(Datum::Sequence)
        }
        Value::Absent => Ok(Datum::Absent),
        Value::Constant(_) | Value::Tensor(_) => frame.elements(value).map(Datum::Tensor),
    }
}
