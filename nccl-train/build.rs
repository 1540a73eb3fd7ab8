//! Compiles the kernels for the host, where the emulator and the byte codecs run them.

use std::env;

fn main() {
    println!("cargo::rerun-if-changed=kernels");
    println!("cargo::rerun-if-env-changed=NCCL_RS_SKIP_CC");
    // For `cargo check` on a target that has no C compiler here. The result does not link.
    if env::var_os("NCCL_RS_SKIP_CC").is_some_and(|value| !value.is_empty() && value != "0") {
        return;
    }

    let mut build = cc::Build::new();
    // Training on the emulator is bound by these loops, so a debug build optimises them too.
    build.file("kernels/kernels.c").opt_level(3).debug(false);
    let msvc = build.get_compiler().is_like_msvc();
    if msvc {
        build.flag("/fp:precise");
    } else {
        // A fused multiply-add would round differently from the PTX. The others change no result,
        // and let loops with a square root or a choice be vectorised.
        build.flags(["-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"]);
        build.flag("-fno-strict-aliasing");
        // GCC would turn the copy of a thread's lanes into a slower string instruction.
        build.flag_if_supported("-fno-tree-loop-distribute-patterns");
    }
    build.compile("nccl_train_kernels");

    if env::var("CARGO_CFG_TARGET_ARCH").is_ok_and(|arch| arch == "x86_64") {
        let features: &[&str] = if msvc {
            &["/arch:AVX2"]
        } else {
            &["-mavx2", "-mf16c"]
        };
        build.flags(features).define("FOR_AVX2", None);
        build.compile("nccl_train_kernels_avx2");
    }
}
