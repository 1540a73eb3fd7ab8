//! The store's decoder against a second reading of the protocol, on input that arrives in pieces.

#![no_main]

#[path = "../../src/store/tests/framing.rs"]
mod framing;
#[expect(
    dead_code,
    reason = "the constants of replies play no part in decoding"
)]
#[path = "../../src/store/wire.rs"]
mod wire;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    if let [piece, limit, bytes @ ..] = data {
        let max_frame = if *limit == 0 {
            wire::MAX_FRAME
        } else {
            usize::from(*limit) * 4
        };
        framing::check(bytes, usize::from(*piece) + 1, max_frame);
    }
});
