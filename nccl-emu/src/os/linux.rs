//! Memfds and futexes.
//!
//! A peer opens a memfd through `/proc/PID/fd`. That needs no socket and no helper thread, the
//! kernel allows it to the same user only, and a kill leaves nothing behind.

use std::ffi::{CString, c_int};
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::free_list::FreeList;
pub(crate) use super::huge::prepare;
use super::{ALIGNMENT, Address, Segment, huge, random};
use crate::sync::lock;

/// A freed block of this size goes back to the system. Smaller ones keep their pages for reuse.
const RELEASE_FROM: usize = 4 << 20;

/// Sleeps until a wake or the limit, unless `word` has changed. May return early.
pub(crate) fn sleep_while(word: &AtomicU32, value: u32, limit: Duration) {
    let limit = libc::timespec {
        tv_sec: limit.as_secs().min(3600) as _,
        tv_nsec: limit.subsec_nanos() as _,
    };
    // SAFETY: both pointers are valid for the call, which only reads them.
    unsafe {
        libc::syscall(
            libc::SYS_futex,
            word.as_ptr(),
            libc::FUTEX_WAIT,
            value,
            &limit,
        )
    };
}

pub(crate) fn wake_all(word: &AtomicU32) {
    // SAFETY: the call only uses the address as a key.
    unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), libc::FUTEX_WAKE, c_int::MAX) };
}

fn name(token: u64) -> String {
    format!("nccl-emu-{token:016x}")
}

/// The path of the segment, if the process that made it still has it.
fn find(address: Address) -> io::Result<String> {
    let path = format!("/proc/{}/fd/{}", address.pid, address.fd);
    let expected = format!("/memfd:{}", name(address.token));
    if fs::read_link(&path)?
        .to_string_lossy()
        .starts_with(&expected)
    {
        Ok(path)
    } else {
        Err(ErrorKind::NotFound.into())
    }
}

/// Whether the process that made a segment still has it. A zombie has not, and a forked child's
/// copy doesn't count, as it is under another pid.
pub(crate) fn is_open(address: Address) -> bool {
    // To all but root, the descriptors of a zombie are out of bounds rather than missing.
    !find(address)
        .is_err_and(|e| matches!(e.kind(), ErrorKind::NotFound | ErrorKind::PermissionDenied))
}

pub(super) struct Mapping {
    pub base: *mut u8,
    pub len: usize,
    /// Only the maker holds the descriptor, so a process has none per peer.
    _file: Option<File>,
}

// SAFETY: a mapping is plain memory, tied to no thread, and hands out only raw pointers.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    pub fn create(token: u64, len: usize) -> io::Result<(Mapping, u32)> {
        // Past this limit the kernel doesn't just refuse: it sends a signal that kills.
        if len as u64 > file_size_limit() {
            return Err(ErrorKind::FileTooLarge.into());
        }
        let name = CString::new(name(token))?;
        // SAFETY: the name is a C string.
        let fd = unsafe { libc::memfd_create(name.as_ptr(), libc::MFD_CLOEXEC) };
        if fd < 0 {
            return Err(io::Error::last_os_error());
        }
        // SAFETY: the descriptor is new, and nothing else owns it.
        let file = unsafe { File::from_raw_fd(fd) };
        file.set_len(len as u64)?;
        Ok((
            Mapping {
                base: map(&file, len)?,
                len,
                _file: Some(file),
            },
            fd as u32,
        ))
    }

    pub fn open(address: Address) -> io::Result<Mapping> {
        let file = File::options()
            .read(true)
            .write(true)
            .open(find(address)?)?;
        // The descriptor could have been closed and reused since it was found.
        find(Address {
            pid: std::process::id(),
            fd: file.as_raw_fd() as u32,
            ..address
        })?;
        let metadata = file.metadata()?;
        // The kernel would let root in.
        // SAFETY: `geteuid` has no precondition.
        if metadata.uid() != unsafe { libc::geteuid() } {
            return Err(ErrorKind::PermissionDenied.into());
        }
        let len = usize::try_from(metadata.len()).map_err(io::Error::other)?;
        Ok(Mapping {
            base: map(&file, len)?,
            len,
            _file: None,
        })
    }
}

