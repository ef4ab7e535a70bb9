//! What XLA guarantees of an instruction, and the importers index by. A damaged module may break it.
//!
//! The IR's own type rules check the rest.

use tremula_ir::{Error, Result, Shape, Type, ensure};

use crate::frame::{Node, Value};
use crate::proto::{IndexingDimensions, WindowDimension, sizes};

/// No window, group or padding is larger, so products of two cannot overflow.
const MAX_EXTENT: u64 = i32::MAX as u64;

/// The most words in the state of a random generator.
const MAX_STATE: usize = 16;

pub(super) fn check(node: &Node) -> Result<()> {
    let hlo = node.hlo;
    let operand = |index: usize| {
        let missing = || Error::invalid(format!("{} has no operand {index}", hlo.opcode));
        node.operands.get(index).ok_or_else(missing)
    };
    let ty = |index| Result::Ok(operand(index).and_then(Value::array)?.ty());
    let rank = |index| ty(index).map(|ty| ty.rank());
    let (axes, count) = (&hlo.dimensions[..], node.operands.len());
    let is_one_axis = |rank| axes.len() == 1 && are_axes(&[axes], rank);
    let ranks_agree = || node.all().map(|all| all.iter().all(|x| x.rank() == all[0].rank()));
    let is_well_formed = match &*hlo.opcode {
        "add-dependency" | "copy" | "custom-call" | "opt-barrier" | "while" => count >= 1,
        "batch-norm-grad" => {
            are_axes(&[&[hlo.feature_index]], rank(0)?) && ty(0)?.shape == ty(4)?.shape
        }
        "batch-norm-inference" | "batch-norm-training" => {
            are_axes(&[&[hlo.feature_index]], rank(0)?)
        }
        "broadcast" => axes.len() == rank(0)? && are_axes(&[axes], node.ty()?.rank()),
        "concatenate" | "sort" => is_one_axis(rank(0)?) && ranks_agree()?,
        "conditional" => count >= 2 && rank(0)? == 0,
        "convolution" => is_convolution(node, [rank(0)?, rank(1)?, node.ty()?.rank()]),
        "dot" => {
            let n = &hlo.dot_dimension_numbers;
            are_axes(&[&n.lhs_batch_dimensions, &n.lhs_contracting_dimensions], rank(0)?)
                && are_axes(&[&n.rhs_batch_dimensions, &n.rhs_contracting_dimensions], rank(1)?)
        }
        "dynamic-slice" => count == 1 + rank(0)? && fits(&node.ty()?.shape, &ty(0)?),
        "dynamic-update-slice" => count == 2 + rank(0)? && fits(&ty(1)?.shape, &ty(0)?),
        "gather" => {
            fits(&sizes(&hlo.gather_slice_sizes), &ty(0)?)
                && indexed_rank(&hlo.gather_dimension_numbers, rank(0)?, rank(1)?).is_some()
        }
        "get-dimension-size" => is_one_axis(rank(0)?),
        "iota" => is_one_axis(node.ty()?.rank()),
        "pad" => {
            let padding = &hlo.padding_config.dimensions;
            let edges = padding.iter().flat_map(|x| [x.edge_padding_low, x.edge_padding_high]);
            padding.len() == rank(0)? && edges.map(i64::unsigned_abs).all(|x| x <= MAX_EXTENT)
        }
        "reduce" => {
            are_axes(&[axes], rank(0)?) && (count != 4 || hlo.shape.tuple_shapes.len() == 2)
        }
        "reduce-window" => are_windows(&hlo.window.dimensions, rank(0)?),
        "rng-bit-generator" => hlo.shape.tuple_shapes.len() == 2 && ty(0)?.count() <= MAX_STATE,
        "scatter" => is_scatter(&hlo.scatter_dimension_numbers, &ty(0)?, rank(1)?, &ty(2)?),
        "select-and-scatter" => {
            are_windows(&hlo.window.dimensions, rank(0)?) && rank(1)? == rank(0)?
        }
        "set-dimension-size" => is_one_axis(rank(0)?) && rank(1)? == 0,
        "topk" => rank(0)? > 0,
        "transpose" => is_permutation(&[axes], rank(0)?),
        _ => true,
    };
    ensure!(is_well_formed, "the operands of {} do not fit its attributes", hlo.opcode);
    Ok(())
}

