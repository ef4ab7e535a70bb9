//! A segment under construction, and the choice of layouts.
//!
//! Every value is a strided view of some storage, so reshapes, transposes, slices and broadcasts
//! cost nothing. A kernel takes any layout that it can, and lays its output out like its input.
//! Only where it cannot is a copy made. That is how channels stay last from one convolution to the
//! next, and how heads are split and joined without moving.

use std::cmp::Reverse;

use rustc_hash::FxHashMap;
use tremula_ir::ops::inverse_permutation;
use tremula_ir::{DType, Graph, Layout, Literal, Node, Op, Origin, Shape, Span, Type, ValueId};
use tremula_kernels::{Kernel, copy_layouts};
use tremula_runtime::{Action, Operand, Part, Place, Step};

use super::Shared;
use super::memory::VirtualBuffer;
use super::products::shared_right_operands;
use crate::weights::{Form, Weight, is_worth_a_weight};

/// Where the elements of a value are.
#[derive(Clone)]
pub(super) struct View {
    pub(super) storage: Storage,
    pub(super) dtype: DType,
    pub(super) layout: Layout,
}

#[derive(Clone)]
pub(super) enum Storage {
    /// A virtual buffer, by index.
    Buffer(usize),
    /// A constant, which becomes a weight when a step reads it.
    Constant(Literal),
    /// A weight, by index.
    Weight(usize),
}

impl View {
    pub(super) fn of_constant(literal: Literal) -> Self {
        let (dtype, layout) = (literal.ty().dtype, Layout::row_major(&literal.ty().shape));
        Self { storage: Storage::Constant(literal), dtype, layout }
    }

    /// Other elements of the same storage.
    pub(super) fn with(&self, layout: Layout) -> Self {
        Self { storage: self.storage.clone(), dtype: self.dtype, layout }
    }

    pub(super) fn permuted(&self, axes: &[usize]) -> Self {
        self.with(self.layout.permuted(axes))
    }

    pub(super) fn shape(&self) -> &[usize] {
        &self.layout.shape
    }

    pub(super) fn ty(&self) -> Type {
        Type::new(self.dtype, self.shape())
    }

    /// Whether neighbours along `axis` are adjacent in memory.
    pub(super) fn is_adjacent_along(&self, axis: usize) -> bool {
        self.layout.shape[axis] == 1 || self.layout.strides[axis] == 1
    }
}

/// The order of axes for a result computed from `inputs`: that of the largest that is not constant.
pub(super) fn dominant_order(inputs: &[View]) -> Shape {
    let weight = |view: &&View| {
        Reverse((matches!(view.storage, Storage::Buffer(_)), view.layout.distinct_count()))
    };
    inputs.iter().min_by_key(weight).map(|view| view.layout.order()).unwrap_or_default()
}

/// `order` with `axis` moved to the end.
pub(super) fn with_innermost(order: impl IntoIterator<Item = usize>, axis: usize) -> Shape {
    order.into_iter().filter(|&other| other != axis).chain([axis]).collect()
}

pub(super) struct Draft<'a, 's> {
    pub(super) shared: &'s mut Shared<'a>,
    pub(super) graph: &'a Graph,
    pub(super) buffers: Vec<VirtualBuffer>,
    /// Their `Place::Frame`s hold the indices of virtual buffers.
    pub(super) steps: Vec<Step>,
    /// The ops being lowered.
    pub(super) parts: Vec<Part>,
    /// The matrices that several products share in packed form, and that form once it is made.
    pub(super) packings: FxHashMap<ValueId, Option<View>>,
    views: Vec<Option<View>>,
}

impl<'a, 's> Draft<'a, 's> {
    pub(super) fn new(shared: &'s mut Shared<'a>, graph: &'a Graph) -> Self {
        let (buffers, steps, parts) = Default::default();
        let (packings, views) = (shared_right_operands(graph), vec![None; graph.value_count()]);
        Self { shared, graph, buffers, steps, parts, packings, views }
    }

