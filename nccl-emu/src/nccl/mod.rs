//! NCCL: communicators, groups, collectives and the checker.
//!
//! The ranks of a communicator meet through an [`Id`] on a `board` in shared memory. A call
//! becomes an `op`; a `group` connects the ranks and puts a `kernel` on the stream; the kernel
//! runs the `collective` and `p2p` protocols on the board.
//!
//! An `unsafe fn` that `abi` lists has the contract of the C function that it stands for.

mod algorithm;
mod board;
mod collective;
pub(crate) mod comm;
mod config;
mod connect;
pub(crate) mod encryption;
pub(crate) mod enqueue;
mod exchange;
mod graphs;
pub(crate) mod group;
pub(crate) mod grow;
mod halt;
pub(crate) mod id;
pub(crate) mod init;
mod join;
mod kernel;
mod ledger;
mod lifetime;
mod link;
pub(crate) mod memory;
pub(crate) mod memory_error;
pub(crate) mod one_sided;
mod op;
mod p2p;
pub(crate) mod param;
mod proxy;
pub(crate) mod redop;
mod registration;
mod replay;
mod siblings;
pub(crate) mod simulate;
mod skip;
pub(crate) mod split;
pub(crate) mod status;
pub(crate) mod suspend;
pub(crate) mod teardown;
mod watch;
pub(crate) mod window;
mod work_queue;

pub(crate) use id::Id;
pub(crate) use status::Failure;

pub(crate) type Result<T = ()> = std::result::Result<T, Failure>;

/// # Safety
/// `out` is null or valid for a write.
unsafe fn put<T>(out: *mut T, name: &str, value: T) -> Result {
    not_null(out, name)?;
    // SAFETY: the caller's promise.
    unsafe { out.write(value) };
    Ok(())
}

/// One step of a hash that every build of the emulator computes alike.
fn mix(hash: u64, value: u64) -> u64 {
    (hash ^ value)
        .wrapping_mul(0x9e37_79b9_7f4a_7c15)
        .rotate_left(29)
}

fn not_null<T>(ptr: *const T, name: &str) -> Result {
    if ptr.is_null() {
        Err(Failure::argument(format!("{name} argument is NULL")))
    } else {
        Ok(())
    }
}
