//! Turns names into slots and nodes into steps, inlining functions on the way.

use std::collections::HashMap;

use smallvec::smallvec;
use tremula_ir::{Error, Origin, Result, ensure, interrupt};

use super::refusals::Refusals;
use super::tensors::{Stored, TensorReader};
use crate::body::{Body, Slot, Slots, Step};
use crate::ops::{self, IDENTITY};
use crate::proto::{
    AttributeProto, FunctionProto, GraphProto, Message, ModelProto, NodeProto, OperatorSetIdProto,
    TensorProto,
};
use crate::{Domain, Operator, Summary, notes};

/// How deep subgraphs and functions may nest. This also catches functions that call themselves.
const MAX_DEPTH: usize = 32;

/// How much inlining may copy, which allows about a million nodes.
const MAX_INLINED_BYTES: usize = 256 << 20;

/// The name of a domain. The default one has two.
pub(crate) fn domain_name(domain: &str) -> &str {
    if domain.is_empty() { Domain::Onnx.name() } else { domain }
}

pub(super) fn describe(origin: &Origin) -> String {
    origin.description().unwrap_or_default().to_owned()
}

/// The names of one graph or one use of a function.
pub(super) struct Scope<'s, 'a> {
    /// `None` for an input of a function that its caller leaves out.
    names: HashMap<&'a str, Option<Slot>>,
    /// A subgraph sees the names around it. A function does not.
    outer: Option<&'s Scope<'s, 'a>>,
    pub context: &'s Context<'a>,
    depth: usize,
}

/// What the main graph or a function shares with its subgraphs.
#[derive(Default)]
pub(super) struct Context<'a> {
    opsets: &'a [OperatorSetIdProto],
    /// The attributes that a function was called with, then its defaults.
    pub arguments: Vec<(&'a str, &'a AttributeProto)>,
    /// The node of the main graph or of a subgraph that the function is inlined for.
    caller: Option<Origin>,
}

impl<'s, 'a> Scope<'s, 'a> {
    fn new(outer: Option<&'s Self>, context: &'s Context<'a>, depth: usize) -> Result<Self> {
        ensure!(depth <= MAX_DEPTH, "subgraphs and functions nest more than {MAX_DEPTH} deep");
        Ok(Self { names: HashMap::new(), outer, context, depth })
    }

    /// The slot that `name` stands for. The empty name stands for none.
    fn find(&self, name: &str) -> Result<Option<Slot>> {
        if name.is_empty() {
            return Ok(None);
        }
        let mut scopes = std::iter::successors(Some(self), |scope| scope.outer);
        let undefined = || Error::invalid(format!("nothing defines the tensor {name:?}"));
        scopes.find_map(|scope| scope.names.get(name).copied()).ok_or_else(undefined)
    }

    fn find_all(&self, names: &[String]) -> Result<Slots> {
        names.iter().map(|name| self.find(name)).collect()
    }

    fn find_required(&self, name: &str) -> Result<Slot> {
        self.find(name)?.ok_or_else(|| Error::invalid(format!("the tensor {name:?} has no value")))
    }

    fn origin_of(&self, node: &NodeProto) -> Result<Origin> {
        let own = notes::place(node);
        let tags = notes::tags(node).map_err(|error| error.at(&Origin::new(&*own)))?;
        Ok(match &self.context.caller {
            Some(caller) => Origin::new(format!("{own} of {}", describe(caller)))
                .tagged(notes::nested(tags, caller.tags())),
            None => Origin::new(own).tagged(tags),
        })
    }
}

pub(super) struct Resolver<'a> {
    opsets: &'a [OperatorSetIdProto],
    /// By domain, name and overload.
    functions: HashMap<[&'a str; 3], &'a FunctionProto>,
    reader: TensorReader<'a>,
    /// Before IR version 4, a subgraph lists its initializers as inputs, though none is passed.
    lists_initializers: bool,
    inlined_bytes: usize,
    /// One for each slot.
    pub constants: Vec<Option<Stored<'a>>>,
    pub refusals: Refusals,
    pub summary: Summary,
}

impl<'a> Resolver<'a> {
    pub fn new(model: &'a ModelProto, reader: TensorReader<'a>) -> Self {
        let entry = |f: &'a FunctionProto| ([domain_name(&f.domain), &f.name, &f.overload], f);
        Self {
            opsets: &model.opset_import,
            functions: model.functions.iter().map(entry).collect(),
            reader,
            lists_initializers: model.ir_version < 4,
            inlined_bytes: 0,
            constants: Vec::new(),
            refusals: Refusals::default(),
            summary: Summary::default(),
        }
    }