    pub(super) fn view(&self, value: ValueId) -> View {
        self.views[value.index()].clone().expect("values are lowered before their uses")
    }

    pub(super) fn define(&mut self, value: ValueId, view: View) {
        self.views[value.index()] = Some(view);
    }

    /// Says which nodes the next steps are for.
    pub(super) fn begin<'n>(&mut self, nodes: impl IntoIterator<Item = &'n Node>) {
        let shown = nodes.into_iter().filter(|node| !matches!(node.op, Op::Reshape(_)));
        self.parts =
            shown.map(|node| Part { op: op_name(&node.op), origin: node.origin.clone() }).collect();
    }

    pub(super) fn add_buffer(
        &mut self,
        buffer: VirtualBuffer,
        dtype: DType,
        layout: Layout,
    ) -> View {
        self.buffers.push(buffer);
        View { storage: Storage::Buffer(self.buffers.len() - 1), dtype, layout }
    }

    /// A new, dense buffer whose axes nest in `order`.
    pub(super) fn allocate(&mut self, ty: &Type, order: &[usize]) -> View {
        self.add_buffer(
            VirtualBuffer::temporary(ty.bytes()),
            ty.dtype,
            Layout::dense(&ty.shape, order),
        )
    }

    pub(super) fn allocate_row_major(&mut self, ty: &Type) -> View {
        self.allocate(ty, &(0..ty.rank()).collect::<Shape>())
    }

    pub(super) fn operand(&mut self, view: View) -> Operand {
        let place = match view.storage {
            Storage::Buffer(index) => Place::Frame(index),
            Storage::Weight(index) => Place::Weight(index),
            Storage::Constant(literal) => {
                Place::Weight(self.shared.weight(Weight { literal, form: Form::AsIs }))
            }
        };
        Operand { place, dtype: view.dtype, layout: view.layout }
    }

    pub(super) fn step(&mut self, action: Action, operands: impl IntoIterator<Item = View>) {
        let operands = operands.into_iter().map(|view| self.operand(view)).collect();
        self.steps.push(Step { action, operands, parts: self.parts.clone() });
    }

    pub(super) fn kernel(&mut self, kernel: Kernel, operands: impl IntoIterator<Item = View>) {
        self.step(Action::Kernel(kernel), operands);
    }

    /// Copies between views of one shape, as part of the ops being lowered.
    pub(super) fn copy(&mut self, source: &View, target: &View) {
        if target.layout.count() > 0 {
            let layouts = copy_layouts(&source.layout, &target.layout);
            self.kernel(
                Kernel::Copy,
                [source, target].into_iter().zip(layouts).map(|(view, layout)| view.with(layout)),
            );
        }
    }

    /// Adds steps that only prepare an operand of the ops being lowered, under the name `op`.
    pub(super) fn aside<T>(&mut self, op: &str, add_steps: impl FnOnce(&mut Self) -> T) -> T {
        let origin = self.parts.first().map_or_else(Origin::default, |part| part.origin.clone());
        let parts = std::mem::replace(&mut self.parts, vec![Part { op: op.to_owned(), origin }]);
        let result = add_steps(self);
        self.parts = parts;
        result
    }

    /// Copies only because a step needs its operand elsewhere.
    pub(super) fn relocate(&mut self, source: &View, target: &View) {
        self.aside("Copy", |draft| draft.copy(source, target));
    }

    /// A dense copy that steps may write to. The memory planner drops it if `view` dies here.
    pub(super) fn writable_copy(&mut self, view: &View, order: &[usize]) -> View {
        let copy = self.allocate(&view.ty(), order);
        self.relocate(view, &copy);
        copy
    }

    /// `view`, dense with its axes in `order`, and copied only if it is not.
    pub(super) fn dense(&mut self, view: &View, order: &[usize]) -> View {
        let wanted = Layout::dense(view.shape(), order);
        if view.layout.has_strides_of(&wanted) || wanted.count() == 0 {
            return view.with(Layout { offset: view.layout.offset, ..wanted });
        }
        match &view.storage {
            Storage::Constant(literal)
                if is_worth_a_weight(wanted.count(), literal.ty().count()) =>
            {
                let weight = Weight {
                    literal: literal.clone(),
                    form: Form::Arranged(view.layout.permuted(order)),
                };
                View {
                    storage: Storage::Weight(self.shared.weight(weight)),
                    dtype: view.dtype,
                    layout: wanted,
                }
            }
            _ => self.writable_copy(view, order),
        }
    }

    pub(super) fn row_major(&mut self, view: &View) -> View {
        self.dense(view, &(0..view.layout.rank()).collect::<Shape>())
    }

    /// `view` with adjacent elements along `axis`. Broadcasts along other axes stay broadcasts.
    pub(super) fn adjacent_along(&mut self, view: &View, axis: usize) -> View {
        if view.is_adjacent_along(axis) {
            return view.clone();
        }
        let rank = view.layout.rank();
        let repeated = (0..rank).filter(|&other| other != axis && !view.layout.varies_along(other));
        let distinct = repeated
            .fold(view.layout.clone(), |layout, other| layout.narrowed(other, Span::new(0, 1)));
        let copy = self.dense(&view.with(distinct), &with_innermost(0..rank, axis));
        copy.with(copy.layout.broadcast(view.shape()))
    }

    /// `view` under another shape, and copied only if strides cannot describe that.
    pub(super) fn reshaped(&mut self, view: &View, shape: &[usize]) -> View {
        if let Some(layout) = view.layout.reshaped(shape) {
            return view.with(layout);
        }
        let kept = innermost_kept(&view.layout, shape)
            .and_then(|layout| Some((layout.reshaped(view.shape())?, layout)));
        let (order, layout) = match kept {
            Some((before, after)) => (before.order(), after),
            None => ((0..view.layout.rank()).collect(), Layout::row_major(shape)),
        };
        self.dense(view, &order).with(layout)
    }

    /// `view` with its axes in `order`, as rows `[outer, axis, inner]`, if strides can describe that.
    pub(super) fn around(view: &View, order: &[usize], axis: usize) -> Option<View> {
        let (layout, place) = (view.layout.permuted(order), inverse_permutation(order)[axis]);
        let (outer, inner) = (&layout.shape[..place], &layout.shape[place + 1..]);
        let view = view.with(layout.reshaped(&[
            outer.iter().product(),
            layout.shape[place],
            inner.iter().product(),
        ])?);
        view.is_adjacent_along(2).then_some(view)
    }
}

/// A dense layout of `shape` that keeps the innermost axis of `source` innermost, if the reshape
/// leaves that axis whole. Upsampling then keeps channels last.
fn innermost_kept(source: &Layout, shape: &[usize]) -> Option<Layout> {
    let innermost = source.order().into_iter().rfind(|&axis| source.varies_along(axis))?;
    let outline =
        |shape: &[usize], axis: usize| (shape[..axis].iter().product::<usize>(), shape[axis]);
    let axis =
        (0..shape.len()).find(|&axis| outline(shape, axis) == outline(&source.shape, innermost))?;
    Some(Layout::dense(shape, &with_innermost(0..shape.len(), axis)))
}

/// The name of an op in reports.
pub(crate) fn op_name(op: &Op) -> String {
    match op {
        Op::Unary(op) => format!("{op:?}"),
        Op::Binary(op) => format!("{op:?}"),
        Op::Compare(op) => format!("{op:?}"),
        Op::Reduce(reduce) => format!("Reduce{:?}", reduce.op),
        Op::Pool(pool) => format!("{:?}Pool", pool.op),
        other => other.name().to_owned(),
    }
}
