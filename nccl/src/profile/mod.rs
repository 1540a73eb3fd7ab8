//! Time on the device, per kind of op and per named region.
