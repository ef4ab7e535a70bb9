//! Aligned memory whose allocation can fail without ending the process.

use std::alloc::{self, Layout};
use std::io::{self, Read};
use std::ops::{Deref, DerefMut};
use std::path::Path;
use std::ptr::NonNull;

use memmap2::MmapMut;

use crate::memory::Reservation;
use crate::{Error, Result};

const HUGE_PAGE: usize = 2 << 20;

/// Bytes that start on a cache line.
pub struct Buffer {
    start: NonNull<u8>,
    len: usize,
    owner: Owner,
    /// Memory that a file backs has none, since the system can page it out.
    _reservation: Option<Reservation>,
}

enum Owner {
    Heap(Layout),
    Mapping(#[expect(dead_code, reason = "held to be unmapped on drop")] MmapMut),
}

// SAFETY: a buffer owns its bytes, as a `Box<[u8]>` does.
unsafe impl Send for Buffer {}
// SAFETY: shared references only read.
unsafe impl Sync for Buffer {}

impl Buffer {
    /// The alignment of every buffer.
    pub const ALIGNMENT: usize = 64;

    /// `len` zero bytes, on huge pages if they fill one and the system has them.
    ///
    /// They count against the process's [limit](crate::memory).
    pub fn zeroed(len: usize) -> Result<Self> {
        let reservation = Reservation::new(len)?;
        let buffer = if len >= HUGE_PAGE { Self::on_huge_pages(len) } else { Self::on_heap(len) };
        let refused = || Error::io(format_args!("allocate {len} bytes"), "out of memory");
        let mut buffer = buffer.ok_or_else(refused)?;
        buffer._reservation = Some(reservation);
        Ok(buffer)
    }

    /// `len` zero bytes in a nameless file in `folder`, which the system pages in and out.
    pub fn in_file(folder: &Path, len: usize) -> Result<Self> {
        let map = || {
            let mut file = tempfile::tempfile_in(folder)?;
            // Written rather than sparse, so that a full disk is an error now and no signal later.
            io::copy(&mut io::repeat(0).take(len.max(1) as u64), &mut file)?;
            // SAFETY: the file has no name, so nothing else can change or shorten it.
            unsafe { MmapMut::map_mut(&file) }
        };
        let refused = |cause| Error::io(format!("keep a tensor in {}", folder.display()), cause);
        let mut buffer = Self::from_mapping(map().map_err(refused)?, 0);
        buffer.len = len;
        Ok(buffer)
    }

    /// An aligned copy of `bytes`.
    pub fn copy_of(bytes: &[u8]) -> Result<Self> {
        let mut buffer = Self::zeroed(bytes.len())?;
        buffer.copy_from_slice(bytes);
        Ok(buffer)
    }

    /// The bytes of `mapping` from `offset` on.
    ///
    /// # Panics
    /// If `offset` is past the end or is not a multiple of [`ALIGNMENT`](Self::ALIGNMENT).
    pub fn from_mapping(mut mapping: MmapMut, offset: usize) -> Self {
        let bytes = &mut mapping[offset..];
        assert!(bytes.as_ptr().addr().is_multiple_of(Self::ALIGNMENT));
        Self {
            len: bytes.len(),
            start: NonNull::from(bytes).cast(),
            owner: Owner::Mapping(mapping),
            _reservation: None,
        }
    }

    fn on_heap(len: usize) -> Option<Self> {
        let layout = Layout::from_size_align(len.max(1), Self::ALIGNMENT).ok()?;
        // SAFETY: the layout is not empty.
        let start = NonNull::new(unsafe { alloc::alloc_zeroed(layout) })?;
        Some(Self { start, len, owner: Owner::Heap(layout), _reservation: None })
    }

    fn on_huge_pages(len: usize) -> Option<Self> {
        let mapping = MmapMut::map_anon(len.checked_add(HUGE_PAGE)?).ok()?;
        let offset = mapping.as_ptr().align_offset(HUGE_PAGE);
        // Only whole huge pages are asked for, so that a tail costs no more memory than it uses.
        // A system without them refuses, and small pages serve.
        #[cfg(target_os = "linux")]
        let _ = mapping.advise_range(memmap2::Advice::HugePage, offset, len - len % HUGE_PAGE);
        let mut buffer = Self::from_mapping(mapping, offset);
        buffer.len = len;
        Some(buffer)
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: `owner` keeps `len` initialised bytes alive at `start`.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.len) }
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and `&mut self` makes the access unique.
        unsafe { std::slice::from_raw_parts_mut(self.start.as_ptr(), self.len) }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if let Owner::Heap(layout) = self.owner {
            // SAFETY: `on_heap` allocated `start` with this layout.
            unsafe { alloc::dealloc(self.start.as_ptr(), layout) }
        }
    }
}
