//! Recurrent layers, as loops over time. The inputs of all steps are projected in one product.

use tremula_ir::{DType, Expr, Result, Span, Type, ensure};

use super::activation::Activation;
use super::indexing::{checked, reverse_sequences, unwrapped};
use super::looping::{Iteration, is_long, rolled};
use super::quantize::dequantized;
use super::util::{dims, plus, require_float, require_unrollable, select, stack, unsqueezed};
use super::{Domain, Operator, Outputs, general, outputs};
use crate::node::{Node, required};

/// The attributes of a layer, after its own.
macro_rules! attributes {
    ($own:literal) => {
        concat!(
            $own,
            " activation_alpha activation_beta clip hidden_size layout=0|1 output_sequence \
             direction=forward|reverse|bidirectional activations=Relu|Tanh|Sigmoid|Affine|\
             LeakyRelu|ThresholdedRelu|ScaledTanh|HardSigmoid|Elu|Softsign|Softplus"
        )
    };
}

pub(super) const OPERATORS: &[Operator] = &[
    general("RNN", 1, 6, |node| layer(node, &RNN)).with(attributes!("")),
    general("GRU", 1, 6, |node| layer(node, &GRU)).with(attributes!("linear_before_reset")),
    general("LSTM", 1, 8, |node| layer(node, &LSTM)).with(attributes!("input_forget")),
    general("DynamicQuantizeLSTM", 1, 12, |node| layer(node, &LSTM))
        .in_domain(Domain::Microsoft)
        .with(attributes!("input_forget")),
];

const BIASES: usize = 3;
const LENGTHS: usize = 4;
const FIRST_STATE: usize = 5;
const PEEPHOLES: usize = 7;
/// In a quantised layer, each of the two matrices has a scale and a zero point from here on.
const FIRST_SCALE: usize = 8;

/// The hidden state, then the cell state if there is one.
type States<'p> = Vec<Expr<'p>>;

struct Kind {
    gates: usize,
    states: usize,
    activations: &'static [&'static str],
    /// From the projected input and the states to the next states.
    step: for<'p> fn(&Cell<'p>, Expr<'p>, &[Expr<'p>]) -> Result<States<'p>>,
}

const RNN: Kind = Kind { gates: 1, states: 1, activations: &["Tanh"], step: rnn_step };
const GRU: Kind = Kind { gates: 3, states: 1, activations: &["Sigmoid", "Tanh"], step: gru_step };
const LSTM: Kind =
    Kind { gates: 4, states: 2, activations: &["Sigmoid", "Tanh", "Tanh"], step: lstm_step };

/// Those of each direction in turn.
fn activations<'a>(node: Node<'a>, kind: &Kind, directions: usize) -> Result<Vec<Activation<'a>>> {
    let defaults = kind.activations.repeat(directions);
    let names = match node.texts("activations")? {
        Some(names) => names.iter().map(String::as_str).collect(),
        None => defaults.clone(),
    };
    ensure!(
        names.len() >= defaults.len(),
        "it needs {} activations, not {names:?}",
        defaults.len()
    );
    let list = |name| node.floats(name).map(|x| x.unwrap_or_default().iter().map(|&x| x.into()));
    let (mut alphas, mut betas) = (list("activation_alpha")?, list("activation_beta")?);
    let with_parameters = |name| Activation::new(name, || alphas.next(), || betas.next());
    Ok(names.into_iter().map(with_parameters).collect())
}

/// Whether the matrices are transposed bytes, and multiply what is rounded to bytes.
fn is_quantised(node: Node<'_>) -> bool {
    node.step.operator.domain() == Domain::Microsoft
}

/// `x` as the layer's products see it.
fn as_factor<'p>(node: Node<'p>, x: Expr<'p>) -> Result<Expr<'p>> {
    if !is_quantised(node) {
        return Ok(x);
    }
    let [bytes, scale, zero] = x.quantise()?;
    dequantized(bytes, scale, Some(zero))
}

/// One direction of a layer.
#[derive(Clone)]
struct Cell<'p> {
    node: Node<'p>,
    size: usize,
    /// `[size, gates · size]`
    recurrence: Expr<'p>,
    recurrent_bias: Option<Expr<'p>>,
    peepholes: Option<Expr<'p>>,
    activations: Vec<Activation<'p>>,
}

