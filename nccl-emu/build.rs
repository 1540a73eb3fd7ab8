//! Tells the crate whether it is built with AddressSanitizer, as `cfg(sanitize)` is unstable.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-check-cfg=cfg(asan, shared_memory, nccl_emu_portable)");
    let cfg = |name: &str| std::env::var(format!("CARGO_CFG_{name}"));
    if cfg("SANITIZE").is_ok_and(|list| list.contains("address")) {
        println!("cargo::rustc-cfg=asan");
    }
    // `--cfg nccl_emu_portable` lets Linux test the layer that other systems get.
    if cfg("TARGET_OS").is_ok_and(|os| os == "linux") && cfg("NCCL_EMU_PORTABLE").is_err() {
        println!("cargo::rustc-cfg=shared_memory");
    }
}
