//! Page-locked host memory: allocating it, keeping it for reuse, and freeing it once the device is
//! done with it.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::{mem, ptr};

use cuda_sys::cudaHostAllocPortable;

use super::reaper::Reaper;
use crate::Result;
use crate::native::{Context, Marker, Ptr, cuda};
use crate::sync::{Mutex, lock};

/// The most bytes of staging blocks that a device keeps for reuse.
const KEPT_BYTES: usize = 64 << 20;
const SMALLEST_BLOCK: usize = 4 << 10;

/// A device's staging blocks, by size.
pub(crate) struct HostPool {
    pub(super) reaper: Arc<Reaper>,
    kept: Mutex<BTreeMap<usize, VecDeque<Block>>>,
}

impl HostPool {
    pub fn new(context: Arc<Context>) -> Self {
        Self {
            reaper: Reaper::new(context),
            kept: Mutex::default(),
        }
    }

    /// A new block with unspecified contents, aligned for any element.
    pub(super) fn allocate(&self, bytes: usize) -> Result<Block> {
        let context = &self.reaper.context;
        let _entered = context.enter()?;
        let mut ptr = ptr::null_mut();
        // SAFETY: the out-pointer is valid.
        unsafe {
            cuda!(
                context.libs,
                cudaHostAlloc(&mut ptr, bytes.max(1), cudaHostAllocPortable)
            )
        }
        .map_err(|error| {
            error.during(format!(
                "allocating {bytes} bytes of page-locked host memory"
            ))
        })?;
        Ok(Block {
            ptr: Ptr(ptr.cast()),
            bytes,
            usage: Usage::Idle,
            reaper: self.reaper.clone(),
        })
    }

    /// A block of at least `bytes` that the device is not using.
    pub(super) fn take(&self, bytes: usize) -> Result<Block> {
        self.reaper.context.libs.epoch.check()?;
        let bytes = bytes.next_power_of_two().max(SMALLEST_BLOCK);
        if let Some(blocks) = lock(&self.kept).get_mut(&bytes)
            && let Some(oldest) = blocks.pop_front()
        {
            if oldest.usage.is_over() {
                return Ok(oldest);
            }
            blocks.push_back(oldest);
        }
        self.allocate(bytes)
    }

    pub(super) fn keep(&self, block: Block) {
        let mut kept = lock(&self.kept);
        if kept
            .iter()
            .map(|(bytes, blocks)| bytes * blocks.len())
            .sum::<usize>()
            < KEPT_BYTES
        {
            kept.entry(block.bytes).or_default().push_back(block);
        }
    }
}

/// One page-locked allocation. It is freed after it is dropped and its last copy has run.
pub(super) struct Block {
    pub ptr: Ptr<*mut u8>,
    bytes: usize,
    pub usage: Usage,
    reaper: Arc<Reaper>,
}

pub(super) enum Usage {
    Idle,
    Until(Arc<Marker>),
    /// A copy was enqueued with no marker behind it, so the block is never reused or freed.
    Unknown,
}

impl Usage {
    fn is_over(&self) -> bool {
        match self {
            Self::Idle => true,
            Self::Until(marker) => matches!(marker.is_reached(), Ok(true)),
            Self::Unknown => false,
        }
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        let (ptr, usage) = (self.ptr, mem::replace(&mut self.usage, Usage::Idle));
        self.reaper.push(move |context| {
            let idle = match &usage {
                Usage::Idle => Ok(true),
                Usage::Until(marker) => marker.is_reached(),
                Usage::Unknown => return true,
            };
            if matches!(idle, Ok(true)) {
                let ptr = { ptr }.0.cast();
                // SAFETY: the block came from `cudaHostAlloc`, and neither host nor device uses it.
                let _ = unsafe { cuda!(context.libs, cudaFreeHost(ptr)) };
            }
            !matches!(idle, Ok(false))
        });
    }
}
