//! Telling the emulator from GPUs, so that no report passes one off as the other.

use nccl::Runtime;

/// Whether `runtime` is the built-in emulator, or `libnccl_emu.so` in the place of libnccl.
pub fn serves(runtime: &Runtime) -> bool {
    // A runtime that is not built in has loaded the library already.
    let is_emulator = |nccl: &nccl_sys::Library| !nccl.symbol(c"ncclEmuLoadKernel").is_null();
    runtime.is_emulated() || nccl_sys::Library::load().is_ok_and(is_emulator)
}
