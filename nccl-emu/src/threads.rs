//! Work that its caller doesn't wait for.

use std::sync::mpsc;
use std::thread;

/// Where no thread can be had the work is done on the spot, as the real thing may also finish
/// at once.
pub(crate) fn in_background(work: impl FnOnce() + Send + 'static) {
    let (sender, receiver) = mpsc::channel::<Box<dyn FnOnce() + Send>>();
    let _ = thread::Builder::new()
        .name("nccl-emu-job".into())
        .spawn(move || receiver.recv().map(|work| work()));
    if let Err(unsent) = sender.send(Box::new(work)) {
        unsent.0();
    }
}
