//! Run-time element types, uneven counts, estimates and one-sided ops.

mod dynamic;
mod estimates;
mod one_sided;
mod uneven;
