//! How GPUs are connected: the PCI tree from Linux's sysfs, and NVLink from the driver's NVML.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::path::Path;
use std::{fs, ptr};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::host::read;
use super::probe::step;

/// A device's place on the PCI bus.
#[derive(Clone, Serialize, Deserialize)]
pub struct Position {
    /// The host bridge, and then each bridge down to the device.
    pub bridges: Vec<String>,
    pub numa_node: Option<u32>,
    pub lanes: Option<Lanes>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Lanes {
    pub used: u32,
    pub total: u32,
}

impl Position {
    pub fn of(address: &str) -> Option<Self> {
        let link = Path::new("/sys/bus/pci/devices").join(address.to_lowercase());
        let folder = fs::canonicalize(link).ok()?;
        let number = |name| read(folder.join(name))?.parse().ok();
        let names = folder
            .parent()?
            .iter()
            .map(|name| name.to_string_lossy().into_owned());
        Some(Self {
            bridges: names.skip_while(|name| !name.starts_with("pci")).collect(),
            numa_node: number("numa_node"),
            lanes: number("current_link_width")
                .zip(number("max_link_width"))
                .map(|(used, total)| Lanes { used, total }),
        })
    }

    /// The way to `other`, by the names of `nvidia-smi topo`.
    pub fn path_to(&self, other: &Self) -> &'static str {
        let pairs = self.bridges.iter().zip(&other.bridges);
        let shared = pairs.take_while(|(own, other)| own == other).count();
        // Below a switch's upstream port, a device has only its own downstream port.
        let below = self.bridges.len().max(other.bridges.len()) - shared;
        match shared {
            0 if self.numa_node == other.numa_node => "NODE",
            0 => "SYS",
            1 => "PHB",
            _ if below <= 1 => "PIX",
            _ => "PXB",
        }
    }
}

/// The pairs of PCI addresses that can talk over NVLink.
pub fn nvlinks() -> Result<Vec<[String; 2]>> {
    const NVLINK: c_int = 2;
    type Handle = *mut c_void;
    /// `nvmlPciInfo_t`, whose first field is the address as CUDA writes it.
    #[repr(C)]
    struct PciInfo([c_char; 16], [c_uint; 13]);

    step("asking NVML about NVLink");
    // SAFETY: the library of this name is NVIDIA's, these are the signatures in nvml.h, and each
    // out-pointer is valid. The address is terminated within its field.
    unsafe {
        let nvml = Box::leak(Box::new(libloading::Library::new("libnvidia-ml.so.1")?));
        let init = nvml.get::<unsafe extern "C" fn() -> c_int>(c"nvmlInit_v2")?;
        let count_of =
            nvml.get::<unsafe extern "C" fn(*mut c_uint) -> c_int>(c"nvmlDeviceGetCount_v2")?;
        let handle_of = nvml.get::<unsafe extern "C" fn(c_uint, *mut Handle) -> c_int>(
            c"nvmlDeviceGetHandleByIndex_v2",
        )?;
        let pci_of = nvml.get::<unsafe extern "C" fn(Handle, *mut PciInfo) -> c_int>(
            c"nvmlDeviceGetPciInfo_v3",
        )?;
        let status_of = nvml
            .get::<unsafe extern "C" fn(Handle, Handle, c_int, *mut c_int) -> c_int>(
                c"nvmlDeviceGetP2PStatus",
            )?;

        let mut count = 0;
        ensure!(
            init() == 0 && count_of(&mut count) == 0,
            "NVML does not start"
        );
        let device = |index| {
            let (mut handle, mut pci) = (ptr::null_mut(), PciInfo([0; 16], [0; 13]));
            let known = handle_of(index, &mut handle) == 0 && pci_of(handle, &mut pci) == 0;
            known.then(|| {
                (
                    handle,
                    CStr::from_ptr(pci.0.as_ptr())
                        .to_string_lossy()
                        .to_uppercase(),
                )
            })
        };
        let devices: Vec<_> = (0..count).filter_map(device).collect();
        let mut pairs = Vec::new();
        for (i, (first, address)) in devices.iter().enumerate() {
            for (second, other) in &devices[i + 1..] {
                let mut status = -1;
                if status_of(*first, *second, NVLINK, &mut status) == 0 && status == 0 {
                    pairs.push([address.clone(), other.clone()]);
                }
            }
        }
        Ok(pairs)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_are_named_by_the_highest_thing_that_they_cross() {
        let at = |bridges: &str, node| Position {
            bridges: bridges.split('/').map(str::to_owned).collect(),
            numa_node: Some(node),
            lanes: None,
        };
        let gpu = at("pci0/port1/up/down1", 0);
        for (other, path) in [
            (at("pci0/port1/up/down2", 0), "PIX"),
            (at("pci0/port1/up/down2/up2/down1", 0), "PXB"),
            (at("pci0/port2", 0), "PHB"),
            (at("pci1/port1", 0), "NODE"),
            (at("pci2/port1", 1), "SYS"),
        ] {
            assert_eq!((gpu.path_to(&other), other.path_to(&gpu)), (path, path));
        }
    }
}
