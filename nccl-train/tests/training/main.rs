//! Gradient synchronisation, AdamW, saved state and the tuner, through the public API.

mod any_runtime;
mod average;
mod cost;
mod failures;
mod files;
mod oracle;
mod order;
mod pytorch;
mod refusals;
mod samples;
mod support;
mod tuner;
mod weights;
