//! One rank on libraries that do nothing, and meters for what a call costs the calling thread.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::path::{Path, PathBuf};

use nccl::{Communicator, Config, DeviceBuffer, Runtime, Stream};

use crate::mock::{Calls, Mock};

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: every request goes to the system's allocator unchanged. The trait's own `realloc` and
// `alloc_zeroed` call `alloc`, so they are counted too.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise, passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, ptr: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise, passed on.
        unsafe { System.dealloc(ptr, layout) }
    }
}

/// Rank 0 of 2.
pub struct Rig {
    pub comm: Communicator,
    pub stream: Stream,
    pub meters: Meters,
}

/// The call counters of two mocks, which stay loaded while this lives.
pub struct Meters {
    nccl: Calls,
    cuda: Calls,
}

#[derive(Clone, Copy, Debug)]
pub struct Cost {
    pub allocations: usize,
    pub cuda_calls: usize,
    /// The operations that reached NCCL.
    pub ops: usize,
}

impl Rig {
    pub fn libnccl() -> PathBuf {
        Mock::nccl().build()
    }

    pub fn new() -> Self {
        Self::on(0)
    }

    pub fn on(ordinal: usize) -> Self {
        let (libnccl, libcudart) = (Self::libnccl(), Mock::cudart().build());
        // SAFETY: the mocks behave as the libraries do, for what is asked of them here.
        let runtime = unsafe { Runtime::load(&libnccl, &libcudart) }.unwrap();
        let (device, id) = (
            runtime.device(ordinal).unwrap(),
            runtime.unique_id().unwrap(),
        );
        Self {
            comm: Communicator::init(&device, &id, 0, 2, &Config::default()).unwrap(),
            stream: Stream::new(&device).unwrap(),
            meters: Meters::of(&libnccl, &libcudart),
        }
    }

    pub fn buffer(&self) -> DeviceBuffer<f32> {
        DeviceBuffer::zeros(&self.stream, 1024).unwrap()
    }
}

impl Meters {
    pub fn of(nccl: &Path, cuda: &Path) -> Self {
        Self {
            nccl: Calls::of(nccl),
            cuda: Calls::of(cuda),
        }
    }

    pub fn cost_of(&self, work: impl FnOnce()) -> Cost {
        let before = (ALLOCATIONS.get(), self.cuda.get(), self.nccl.get());
        work();
        Cost {
            allocations: ALLOCATIONS.get() - before.0,
            cuda_calls: self.cuda.get() - before.1,
            ops: self.nccl.get() - before.2,
        }
    }
}
