//! One graph as a segment: its parameters, a kernel for each group of nodes, and its outputs.

use tremula_ir::ops::{If, Loop};
use tremula_ir::{Error, Graph, GraphId, Layout, Literal, Node, Op, Origin, Result, Type, ValueId};
use tremula_kernels::Kernel;
use tremula_runtime::{Action, Parameter, Part, Role, Segment};

use super::draft::{Draft, View};
use super::fusion::{Group, groups};
use super::memory::{self, VirtualBuffer};
use super::{Shared, schedule};

/// How a graph is run, which decides where its outputs go.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Usage {
    /// Once, by a call or as the main graph.
    Call,
    /// As the body of a loop.
    Loop,
    /// As one side of a conditional.
    Branch,
    /// As a stage of a pipeline. It is called, but what it returns keeps its order of axes.
    Stage,
}

/// Where an output goes.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Route {
    /// To a parameter of its own.
    Returned,
    /// Over the input with this index.
    Over(usize),
    Nowhere,
}

impl Usage {
    /// The route of each output of `graph`. At most one goes over any input.
    pub(super) fn routes(self, graph: &Graph) -> Vec<Route> {
        match self {
            Self::Call | Self::Stage => graph
                .outputs
                .iter()
                .map(|output| output.updates.map_or(Route::Returned, Route::Over))
                .collect(),
            Self::Loop => {
                let mut is_fed = vec![false; graph.inputs.len()];
                let route = |input: usize| {
                    if std::mem::replace(&mut is_fed[input], true) {
                        Route::Nowhere
                    } else {
                        Route::Over(input)
                    }
                };
                Loop::fed_inputs(graph).into_iter().map(route).collect()
            }
            Self::Branch => {
                let mut routes = vec![Route::Returned; If::result_count(graph)];
                routes.resize(graph.outputs.len(), Route::Nowhere);
                routes
            }
        }
    }
}

pub(super) fn lower(shared: &mut Shared, id: GraphId, usage: Usage) -> Result<Segment> {
    let (program, graph) = (shared.program, &shared.program[id]);
    let (routes, mut draft) = (usage.routes(graph), Draft::new(shared, graph));
    let mut parameters = draft.inputs(id, &routes);
    let mut stores = Vec::new();
    let updates = graph.outputs.iter().zip(&routes).filter_map(|(output, route)| match *route {
        Route::Over(input) => Some((output.value, graph.inputs[input].value)),
        Route::Returned | Route::Nowhere => None,
    });
    for group in groups(program, graph, updates.collect()).into_iter().flatten() {
        tremula_ir::interrupt::check()?;
        let nodes: Vec<&Node> = group.nodes.iter().map(|&node| &graph[node]).collect();
        if matches!(nodes[0].op, Op::Store(_)) && draft.shared.options.group_host_transfers {
            stores.push(nodes[0]);
        } else {
            draft.store(&std::mem::take(&mut stores));
            draft.group(&group, &nodes).map_err(|error| error.at(&nodes[0].origin))?;
        }
    }
    draft.store(&stores);
    if usage == Usage::Stage {
        draft.keep_orders(id);
    }
    draft.outputs(id, &routes, &mut parameters);
    let Draft { steps, buffers, shared, .. } = draft;
    let steps = schedule::order(steps, &buffers, &shared.segments, shared.options.scheduling);
    let (steps, frame_size, temporaries) = memory::place(steps, &buffers);
    Ok(Segment { name: graph.name.clone(), parameters, frame_size, steps, temporaries })
}

impl Draft<'_, '_> {
    fn parameter(&mut self, place: (GraphId, usize), ty: &Type, buffer: VirtualBuffer) -> View {
        let order = self.shared.orders.get(&place);
        let layout = order.map_or(Layout::row_major(&ty.shape), |x| Layout::dense(&ty.shape, x));
        self.add_buffer(buffer, ty.dtype, layout)
    }