    /// The main graph and its names.
    pub fn main_graph(&mut self, graph: &'a GraphProto) -> Result<(Body, HashMap<String, Slot>)> {
        let context = Context { opsets: self.opsets, ..Context::default() };
        let mut scope = Scope::new(None, &context, 0)?;
        let body = self.graph(graph, &mut scope)?;
        let names = scope.names.into_iter().filter_map(|(name, slot)| Some((name.into(), slot?)));
        Ok((body, names.collect()))
    }

    pub fn subgraph(&mut self, graph: &'a GraphProto, outer: &Scope<'_, 'a>) -> Result<Body> {
        let mut scope = Scope::new(Some(outer), outer.context, outer.depth + 1)?;
        let mut body = self.graph(graph, &mut scope)?;
        if self.lists_initializers {
            body.inputs.retain(|input| self.constants[input.0].is_none());
        }
        let declare = |output| super::declaration(output, "output", &mut Refusals::default());
        body.declared_outputs = graph.output.iter().map(declare).collect();
        Ok(body)
    }

    fn graph(&mut self, graph: &'a GraphProto, scope: &mut Scope<'_, 'a>) -> Result<Body> {
        let first = Slot(self.constants.len());
        let inputs = graph.input.iter().map(|input| self.define(&input.name, scope));
        let inputs = inputs.collect::<Result<_>>()?;
        for tensor in &graph.initializer {
            self.initializer(tensor, scope)?;
        }
        for values in graph.sparse_initializer.iter().filter_map(|sparse| sparse.values.as_ref()) {
            self.refusals.add("a sparse initializer".into(), || format!("{:?}", values.name));
            self.define(&values.name, scope)?;
        }
        let mut steps = Vec::with_capacity(graph.node.len());
        self.nodes(&graph.node, scope, &mut steps)?;
        let outputs = graph.output.iter().map(|output| scope.find_required(&output.name));
        Body::new(steps, inputs, outputs.collect::<Result<_>>()?, first)
    }

    fn define(&mut self, name: &'a str, scope: &mut Scope<'_, 'a>) -> Result<Slot> {
        let slot = Slot(self.constants.len());
        self.constants.push(None);
        ensure!(scope.names.insert(name, Some(slot)).is_none(), "{name:?} is defined twice");
        Ok(slot)
    }

    /// Nested functions can make a small file stand for exponentially many nodes.
    fn count_inlined(&mut self, bytes: usize) -> Result<()> {
        self.inlined_bytes += bytes;
        if self.inlined_bytes > MAX_INLINED_BYTES {
            return Err(Error::unsupported("the model is too large with its functions inlined"));
        }
        Ok(())
    }

    fn initializer(&mut self, tensor: &'a TensorProto, scope: &mut Scope<'_, 'a>) -> Result<()> {
        let input = scope.names.get(tensor.name.as_str()).copied().flatten();
        let slot = match input.filter(|slot| self.constants[slot.0].is_none()) {
            Some(input) => input,
            None => self.define(&tensor.name, scope)?,
        };
        let origin = Origin::new(format!("initializer {:?}", tensor.name));
        let stored = self.tensor(tensor, &origin)?;
        if let Some(ty) = stored.as_ref().map(Stored::ty) {
            self.summary.parameter_count += ty.count();
            self.summary.parameter_bytes += ty.bytes();
        }
        self.constants[slot.0] = stored;
        Ok(())
    }

