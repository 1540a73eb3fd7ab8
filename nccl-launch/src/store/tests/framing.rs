//! What the decoder must do with any bytes. The property tests and the fuzzer share it.

use super::wire::Decoder;

/// The fields of each opcode: a key, a value, a 4- or 8-byte number, or `*` for a count of all that
/// follows it.
pub const FIELDS: [&str; 19] = [
    "4", "kv", "kvv", "k", "k8", "*k", "*k", "", "k", "kv", "*k", "*kv", "", "4", "kv", "k", "k",
    "", "k8",
];

#[derive(Debug, PartialEq)]
enum NoFrame {
    Incomplete,
    Malformed,
}

/// The length of the first request, read straight from the table of the protocol.
fn frame_len(bytes: &[u8], max_frame: usize) -> Result<usize, NoFrame> {
    let mut at = 0;
    let mut number = |len: usize, limit: u64| {
        at += len;
        if at > max_frame {
            return Err(NoFrame::Malformed);
        }
        let field = bytes.get(at - len..at).ok_or(NoFrame::Incomplete)?;
        let value = field
            .iter()
            .take(8)
            .rev()
            .fold(0, |sum, &byte| sum << 8 | u64::from(byte));
        if value > limit {
            Err(NoFrame::Malformed)
        } else {
            Ok(value as usize)
        }
    };
    let fields = match number(1, 255)? {
        128 => "*k",
        opcode => FIELDS.get(opcode).ok_or(NoFrame::Malformed)?,
    };
    let times = if fields.starts_with('*') {
        number(8, 131_072)?
    } else {
        1
    };
    for field in (0..times).flat_map(|_| fields.trim_start_matches('*').chars()) {
        let len = match field {
            'k' => number(8, 8_192)?,
            'v' => number(8, 8_388_608)?,
            '4' => 4,
            _ => 8,
        };
        number(len, u64::MAX)?;
    }
    Ok(at)
}

/// Feeds `bytes` to a decoder, `piece` at a time. At each step it must agree with [`frame_len`], and
/// a request must encode to the bytes that it came from. Returns the number of requests.
pub fn check(bytes: &[u8], piece: usize, max_frame: usize) -> usize {
    let mut decoder = Decoder::default();
    let (mut start, mut end, mut requests) = (0, 0, 0);
    loop {
        let arrived = &bytes[start..end];
        let expected = frame_len(arrived, max_frame);
        match decoder.decode(arrived, max_frame) {
            Ok(Some((request, len))) => {
                assert_eq!(Ok(len), expected);
                let mut encoded = Vec::new();
                request.encode(&mut encoded);
                assert_eq!(encoded, arrived[..len]);
                start += len;
                requests += 1;
            }
            Ok(None) => {
                assert_eq!(Err(NoFrame::Incomplete), expected);
                if end == bytes.len() {
                    return requests;
                }
                end = bytes.len().min(end + piece);
            }
            Err(_) => {
                assert_eq!(Err(NoFrame::Malformed), expected);
                return requests;
            }
        }
    }
}
