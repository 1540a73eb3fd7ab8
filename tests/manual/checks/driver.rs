//! One library that stands in for NVIDIA's driver, libcudart and libnccl, so that a sample which
//! uses cudarc runs as it is written. All three lead to this process's emulator.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use nccl::emu::Machine;

use crate::mock::Mock;

macro_rules! names {
    (
        nccl { $($since:literal $nccl:ident $nccl_args:tt = $nccl_impl:path;)* }
        cuda { $($cuda:ident $cuda_args:tt = $cuda_impl:path;)* }
        extra_cuda { $($extra:ident $extra_args:tt = $extra_impl:path;)* }
        special { $($special:ident $special_args:tt -> $ret:ty;)* }
    ) => {
        const FUNCTIONS: &str = stringify!($($nccl)* $($cuda)* $($extra)* $($special)*);
    };
}

nccl::emu::for_each_function!(names);

/// The loader asks an indirect function's resolver for the address when the name is looked up.
const FORWARD: &str = r#"
#define FORWARD(name) \
    static void (*resolve_##name(void))(void) { return (void (*)(void))find(#name); } \
    void name(void) __attribute__((ifunc("resolve_" #name)));
"#;

pub fn build() -> PathBuf {
    let mut source =
        include_str!("../../../nccl-cudarc/tests/cudarc/driver.c").to_owned() + FORWARD;
    source.extend(
        FUNCTIONS
            .split_whitespace()
            .map(|name| format!("FORWARD({name})\n")),
    );
    // The first name that cudarc asks the loader for, which prefers a library that it has loaded.
    Mock::new("libcuda.so", source.leak()).build()
}

/// What makes `Runtime::cuda` take `library`.
pub fn variables(library: &Path) -> [(&'static str, &Path); 2] {
    ["NCCL_RS_LIBNCCL", "NCCL_RS_LIBCUDART"].map(|name| (name, library))
}

pub fn load(library: &Path) {
    type Find = unsafe extern "C" fn(*const c_char) -> *const c_void;
    unsafe extern "C" fn find(name: *const c_char) -> *const c_void {
        static MACHINE: LazyLock<Machine> = LazyLock::new(|| Machine::new(1).unwrap());
        // SAFETY: the stand-in passes string literals.
        MACHINE.symbol(unsafe { CStr::from_ptr(name) })
    }
    // SAFETY: `driver.c` declares the function so, and the library is never unloaded.
    unsafe {
        let library = Box::leak(Box::new(libloading::Library::new(library).unwrap()));
        let bind = library.get::<unsafe extern "C" fn(Find, c_int, c_int)>("bind_to_emulator");
        // The devices are those that a C program sees: eight, from 0.
        bind.unwrap()(find, 0, 8);
    }
}