    fn inputs(&mut self, id: GraphId, routes: &[Route]) -> Vec<Parameter> {
        let graph = self.graph;
        let mut is_updated = vec![false; graph.inputs.len()];
        routes.iter().for_each(|route| {
            if let Route::Over(input) = route {
                is_updated[*input] = true
            }
        });
        let mut parameters = Vec::new();
        for (index, input) in graph.inputs.iter().enumerate() {
            let ty = graph.ty(input.value).clone();
            let view = self.parameter(
                (id, index),
                &ty,
                VirtualBuffer::incoming(ty.bytes(), index, is_updated[index]),
            );
            self.define(input.value, view);
            let role = if is_updated[index] || input.variable { Role::State } else { Role::Input };
            parameters.push(Parameter { name: input.name.clone(), ty, role });
        }
        parameters
    }

    /// Copies each output to its parameter. The memory planner drops the copies that it can.
    fn outputs(&mut self, id: GraphId, routes: &[Route], parameters: &mut Vec<Parameter>) {
        let outputs = || self.graph.outputs.iter().zip(routes);
        let (returned, updates): (Vec<_>, Vec<_>) =
            outputs().partition(|(_, route)| **route == Route::Returned);
        for (output, _) in returned {
            let (view, ty) = (self.view(output.value), self.graph.ty(output.value).clone());
            let index = parameters.len();
            let target =
                self.parameter((id, index), &ty, VirtualBuffer::outgoing(ty.bytes(), index));
            self.begin_output(&output.name);
            self.copy(&view, &target);
            parameters.push(Parameter { name: output.name.clone(), ty, role: Role::Output });
        }
        // Every update is set aside before any input is overwritten, since one may read another.
        let mut set_aside = Vec::new();
        for (output, route) in updates {
            if let Route::Over(input) = *route {
                self.begin_output(&output.name);
                let view = self.view(output.value);
                let copy = self.allocate_row_major(&view.ty());
                self.copy(&view, &copy);
                set_aside.push((&output.name, input, copy));
            }
        }
        for (name, input, view) in set_aside {
            let target = self.parameter(
                (id, input),
                &view.ty(),
                VirtualBuffer::outgoing(view.ty().bytes(), input),
            );
            self.begin_output(name);
            self.copy(&view, &target);
        }
    }

    fn begin_output(&mut self, name: &str) {
        self.parts =
            vec![Part { op: "Copy".to_owned(), origin: Origin::new(format!("output {name:?}")) }];
    }

    fn group(&mut self, group: &Group, nodes: &[&Node]) -> Result<()> {
        let (first, last, graph) = (nodes[0], nodes[nodes.len() - 1], self.graph);
        if let Some(view) = self.rearranged(first)? {
            self.define(first.results[0], view);
            return Ok(());
        }
        self.begin(nodes.iter().copied());
        let is_empty = |&result| graph.ty(result).count() == 0;
        let defined: Vec<ValueId> =
            group.side_results.iter().chain(&last.results).copied().collect();
        let results = match &first.op {
            op if op.is_pure() && defined.iter().all(is_empty) => {
                defined.iter().map(|&x| self.allocate_row_major(graph.ty(x))).collect()
            }
            Op::MatMul(_) => {
                vec![self.matmul(first, &group.tail, &graph.ty(last.results[0]).shape)]
            }
            Op::ByteProduct(_) => {
                vec![self.byte_product(first, &group.tail, graph.ty(last.results[0]))]
            }
            Op::Conv(op) => vec![self.conv(op, first, &group.tail)],
            op if op.is_elementwise() || matches!(op, Op::Reduce(_)) => {
                self.elementwise(nodes, &defined)
            }
            _ => self.alone(first)?,
        };
        defined.into_iter().zip(results).for_each(|(result, view)| self.define(result, view));
        Ok(())
    }

