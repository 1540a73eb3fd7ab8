//! Registered memory, windows and one-sided ops.