impl<'p> Cell<'p> {
    /// The columns of `x` for `count` gates from `first` on.
    fn gates(&self, x: Expr<'p>, first: usize, count: usize) -> Result<Expr<'p>> {
        x.narrow(x.rank() - 1, Span::new(first * self.size, count * self.size))
    }

    /// What the state `h` adds to `count` gates from `first` on.
    fn recur(&self, h: Expr<'p>, first: usize, count: usize) -> Result<Expr<'p>> {
        let bias = self.recurrent_bias.map(|bias| self.gates(bias, first, count));
        let h = as_factor(self.node, h)?;
        plus(h.matmul(self.gates(self.recurrence, first, count)?)?, bias.transpose()?)
    }

    fn activate(&self, function: usize, x: Expr<'p>) -> Result<Expr<'p>> {
        let clipped = self.node.float("clip")?.map_or(Ok(x), |bound| x.max(-bound)?.min(bound))?;
        self.activations[function].apply(clipped)
    }
}

fn rnn_step<'p>(cell: &Cell<'p>, x: Expr<'p>, states: &[Expr<'p>]) -> Result<States<'p>> {
    Ok(vec![cell.activate(0, (x + cell.recur(states[0], 0, 1))?)?])
}

fn gru_step<'p>(cell: &Cell<'p>, x: Expr<'p>, states: &[Expr<'p>]) -> Result<States<'p>> {
    let h = states[0];
    let gates = cell.activate(0, (cell.gates(x, 0, 2)? + cell.recur(h, 0, 2))?)?;
    let (update, reset) = (cell.gates(gates, 0, 1)?, cell.gates(gates, 1, 1)?);
    let memory = match cell.node.flag("linear_before_reset")? {
        true => reset * cell.recur(h, 2, 1),
        false => cell.recur((reset * h)?, 2, 1),
    };
    let candidate = cell.activate(1, (cell.gates(x, 2, 1)? + memory)?)?;
    Ok(vec![(((1.0 - update)? * candidate)? + update * h)?])
}

/// The gates are input, output, forget and cell, in that order.
fn lstm_step<'p>(cell: &Cell<'p>, x: Expr<'p>, states: &[Expr<'p>]) -> Result<States<'p>> {
    let (gates, c) = ((x + cell.recur(states[0], 0, 4))?, states[1]);
    let gate = |index: usize, c: Expr<'p>| {
        let peek = cell.peepholes.map(|peepholes| cell.gates(peepholes, index, 1)? * c);
        cell.activate(0, plus(cell.gates(gates, index, 1)?, peek.transpose()?)?)
    };
    let input = gate(0, c)?;
    let forget = if cell.node.flag("input_forget")? { 1.0 - input } else { gate(2, c) }?;
    let c = ((forget * c)? + input * cell.activate(1, cell.gates(gates, 3, 1)?))?;
    Ok(vec![(gate(1, c)? * cell.activations[2].apply(c))?, c])
}

/// A layer's input, with time first, and the sizes that its parameters must have.
struct Layer<'p> {
    node: Node<'p>,
    kind: &'static Kind,
    x: Expr<'p>,
    directions: usize,
    size: usize,
    is_batch_first: bool,
}

fn layer(node: Node<'_>, kind: &'static Kind) -> Result<Outputs> {
    let (input, is_batch_first) = (require_float(node.input(0)?)?, node.flag("layout")?);
    let x = input.widen()?.move_axis(usize::from(is_batch_first), 0)?;
    dims::<3>(x)?;
    let backwards: &[bool] = match node.text_or("direction", "forward")? {
        "forward" => &[false],
        "reverse" => &[true],
        _ => &[false, true],
    };
    let columns = dims::<3>(node.input(2)?)?[if is_quantised(node) { 1 } else { 2 }];
    let size = node.count("hidden_size", Some(columns as i64))?;
    let layer = Layer { node, kind, x, directions: backwards.len(), size, is_batch_first };
    let runs = backwards.iter().enumerate().map(|(index, &backwards)| layer.run(index, backwards));
    let runs = runs.collect::<Result<Vec<_>>>()?;
    let output = |index: usize| {
        let of_each_direction: Vec<_> = runs.iter().map(|run| run[index]).collect();
        let batch_axis = of_each_direction[0].rank() - 1;
        let joined = stack(&of_each_direction, batch_axis - 1)?;
        let arranged = if is_batch_first { joined.move_axis(batch_axis, 0)? } else { joined };
        Ok(arranged.cast(input.dtype())?.into())
    };
    (0..=kind.states).map(output).collect()
}

