//! Content hashes, which name constants and cache entries and detect damage.

use std::fmt::{self, Display};
use std::hash::{Hash, Hasher};

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;
use twox_hash::XxHash3_128;

/// A 128-bit hash. It guards against accidents, not against forgery.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Digest(pub u128);

impl Digest {
    /// The digest of `bytes`.
    pub fn of_bytes(bytes: &[u8]) -> Self {
        Self(XxHash3_128::oneshot(bytes))
    }

    /// The digest of a value, which holds for one build of Tremula.
    pub fn of(value: &impl Hash) -> Self {
        let mut digester = Digester::default();
        value.hash(&mut digester);
        digester.digest()
    }
}

impl Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", self.0)
    }
}

/// Builds a [`Digest`] from many small values.
#[derive(Default)]
pub struct Digester(SmallVec<[u8; 256]>);

impl Digester {
    /// The digest of everything hashed so far.
    pub fn digest(&self) -> Digest {
        Digest::of_bytes(&self.0)
    }
}

impl Hasher for Digester {
    #[inline]
    fn write(&mut self, bytes: &[u8]) {
        self.0.extend_from_slice(bytes);
    }

    fn finish(&self) -> u64 {
        self.digest().0 as u64
    }
}
