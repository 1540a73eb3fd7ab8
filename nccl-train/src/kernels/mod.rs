//! The arithmetic that runs on the device.
