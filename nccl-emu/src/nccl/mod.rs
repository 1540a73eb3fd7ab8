//! NCCL: communicators, groups, collectives and the checker.
//!
//! The ranks of a communicator meet through an [`Id`] on a `board` in shared memory. A call
//! becomes an `op`; a `group` connects the ranks and puts a `kernel` on the stream; the kernel
//! runs the `collective` and `p2p` protocols on the board.
//!
//! An `unsafe fn` that `abi` lists has the contract of the C function that it stands for.

mod board;
mod collective;
pub(crate) mod comm;
mod config;
mod connect;
pub(crate) mod enqueue;
pub(crate) mod group;
pub(crate) mod id;
pub(crate) mod init;
mod join;
mod kernel;
mod link;
pub(crate) mod memory;
mod op;
mod p2p;
pub(crate) mod redop;
mod replay;
mod skip;
pub(crate) mod split;
pub(crate) mod status;
pub(crate) mod teardown;
mod watch;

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

fn not_null<T>(ptr: *const T, name: &str) -> Result {
    if ptr.is_null() {
        Err(Failure::argument(format!("{name} argument is NULL")))
    } else {
        Ok(())
    }
}