    /// The elements of `tensor`, unless their type is refused.
    pub fn tensor(
        &mut self,
        tensor: &'a TensorProto,
        origin: &Origin,
    ) -> Result<Option<Stored<'a>>> {
        let dtype = self.refusals.dtype(tensor.data_type.into(), || describe(origin));
        let stored = dtype.map(|dtype| self.reader.locate(tensor, dtype));
        stored.transpose().map_err(|error| error.at(origin))
    }

    fn nodes(
        &mut self,
        nodes: &'a [NodeProto],
        scope: &mut Scope<'_, 'a>,
        steps: &mut Vec<Step>,
    ) -> Result<()> {
        // All names come first, since the nodes may be out of order.
        for name in nodes.iter().flat_map(|node| &node.output).filter(|name| !name.is_empty()) {
            self.define(name, scope)?;
        }
        nodes.iter().try_for_each(|node| {
            interrupt::check()?;
            let origin = scope.origin_of(node)?;
            self.node(node, &origin, scope, steps).map_err(|error| error.at(&origin))
        })
    }

    fn node(
        &mut self,
        node: &'a NodeProto,
        origin: &Origin,
        scope: &Scope<'_, 'a>,
        steps: &mut Vec<Step>,
    ) -> Result<()> {
        if scope.context.caller.is_some() {
            let attributes = scope.context.attributes_of(node).map(|(_, x)| x.encoded_len());
            let copied = node.encoded_len() + attributes.sum::<usize>() + describe(origin).len();
            self.count_inlined(size_of::<Step>() + copied)?;
        }
        let domain = domain_name(&node.domain);
        if let Some(function) = self.functions.get(&[domain, &node.op_type, &node.overload]) {
            return self.inline(function, node, origin, scope, steps);
        }
        let Some((operator, opset)) = self.operator(node, origin, scope)? else {
            return self.survey_subgraphs(node, scope);
        };
        let (inputs, outputs) = (scope.find_all(&node.input)?, scope.find_all(&node.output)?);
        let most = operator.max_inputs();
        ensure!(inputs.iter().skip(most).all(Option::is_none), "it takes at most {most} inputs");
        if let ("Constant", &[Some(output)]) = (operator.name(), &outputs[..]) {
            self.constants[output.0] = self.constant(node, origin, scope)?;
            return Ok(());
        }
        let attributes = self.attributes(node, (operator, opset), origin, scope)?;
        let (origin, marks) = (origin.clone(), notes::Marks::of(node));
        steps.push(Step { operator, opset, inputs, outputs, attributes, origin, marks });
        Ok(())
    }

    /// The operator of `node` and the version of its domain, unless it is refused.
    fn operator(
        &mut self,
        node: &NodeProto,
        origin: &Origin,
        scope: &Scope<'_, 'a>,
    ) -> Result<Option<(&'static Operator, i64)>> {
        let (domain, op) = (domain_name(&node.domain), &node.op_type);
        let name =
            if domain == Domain::Onnx.name() { op.clone() } else { format!("{domain}.{op}") };
        let Some(operator) = ops::find(domain, op) else {
            self.refusals.add(format!("op {name}"), || describe(origin));
            return Ok(None);
        };
        let mut opsets = scope.context.opsets.iter().chain(self.opsets);
        let opset = opsets.find(|opset| domain_name(&opset.domain) == domain).ok_or_else(|| {
            Error::invalid(format!("the model imports no opset of the domain {domain:?}"))
        })?;
        let (opset, known, own) = (opset.version, operator.domain().opsets(), operator.opsets());
        let refusal = if !known.contains(&opset) {
            format!(
                "opset {opset} of {domain} ({} to {} are supported)",
                known.start(),
                known.end()
            )
        } else if !own.contains(&opset) {
            format!("op {name} in opset {opset} (it exists from opset {})", own.start())
        } else {
            *self.summary.op_counts.entry(name).or_default() += 1;
            return Ok(Some((operator, opset)));
        };
        self.refusals.add(refusal, || describe(origin));
        Ok(None)
    }

    /// Looks for more to refuse inside a node that is refused.
    fn survey_subgraphs(&mut self, node: &'a NodeProto, scope: &Scope<'_, 'a>) -> Result<()> {
        let mut graphs =
            node.attribute.iter().flat_map(|x| x.g.as_deref().into_iter().chain(&x.graphs));
        graphs.try_for_each(|graph| self.subgraph(graph, scope).map(drop))
    }

    fn inline(
        &mut self,
        function: &'a FunctionProto,
        call: &'a NodeProto,
        origin: &Origin,
        outer: &Scope<'_, 'a>,
        steps: &mut Vec<Step>,
    ) -> Result<()> {
        let (inputs, outputs) = (function.input.len(), function.output.len());
        ensure!(
            call.input.len() <= inputs && call.output.len() <= outputs,
            "the function has {inputs} inputs and {outputs} outputs"
        );
        self.count_inlined(size_of::<Slot>() * (inputs + function.attribute_proto.len()))?;
        let defaults = function.attribute_proto.iter().map(|default| (&default.name[..], default));
        let context = Context {
            opsets: &function.opset_import,
            arguments: outer.context.attributes_of(call).chain(defaults).collect(),
            caller: outer.context.caller.clone().or_else(|| Some(origin.clone())),
        };
        let mut scope = Scope::new(None, &context, outer.depth + 1)?;
        let arguments = outer.find_all(&call.input)?.into_iter().chain(std::iter::repeat(None));
        scope.names.extend(function.input.iter().map(String::as_str).zip(arguments));
        self.nodes(&function.node, &mut scope, steps)?;
        for (result, output) in function.output.iter().zip(outer.find_all(&call.output)?) {
            if output.is_some() {
                steps.push(Step {
                    operator: &IDENTITY,
                    opset: *IDENTITY.opsets().end(),
                    inputs: smallvec![Some(scope.find_required(result)?)],
                    outputs: smallvec![output],
                    attributes: Vec::new(),
                    origin: origin.clone(),
                    marks: notes::Marks::of(call),
                });
            }
        }
        Ok(())
    }
}
