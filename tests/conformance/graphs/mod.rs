//! Captured and replayed ops.
