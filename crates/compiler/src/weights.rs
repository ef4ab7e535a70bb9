//! A plan's weights: constants, each in the form that its kernel reads.

use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use serde::{Deserialize, Serialize};
use tremula_ir::{Buffer, Digest, Layout, Literal, LiteralSource, Result, Shape, Tensor};
use tremula_kernels::{
    Context, Target, TileSize, copy_strided, pack_bytes, pack_matrices, packed_byte_count,
    packed_count, transform_filters,
};

/// Up to this many elements, a constant costs a plan little, and may be computed at once.
pub(crate) const SMALL: usize = 16 << 10;

/// Smaller weights are quicker to make again than to find in a cache.
const MIN_STORED_BYTES: usize = 64 << 10;

/// Whole huge pages, so that no two threads fault on the same one.
const READ_AT_ONCE: usize = 4 << 20;

/// Whether `part` elements of a constant of `whole` are worth a weight of their own.
///
/// All of it is, and so is one of a few equal shares. Any other large slice is likely to follow a
/// symbolic size, and would be copied again for every shape.
pub(crate) fn is_worth_a_weight(part: usize, whole: usize) -> bool {
    const MAX_SHARES: usize = 16;
    part <= SMALL || (whole.is_multiple_of(part) && whole / part <= MAX_SHARES)
}

/// How to make one weight. Nothing is read or computed until it is [prepared](Self::prepare).
#[derive(Clone, Debug)]
pub struct Weight {
    pub(crate) literal: Literal,
    pub(crate) form: Form,
}

/// What is done to the elements of a literal.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Form {
    /// Nothing.
    AsIs,
    /// Those that the layout describes are put in its row-major order.
    Arranged(Layout),
    /// Those, taken as matrices of the given shape, are packed for products.
    Packed(Layout, Shape),
    /// Those, an int8 matrix, are packed for products of bytes.
    PackedBytes(Layout),
    /// Those, which are filters `[3, 3, inputs, outputs]`, are transformed for tiles of that size.
    Winograd(Layout, TileSize),
}

impl Weight {
    /// Weights with equal keys have equal bytes, whatever plan they are for.
    pub fn key(&self, target: Target) -> Digest {
        let packed_for =
            matches!(self.form, Form::Packed(..) | Form::Winograd(..)).then(|| target.name());
        Digest::of(&(&self.literal, &self.form, packed_for))
    }

    /// Its size in bytes.
    pub fn size(&self, target: Target) -> usize {
        let count = match &self.form {
            Form::AsIs => self.literal.ty().count(),
            Form::Arranged(layout) => layout.count(),
            Form::Packed(_, matrices) => packed_count(target, matrices),
            Form::PackedBytes(layout) => packed_byte_count(&layout.shape),
            Form::Winograd(layout, size) => size.transformed_count(target, &layout.shape),
        };
        count * self.literal.ty().dtype.size()
    }

    /// Whether a cache should keep it: it is large, and is not simply what the model's file holds.
    pub fn is_worth_storing(&self) -> bool {
        let bytes = |layout: &Layout| layout.count() * self.literal.ty().dtype.size();
        matches!(&self.form, Form::Packed(layout, _) | Form::PackedBytes(layout) | Form::Winograd(layout, _) if bytes(layout) >= MIN_STORED_BYTES)
    }

    /// Equal for weights that are made from the same elements, as tied ones are.
    pub fn source(&self) -> Digest {
        self.literal.digest()
    }

    /// Reads or folds the elements that the weight is made from.
    fn elements(&self, Context { threads, .. }: Context) -> Result<Tensor> {
        let LiteralSource::File(file, offset) = self.literal.source() else {
            return self.literal.evaluate();
        };
        let mut buffer = Buffer::zeroed(self.literal.ty().bytes())?;
        let chunks: Vec<_> = buffer.chunks_mut(READ_AT_ONCE).map(Mutex::new).collect();
        let failure = OnceLock::new();
        threads.run(chunks.len(), &|index| {
            let mut chunk = chunks[index].lock().unwrap_or_else(PoisonError::into_inner);
            if let Err(error) = file.read_at(offset + (index * READ_AT_ONCE) as u64, &mut chunk) {
                _ = failure.set(error);
            }
        });
        failure.into_inner().map_or(Ok(()), Err)?;
        Tensor::from_buffer(self.literal.ty().clone(), buffer)
    }

    /// Reads, folds and packs the weight.
    pub fn prepare(&self, context: Context) -> Result<Arc<Buffer>> {
        self.prepare_sharing(&mut None, context)
    }

    /// As [`prepare`](Self::prepare). `shared` keeps the elements for weights of the same source.
    pub fn prepare_sharing(
        &self,
        shared: &mut Option<Tensor>,
        context: Context,
    ) -> Result<Arc<Buffer>> {
        let mut elements = || -> Result<Tensor> {
            let tensor = shared.take().map_or_else(|| self.elements(context), Ok)?;
            Ok(shared.insert(tensor).clone())
        };
        // What stays is allocated first, so that the source leaves no hole in the heap below it.
        let mut data = match self.form {
            Form::AsIs => return Ok(elements()?.buffer().clone()),
            _ => Buffer::zeroed(self.size(context.target))?,
        };
        let tensor = elements()?;
        let (source, dtype) = (tensor.as_bytes(), tensor.dtype());
        let arrange = |layout: &Layout, into: &mut [u8]| {
            let target = (into, &Layout::row_major(&layout.shape));
            copy_strided(context, dtype, (source, layout), target);
        };
        let pack = |source: &[u8], layout: &Layout, into: &mut [u8]| {
            let (source, into) = (bytemuck::cast_slice(source), bytemuck::cast_slice_mut(into));
            pack_matrices(context, source, layout, into);
        };
        match &self.form {
            Form::AsIs => data.copy_from_slice(source),
            Form::Arranged(layout) => arrange(layout, &mut data),
            Form::Packed(layout, matrices) => match layout.reshaped(matrices) {
                Some(matrices) => pack(source, &matrices, &mut data),
                None => {
                    let mut arranged = Buffer::zeroed(layout.count() * dtype.size())?;
                    arrange(layout, &mut arranged);
                    pack(&arranged, &Layout::row_major(matrices), &mut data);
                }
            },
            Form::PackedBytes(layout) => pack_bytes(context, source, layout, &mut data),
            Form::Winograd(layout, size) => {
                let filters = (bytemuck::cast_slice(source), layout);
                transform_filters(context, *size, filters, bytemuck::cast_slice_mut(&mut data));
            }
        }
        Ok(Arc::new(data))
    }
}
