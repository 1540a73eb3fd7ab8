//! Misuse that the compiler refuses, and the programs that the API is shaped for.
//!
//! Each program in `misuse/` must fail with the errors in the `.stderr` file beside it. After a
//! change to the API or the compiler, `TRYBUILD=overwrite` rewrites those files; read the diff.

#[cfg(feature = "emu")]
mod proper {
    mod framework_overlap;
    mod one_thread_four_ranks;
    mod ring_step;
}

#[test]
fn misuse_does_not_compile() {
    trybuild::TestCases::new().compile_fail("tests/compile_fail/misuse/*.rs");
}
