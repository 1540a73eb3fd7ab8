//! Registered memory and windows.
