//! The calls that [`Fault::BlockCudaCalls`](crate::Fault::BlockCudaCalls) holds up.

use std::any::Any;
use std::ffi::c_int;
use std::sync::Arc;

use cuda_sys::{cudaEvent_t, cudaStream_t};

use super::{Device, Stream, device, event};
use crate::fault::any_device_blocks;

/// An argument of a C function, with the name that it has in the list of functions.
pub(crate) type Argument<'a> = (&'static str, &'a dyn Any);

/// Waits while the device of a call with these arguments blocks its calls.
#[inline]
pub(crate) fn wait_if_blocked(arguments: &[Argument<'_>]) {
    if any_device_blocks() {
        let named = arguments.iter().find_map(device_named_by);
        if let Some(device) = named.or_else(|| Device::find(device::current_ordinal())) {
            device.faults.wait_while_calls_block();
        }
    }
}

fn device_named_by(&(name, value): &Argument<'_>) -> Option<Arc<Device>> {
    if let Some(&stream) = value.downcast_ref::<cudaStream_t>() {
        Stream::device_of(stream)
    } else if let Some(&event) = value.downcast_ref::<cudaEvent_t>() {
        event::device_of(event)
    } else {
        let ordinal = value.downcast_ref::<c_int>().filter(|_| name == "device")?;
        Device::find(*ordinal)
    }
}

impl Device {
    /// Ends the blocking of calls on every device of this device's machine. A communicator calls
    /// this when it raises its abort flag, since that ends the kernel that the calls wait for.
    pub fn note_abort_flag(&self) {
        if any_device_blocks() {
            let devices = self.machine.clone().filter_map(Device::find);
            devices.for_each(|device| device.faults.unblock_calls());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Fault, Machine, abi};

    #[test]
    fn an_abort_flag_on_any_device_of_the_machine_ends_the_blocking() {
        let machine = Machine::new(2).unwrap();
        let first = machine.ordinals().start;
        machine.inject(1, Fault::BlockCudaCalls).unwrap();
        // SAFETY: the function takes any number.
        let call = std::thread::spawn(move || unsafe { abi::cudaSetDevice(first + 1) });
        Device::find(first).unwrap().note_abort_flag();
        assert_eq!(call.join().unwrap(), cuda_sys::cudaSuccess);
    }
}