fn file_size_limit() -> u64 {
    let mut limit = libc::rlimit64 {
        rlim_cur: u64::MAX,
        rlim_max: u64::MAX,
    };
    // SAFETY: the pointer is valid for a write.
    unsafe { libc::getrlimit64(libc::RLIMIT_FSIZE, &mut limit) };
    limit.rlim_cur
}

fn map(file: &File, len: usize) -> io::Result<*mut u8> {
    let base = huge::map(file, len)?;
    // A core dump would allocate every untouched page.
    // SAFETY: the range is the new mapping, and this advice changes no contents.
    unsafe { libc::madvise(base, len, libc::MADV_DONTDUMP) };
    Ok(base.cast())
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range is this mapping, and every user of it holds its `Segment`.
        unsafe { libc::munmap(self.base.cast(), self.len) };
    }
}

/// The memory of one device: a sparse segment that peers map once, whole.
pub(crate) struct Arena {
    segment: Arc<Segment>,
    free: Mutex<FreeList>,
    high_water: AtomicUsize,
}

/// With a gap after it, so that one allocation's end is never the next one's start.
fn block_len(len: usize) -> usize {
    len.next_multiple_of(ALIGNMENT) + ALIGNMENT
}

impl Arena {
    pub fn new(span: usize) -> io::Result<Arena> {
        Ok(Arena {
            segment: Segment::create(random()?, span)?,
            free: Mutex::new(FreeList::new(ALIGNMENT, span - ALIGNMENT)),
            high_water: AtomicUsize::new(0),
        })
    }

    pub fn address(&self) -> Address {
        self.segment.address()
    }

    /// What a peer passes to [`View::at`] to reach `ptr`.
    pub fn offset_of(&self, ptr: *const u8) -> u64 {
        (ptr.addr() - self.segment.base().addr()) as u64
    }

    pub fn allocate(&self, len: usize) -> Option<*mut u8> {
        let offset = lock(&self.free).take(block_len(len))?;
        self.high_water.fetch_max(offset + block_len(len), Relaxed);
        let ptr = self.segment.base().wrapping_add(offset);
        poison(ptr, len, false);
        poison(ptr.wrapping_add(len), block_len(len) - len, true);
        Some(ptr)
    }

    /// # Safety
    /// `ptr` and `len` are of one allocation of this arena, which nobody uses any more.
    pub unsafe fn release(&self, ptr: *mut u8, len: usize) {
        poison(ptr, block_len(len), true);
        if len >= RELEASE_FROM {
            // A multiple of every page size that Linux has.
            const PAGE: usize = 64 << 10;
            let skip = ptr.addr().next_multiple_of(PAGE) - ptr.addr();
            let pages = (len - skip) / PAGE * PAGE;
            // SAFETY: these pages lie within the allocation.
            unsafe { libc::madvise(ptr.add(skip).cast(), pages, libc::MADV_REMOVE) };
        }
        lock(&self.free).give(self.offset_of(ptr) as usize, block_len(len));
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        // Poison would outlive the mapping, and hit whatever is mapped there next.
        poison(self.segment.base(), *self.high_water.get_mut(), false);
    }
}

#[cfg(asan)]
fn poison(ptr: *const u8, len: usize, poisoned: bool) {
    unsafe extern "C" {
        fn __asan_poison_memory_region(ptr: *const u8, len: usize);
        fn __asan_unpoison_memory_region(ptr: *const u8, len: usize);
    }
    let mark = if poisoned {
        __asan_poison_memory_region
    } else {
        __asan_unpoison_memory_region
    };
    // SAFETY: the range lies in an arena, and only its shadow is written.
    unsafe { mark(ptr, len) }
}

#[cfg(not(asan))]
fn poison(_: *const u8, _: usize, _: bool) {}

/// A peer's arena.
pub(crate) struct View(Arc<Segment>);

impl View {
    pub fn open(address: Address) -> io::Result<View> {
        Segment::open(address).map(View)
    }

    /// `None` unless all `len` bytes are in the arena.
    pub fn at(&self, offset: u64, len: usize) -> Option<*const u8> {
        let offset = usize::try_from(offset).ok()?;
        (offset.checked_add(len)? <= self.0.len())
            .then(|| self.0.base().wrapping_add(offset).cast_const())
    }
}