impl<'p> Layer<'p> {
    /// One direction's part of an optional input, which must have `shape`.
    fn part(&self, index: usize, direction: usize, shape: &[usize]) -> Result<Option<Expr<'p>>> {
        let Some(x) = self.node.optional(index)? else { return Ok(None) };
        let is_state = (FIRST_STATE..PEEPHOLES).contains(&index);
        let axis = usize::from(is_state && self.is_batch_first);
        let mut expected = Type::new(self.node.input_type(0)?.dtype, shape);
        expected.shape.insert(axis, self.directions);
        ensure!(x.ty() == expected, "input {index} should be {expected}, not {}", x.ty());
        select(x.widen()?, axis, direction).map(Some)
    }

    /// One direction's weights in input `index`, as the right operand of a product.
    fn matrix(
        &self,
        index: usize,
        direction: usize,
        [rows, width]: [usize; 2],
    ) -> Result<Expr<'p>> {
        if !is_quantised(self.node) {
            let weights = self.part(index, direction, &[width, rows])?;
            return required(weights, "weights")?.transpose_matrices();
        }
        let (bytes, expected) = (self.node.input(index)?, [self.directions, rows, width]);
        ensure!(dims(bytes)? == expected, "input {index} is {}, not {expected:?}", bytes.ty());
        let parameter = |offset: usize| {
            let x = self.node.input(FIRST_SCALE + 2 * (index - 1) + offset)?;
            let x = x.reshape(&[self.directions, x.count() / self.directions])?;
            unsqueezed(x.broadcast_to(&[self.directions, width])?, 1)
        };
        select(dequantized(bytes, parameter(0)?, Some(parameter(1)?))?, 0, direction)
    }

    /// The cell of one direction, and the projected inputs of all its steps.
    fn cell(&self, direction: usize, x: Expr<'p>) -> Result<(Cell<'p>, Expr<'p>)> {
        let Self { node, kind, size, .. } = *self;
        let width = kind.gates * size;
        let matrix = |index, rows| self.matrix(index, direction, [rows, width]);
        let biases = self.part(BIASES, direction, &[2 * width])?;
        let bias =
            |start| biases.map(|biases| biases.narrow(0, Span::new(start, width))).transpose();
        let cell = Cell {
            node,
            size,
            recurrence: matrix(2, size)?,
            recurrent_bias: bias(width)?,
            peepholes: self.part(PEEPHOLES, direction, &[3 * size])?,
            activations: activations(node, kind, self.directions)?
                .split_off(direction * kind.activations.len()),
        };
        Ok((cell, plus(as_factor(node, x)?.matmul(matrix(1, x.shape()[2])?)?, bias(0)?)?))
    }

    /// The hidden states of all steps, then the last states.
    fn run(&self, direction: usize, backwards: bool) -> Result<Vec<Expr<'p>>> {
        let ([steps, batch, _], builder) = (dims(self.x)?, self.node.builder());
        let as_column = |x| checked(unwrapped(x, steps + 1)?, steps + 1)?.reshape(&[batch, 1]);
        let lengths = self.node.optional(LENGTHS)?.map(as_column).transpose()?;
        let oriented = |x: Expr<'p>| match lengths {
            _ if !backwards => Ok(x),
            Some(lengths) => reverse_sequences(x, 0, 1, lengths),
            None => x.reverse(0),
        };
        let (cell, projected) = self.cell(direction, oriented(self.x)?)?;
        let state_type = self.x.ty().with_shape(&[batch, self.size]);
        let initial = |index| {
            match (self.part(FIRST_STATE + index, direction, &state_type.shape)?, lengths) {
                (None, _) => builder.full(&state_type, 0),
                // A sequence of no steps ends with zeros, as in ONNX Runtime.
                (Some(given), Some(lengths)) => given.zero_where(lengths.equal(0)?),
                (Some(given), None) => Ok(given),
            }
        };
        let states = (0..self.kind.states).map(initial).collect::<Result<States<'p>>>()?;
        let mut results = cell.over_time(self.kind, projected, states, lengths)?;
        results.rotate_right(1);
        results[0] = oriented(results[0])?;
        Ok(results)
    }
}

