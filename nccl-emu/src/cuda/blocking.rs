//! When the faults that hold up calls begin and end.

use std::sync::Arc;

use super::Device;
use crate::fault::any_device_blocks;

impl Device {
    /// Ends the blocking of calls on every device of this device's machine. A communicator calls
    /// this when it raises its abort flag, since that ends the kernel that the calls wait for.
    pub fn note_abort_flag(&self) {
        self.count_context_on_device_zero();
        if any_device_blocks() {
            for device in self.devices_of_machine() {
                device.faults.unblock_calls();
            }
        }
    }

    /// Waits for the device as a free does, and holds up launches meanwhile if a fault says so.
    pub(super) fn drain_for_free(&self) {
        let blocked = match self.faults.frees_block_launches() {
            true => self.devices_of_machine(),
            false => Vec::new(),
        };
        let _holds: Vec<_> = blocked.iter().map(|d| d.faults.block_launches()).collect();
        self.drain();
    }

    fn devices_of_machine(&self) -> Vec<Arc<Device>> {
        self.machine.clone().filter_map(Device::find).collect()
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
