//! What happens before a C function runs: it may make a context, and a fault may hold it up.

use std::any::Any;
use std::ffi::{c_int, c_void};
use std::sync::Arc;

use cuda_sys::{cudaEvent_t, cudaMemPool_t, cudaStream_t};

use super::{Allocation, Device, Stream, context, device, event, pool};
use crate::fault::any_device_blocks;

/// An argument of a C function, with the name that it has in the list of functions.
type Argument<'a> = (&'static str, &'a dyn Any);

/// One call of a C function.
pub(crate) struct Call<'a> {
    pub function: &'static str,
    pub arguments: &'a [Argument<'a>],
}

impl Call<'_> {
    #[inline]
    pub fn before_cuda(&self) {
        self.make_context();
        if any_device_blocks() {
            let current = || Device::find(device::current_ordinal());
            if let Some(device) = self.device().or_else(current) {
                device.faults.wait_while_calls_block();
            }
        }
    }

    #[inline]
    pub fn before_nccl(&self) {
        self.make_context();
        if any_device_blocks()
            && let Some(stream) = self.arguments.iter().find(|(name, _)| *name == "stream")
            && let Some(device) = device_named_by(stream)
        {
            device.faults.wait_while_launches_block();
        }
    }

    #[inline]
    fn make_context(&self) {
        // Any other device was chosen with `cudaSetDevice`, which has made its context.
        if device::current_ordinal() == 0 && context::is_needed_by(self.function) {
            context::bind_device_zero();
            if let Some(device) = self.device() {
                device.count_context_on_device_zero();
            }
        }
    }

    fn device(&self) -> Option<Arc<Device>> {
        self.arguments.iter().find_map(device_named_by)
    }
}

fn device_named_by(&(name, value): &Argument<'_>) -> Option<Arc<Device>> {
    if let Some(&stream) = value.downcast_ref::<cudaStream_t>() {
        Stream::device_of(stream)
    } else if let Some(&event) = value.downcast_ref::<cudaEvent_t>() {
        event::device_of(event)
    } else if let Some(&pool) = value.downcast_ref::<cudaMemPool_t>() {
        pool::device_of(pool)
    } else if name == "ptr" {
        let allocation = Allocation::find(value.downcast_ref::<*mut c_void>()?.addr())?;
        Some(allocation.device.clone())
    } else if name == "device" {
        Device::find(*value.downcast_ref::<c_int>()?)
    } else {
        None
    }
}