    /// The result of a node that computes nothing.
    fn rearranged(&mut self, node: &Node) -> Result<Option<View>> {
        let source = || self.view(node.operands[0]);
        Ok(Some(match &node.op {
            Op::Constant(op) => View::of_constant(self.shared.program[op.id].clone()),
            Op::Iota(_) => View::of_constant(Literal::derived(
                node.op.clone(),
                Vec::new(),
                self.graph.ty(node.results[0]).clone(),
            )?),
            Op::BitCast(op) => View { dtype: op.to, ..source() },
            Op::Transpose(op) => source().permuted(&op.axes),
            Op::Broadcast(op) => source().with(source().layout.broadcast(&op.shape)),
            Op::Slice(op) => source().with(source().layout.sliced(&op.spans)),
            Op::Reshape(op) => {
                let source = source();
                self.parts = vec![Part { op: "Reshape".to_owned(), origin: node.origin.clone() }];
                self.reshaped(&source, &op.shape)
            }
            _ => return Ok(None),
        }))
    }

    /// The results of a node that is never fused.
    fn alone(&mut self, node: &Node) -> Result<Vec<View>> {
        let x: Vec<View> = node.operands.iter().map(|&operand| self.view(operand)).collect();
        let types: Vec<&Type> = node.results.iter().map(|&result| self.graph.ty(result)).collect();
        Ok(vec![match &node.op {
            Op::Pool(op) => self.pool(op, &x[0], types[0]),
            Op::Softmax(op) => self.softmax(op, &x[0]),
            Op::LayerNorm(op) => self.layer_norm(op, &x),
            Op::LayerNormGradient(op) => self.layer_norm_gradient(&op.of, &x),
            Op::Attention(op) => return Ok(self.attention(op, &x, &types)),
            Op::AttentionGradient(op) => return Ok(self.attention(&op.of, &x, &types)),
            Op::PoolGradient(op) => self.pool_gradient(&op.of, &x[0], &x[1]),
            Op::ConvWeightGradient(op) => self.conv_weight_gradient(&op.of, &x[0], &x[1], types[0]),
            Op::Quantise(_) => return Ok(self.quantise(&x[0], &types)),
            Op::CumSum(op) => self.cumsum(op, &x[0]),
            Op::TopK(op) => return Ok(self.top_k(op, &x[0], &types)),
            Op::RandomBits(_) => self.random(Kernel::RandomBits, &x[0], types[0]),
            Op::RandomMask(op) => self.random(Kernel::RandomMask(op.threshold), &x[0], types[0]),
            Op::Concat(op) => self.concat(op, &x, types[0]),
            Op::Pad(op) => self.pad(op, &x[0], &x[1], (types[0], &x[0].layout.order())),
            Op::UpdateSlice(op) => self.update_slice(op, &x[0], &x[1]),
            Op::Gather(op) => self.gather(op, &x[0], &x[1], types[0]),
            Op::Scatter(op) => self.scatter(op, &x),
            Op::DynamicSlice(_) => self.dynamic_slice(&x[0], &x[1], types[0]),
            Op::DynamicUpdate(_) => self.dynamic_update(&x),
            Op::HalfProduct(op) => self.half_product(op, &x, types[0]),
            Op::Trap(op) => {
                self.trap(op, &x);
                return Ok(Vec::new());
            }
            Op::Load(op) => self.load(op, types[0]),
            Op::Store(_) => {
                self.store(&[node]);
                return Ok(Vec::new());
            }
            Op::Call(op) => return self.call((op.graph, Usage::Call), 1, &x),
            Op::Loop(op) => return self.call((op.body, Usage::Loop), op.count, &x),
            Op::If(op) => return self.branch(op, &x, &types),
            Op::Pipeline(op) => return self.pipeline(op, &x),
            Op::Collective(op) => return Ok(self.collective(op, &x, &types)),
            Op::ReplicaIndex(_) => self.filled_by(Action::ReplicaIndex, &[], types[0]),
            Op::RemoteLoad(op) => self.remote_load(op.buffer, &x[0], types[0]),
            Op::CodeCopy(op) => {
                self.step(super::code::action(&self.shared.copied, op), []);
                return Ok(Vec::new());
            }
            Op::RemoteStore(op) => {
                self.remote_store(op.buffer, &x[0], &x[1]);
                return Ok(Vec::new());
            }
            other => return Err(Error::internal(format!("{other} reached lowering"))),
        }])
    }
}