/// Whether the lists name no axis twice, and none beyond `rank`.
fn are_axes(lists: &[&[u64]], rank: usize) -> bool {
    let mut is_free = vec![true; rank];
    sizes(&lists.concat()).iter().all(|&axis| is_free.get_mut(axis).is_some_and(std::mem::take))
}

fn is_permutation(lists: &[&[u64]], rank: usize) -> bool {
    lists.concat().len() == rank && are_axes(lists, rank)
}

fn fits(block: &[usize], whole: &Type) -> bool {
    block.len() == whole.rank() && block.iter().zip(&whole.shape).all(|(part, size)| part <= size)
}

fn are_windows(windows: &[WindowDimension], count: usize) -> bool {
    let is_sound = |x: &WindowDimension| {
        let steps = [x.size, x.stride, x.window_dilation, x.base_dilation];
        steps.iter().all(|step| (1..=MAX_EXTENT).contains(step))
            && x.padding_low.unsigned_abs().max(x.padding_high.unsigned_abs()) <= MAX_EXTENT
    };
    windows.len() == count && windows.iter().all(is_sound)
}

fn is_convolution(node: &Node, [input, kernel, output]: [usize; 3]) -> bool {
    let (hlo, n) = (node.hlo, &node.hlo.convolution_dimension_numbers);
    let orders = [
        ([n.input_batch_dimension, n.input_feature_dimension], &n.input_spatial_dimensions),
        ([n.output_batch_dimension, n.output_feature_dimension], &n.output_spatial_dimensions),
        (
            [n.kernel_input_feature_dimension, n.kernel_output_feature_dimension],
            &n.kernel_spatial_dimensions,
        ),
    ];
    (input == kernel && input == output)
        && orders.iter().all(|(outer, spatial)| is_permutation(&[outer, spatial], input))
        && are_windows(&hlo.window.dimensions, input - 2)
        && hlo.feature_group_count.max(hlo.batch_group_count) <= MAX_EXTENT
}

/// The rank of what is gathered or scattered, if the numbers fit an operand and its indices.
fn indexed_rank(n: &IndexingDimensions, operand: usize, indices: usize) -> Option<usize> {
    let with_vector = indices + usize::from(n.index_vector_dim == indices as u64);
    let dropped = [&n.collapsed_slice_dims[..], &n.operand_batching_dims];
    let rank = with_vector.checked_sub(1)? + n.offset_dims.len();
    let fits = are_axes(&[&[n.index_vector_dim], &n.start_indices_batching_dims], with_vector)
        && are_axes(&[&n.start_index_map, &n.operand_batching_dims], operand)
        && are_axes(&dropped, operand)
        && are_axes(&[&n.offset_dims], rank)
        && n.start_indices_batching_dims.len() == n.operand_batching_dims.len()
        && dropped.concat().len() + n.offset_dims.len() == operand;
    fits.then_some(rank)
}

fn is_scatter(n: &IndexingDimensions, operand: &Type, indices: usize, updates: &Type) -> bool {
    indexed_rank(n, operand.rank(), indices) == Some(updates.rank())
        && fits(&scattered_slice(n, operand.rank(), &updates.shape), operand)
}

/// The shape of one slice of a scatter, with as many axes as its operand.
pub(super) fn scattered_slice(n: &IndexingDimensions, rank: usize, updates: &[usize]) -> Shape {
    let mut slice = Shape::from_elem(1, rank);
    let windows = super::indexing::window_axes(rank, n).into_iter();
    windows.zip(sizes(&n.offset_dims)).for_each(|(axis, offset)| slice[axis] = updates[offset]);
    slice
}