impl<'p> Cell<'p> {
    /// The last states, then the hidden states of all steps. `lengths` is a column.
    fn over_time(
        &self,
        kind: &Kind,
        projected: Expr<'p>,
        mut states: States<'p>,
        lengths: Option<Expr<'p>>,
    ) -> Result<Vec<Expr<'p>>> {
        let steps = projected.shape()[0];
        if is_long(self.node, steps) {
            return self.in_a_loop(kind, projected, &states, lengths);
        }
        if steps == 0 {
            states.push(states[0].broadcast_to(&[0, projected.shape()[1], self.size])?);
            return Ok(states);
        }
        require_unrollable(steps, "time steps")?;
        let mut history = Vec::new();
        for step in 0..steps {
            let is_running = lengths.map(|lengths| lengths.greater(step as i64)).transpose()?;
            states = self.advance(kind, select(projected, 0, step)?, &states, is_running)?;
            history.extend(states.pop());
        }
        states.push(stack(&history, 0)?);
        Ok(states)
    }

    fn in_a_loop(
        &self,
        kind: &Kind,
        projected: Expr<'p>,
        states: &[Expr<'p>],
        lengths: Option<Expr<'p>>,
    ) -> Result<Vec<Expr<'p>>> {
        let optional = [self.recurrent_bias, self.peepholes, lengths];
        let fixed = [projected, self.recurrence].into_iter().chain(optional.into_iter().flatten());
        let operands = (states, &fixed.collect::<Vec<_>>()[..]);
        rolled(self.node.builder(), projected.shape()[0], operands, |iteration| {
            let Iteration { index, carried, fixed, .. } = iteration;
            let mut rest = fixed[2..].iter().copied();
            let [recurrent_bias, peepholes, lengths] =
                optional.map(|x| x.and_then(|_| rest.next()));
            let cell = Self { recurrence: fixed[1], recurrent_bias, peepholes, ..self.clone() };
            let is_running = lengths.map(|lengths| lengths.greater(index)).transpose()?;
            cell.advance(kind, fixed[0].gather(0, index)?, &carried, is_running)
        })
    }

    /// The next states, then the output. A sequence that has ended keeps its states, and gives zeros.
    fn advance(
        &self,
        kind: &Kind,
        x: Expr<'p>,
        states: &[Expr<'p>],
        is_running: Option<Expr<'p>>,
    ) -> Result<Vec<Expr<'p>>> {
        let mut next = (kind.step)(self, x, states)?;
        next.push(next[0]);
        let Some(is_running) = is_running else { return Ok(next) };
        let ended = states.iter().copied().chain([next[0].zeros_like()?]);
        next.into_iter()
            .zip(ended)
            .map(|(next, ended)| next.where_else(is_running, ended))
            .collect()
    }
}

/// PopART's own LSTM, which gives the hidden states and the last cell state.
///
/// Its inputs are the data, weights `[4, inputs + size, size]`, biases `[4, size]`, the hidden and
/// the cell state as `[2, batch, size]`, and lengths. Its gates are forget, input, cell and output.
pub(super) fn packed_lstm(node: Node<'_>) -> Result<Outputs> {
    let (input, weights) = (require_float(node.input(0)?)?, node.input(1)?.widen()?);
    let ([_, batch, inputs], [gates, rows, size]) = (dims(input)?, dims(weights)?);
    let fits = gates == 4 && rows == inputs + size;
    ensure!(fits, "the weights {} do not fit {}", weights.ty(), input.ty());
    let order = node.builder().vector(&[1i64, 3, 0, 2])?;
    let weights = weights.gather(0, order)?.move_axis(0, 1)?.reshape(&[rows, 4 * size])?;
    let bias = |x: Expr<'_>| node.builder().expr(x.id()).widen()?.gather(0, order);
    let bias = node.optional(2)?.map(|x| bias(x)?.reshape(&[4 * size])).transpose()?;
    let projected = plus(input.widen()?.matmul(weights.narrow(0, Span::new(0, inputs))?)?, bias)?;
    let zeros = || node.builder().full(&weights.ty().with_shape(&[2, batch, size]), 0);
    let initial = node.optional(3)?.map_or_else(zeros, Expr::widen)?.reshape(&[2, batch, size])?;
    let lengths =
        node.optional(4)?.map(|x| x.cast(DType::I64)?.reshape(&[batch, 1])).transpose()?;
    let cell = Cell {
        node,
        size,
        recurrence: weights.narrow(0, Span::new(inputs, size))?,
        recurrent_bias: None,
        peepholes: None,
        activations: activations(node, &LSTM, 1)?,
    };
    let states = vec![select(initial, 0, 0)?, select(initial, 0, 1)?];
    let results = cell.over_time(&LSTM, projected, states, lengths)?;
    let hidden = results[if node.int_or("outputFullSequence", 1)? != 0 { 2 } else { 0 }];
    outputs([hidden.cast(input.dtype())?, results[1].cast(input.dtype())?])
}
