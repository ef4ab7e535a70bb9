//! Constants, which are shared by reference and computed only when their elements are needed.

use std::fmt::{self, Debug};
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::{Buffer, Digest, Error, Op, Result, Scalar, Tensor, Type, WeightFile};

/// Elements are hashed in pieces that stay in the second-level cache after they are read.
const HASHED_AT_ONCE: usize = 256 << 10;

/// Up to this many elements, computing a constant is as cheap as describing it.
const EAGER_COUNT: usize = 256;

/// Longer chains of derived constants are computed at once, which bounds recursion over them.
const MAX_DEPTH: usize = 32;

/// A constant tensor, named by a digest of its contents or of how it is derived.
///
/// Folding a weight makes a derived literal and copies nothing. Every specialisation of a model
/// derives the same digest, so the result is computed and stored once.
#[derive(Clone)]
pub struct Literal(Arc<Contents>);

struct Contents {
    ty: Type,
    digest: Digest,
    depth: usize,
    source: LiteralSource,
}

/// Where the elements of a [`Literal`] come from.
pub enum LiteralSource {
    /// They are in memory.
    Memory(Tensor),
    /// They are in a file, from an offset on.
    File(Arc<WeightFile>, u64),
    /// They are the only result of an op on other literals.
    Derived(Op, Vec<Literal>),
}

impl Literal {
    /// The literal that holds `tensor`.
    pub fn new(tensor: Tensor) -> Self {
        let pieces: Vec<_> =
            tensor.as_bytes().chunks(HASHED_AT_ONCE).map(Digest::of_bytes).collect();
        let (ty, digest) = (tensor.ty().clone(), Digest::of(&(tensor.ty(), pieces)));
        Self(Arc::new(Contents { ty, digest, depth: 0, source: LiteralSource::Memory(tensor) }))
    }

    /// As [`new`](Self::new), but named by where the elements lie, so they are not read.
    ///
    /// The name means nothing once the literal is dropped, so it must not reach a compiler.
    pub fn by_address(tensor: Tensor) -> Self {
        let (ty, address) = (tensor.ty().clone(), tensor.as_bytes().as_ptr().addr());
        let (digest, source) =
            (Digest::of(&("address", &ty, address)), LiteralSource::Memory(tensor));
        Self(Arc::new(Contents { ty, digest, depth: 0, source }))
    }

    /// The literal whose little-endian elements lie in `file` from `offset` on.
    ///
    /// They are read once, to be hashed, and not kept.
    pub fn in_file(ty: Type, file: Arc<WeightFile>, offset: u64) -> Result<Self> {
        let ty = ty.checked()?;
        let mut piece = vec![0; ty.bytes().min(HASHED_AT_ONCE)];
        let mut pieces = Vec::new();
        for start in (0..ty.bytes()).step_by(HASHED_AT_ONCE) {
            let piece = &mut piece[..HASHED_AT_ONCE.min(ty.bytes() - start)];
            file.read_at(offset.saturating_add(start as u64), piece)?;
            pieces.push(Digest::of_bytes(piece));
        }
        let (digest, source) = (Digest::of(&(&ty, pieces)), LiteralSource::File(file, offset));
        Ok(Self(Arc::new(Contents { ty, digest, depth: 0, source })))
    }

    /// The literal of type `ty` that the pure op `op` gives on `operands`.
    pub fn derived(op: Op, operands: Vec<Literal>, ty: Type) -> Result<Self> {
        let is_tiny = |x: &Literal| x.tensor().is_some() && x.ty().count() <= EAGER_COUNT;
        let eager = ty.count() <= EAGER_COUNT && operands.iter().all(is_tiny);
        let depth = 1 + operands.iter().map(|operand| operand.0.depth).max().unwrap_or(0);
        let digest = Digest::of(&(&op, &operands));
        let source = LiteralSource::Derived(op, operands);
        let lazy = Self(Arc::new(Contents { ty, digest, depth, source }));
        if eager || depth > MAX_DEPTH { lazy.evaluate().map(Self::new) } else { Ok(lazy) }
    }

    /// The element type and the shape.
    pub fn ty(&self) -> &Type {
        &self.0.ty
    }

    /// Literals with equal digests have equal elements.
    pub fn digest(&self) -> Digest {
        self.0.digest
    }

    /// Where the elements come from.
    pub fn source(&self) -> &LiteralSource {
        &self.0.source
    }

    /// The elements, if they are in memory already.
    pub fn tensor(&self) -> Option<&Tensor> {
        match self.source() {
            LiteralSource::Memory(tensor) => Some(tensor),
            LiteralSource::File(..) | LiteralSource::Derived(..) => None,
        }
    }

    /// The value of every element, if they are in memory and all have the same bits.
    pub fn uniform_value(&self) -> Option<Scalar> {
        let tensor = self.tensor()?;
        let bytes = tensor.as_bytes();
        let after_first = bytes.get(tensor.dtype().size()..)?;
        bytes.starts_with(after_first).then(|| tensor.get(0))
    }

    /// Reads or computes the elements. They are not kept.
    pub fn evaluate(&self) -> Result<Tensor> {
        self.evaluate_with(&mut FxHashMap::default())
    }

    fn evaluate_with(&self, computed: &mut FxHashMap<Digest, Tensor>) -> Result<Tensor> {
        if let Some(tensor) = computed.get(&self.digest()) {
            return Ok(tensor.clone());
        }
        let tensor = match self.source() {
            LiteralSource::Memory(tensor) => return Ok(tensor.clone()),
            LiteralSource::File(file, offset) => {
                let mut buffer = Buffer::zeroed(self.ty().bytes())?;
                file.read_at(*offset, &mut buffer)?;
                Tensor::from_buffer(self.ty().clone(), buffer)?
            }
            LiteralSource::Derived(op, operands) => {
                let operands = operands.iter().map(|operand| operand.evaluate_with(computed));
                let results = op.evaluate(&operands.collect::<Result<Vec<_>>>()?)?;
                let result = results.into_iter().find(|result| result.ty() == self.ty());
                result.ok_or_else(|| Error::internal(format!("{op} gave no {}", self.ty())))?
            }
        };
        computed.insert(self.digest(), tensor.clone());
        Ok(tensor)
    }
}

impl From<Tensor> for Literal {
    fn from(tensor: Tensor) -> Self {
        Self::new(tensor)
    }
}

impl Hash for Literal {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.digest().hash(state);
    }
}

impl Debug for Literal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} #{}", self.ty(), self.digest())
    }
}
