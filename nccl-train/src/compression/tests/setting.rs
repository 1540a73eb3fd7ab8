use nccl::{DataType, ErrorKind};

use crate::{Compression, Density};

#[test]
fn names_are_parsed_as_people_type_them_and_round_trip() {
    for (typed, clean) in [
        (" None\r\n", "none"),
        ("FP16", "f16"),
        ("bfloat16", "bf16"),
        ("INT8", "int8"),
        ("Top-K", "topk"),
        ("top_k:1%", "topk"),
        ("topk : 2.5 %", "topk:0.025"),
        ("hybrid:1e-6", "hybrid:0.000001"),
        ("hybrid:100%", "hybrid:1"),
    ] {
        let compression: Compression = typed.parse().unwrap();
        assert_eq!(compression.to_string(), clean);
        assert_eq!(clean.parse::<Compression>().unwrap(), compression);
    }
}

#[test]
fn other_names_and_densities_are_refused() {
    let names = ["", "int4", "f16:0.5", "topk:", "topk:x", "topk:1%%"];
    let densities = ["topk:0", "topk:5", "topk:-1", "topk:nan", "hybrid:1e-9"];
    for (texts, cause) in [
        (&names[..], "is not none, f16"),
        (&densities, "must be from"),
    ] {
        for text in texts {
            let error = text.parse::<Compression>().unwrap_err();
            assert_eq!(error.kind(), ErrorKind::InvalidArgument);
            assert!(error.to_string().contains(cause), "{error}");
        }
    }
}

#[test]
fn top_k_sends_its_share_rounded_up() {
    let counts = [0, 1, 100, 101, 700].map(|len| Density::default().count(len));
    assert_eq!(counts, [0, 1, 1, 2, 7]);
    assert_eq!(Density::new(1.0).unwrap().count(usize::MAX), usize::MAX);
}

#[test]
fn encoded_gradients_are_as_small_as_promised() {
    let gradient = vec![1.0; 100_003];
    for (name, ratio) in [
        ("f16", 1.99),
        ("int8", 3.93),
        ("topk", 49.0),
        ("hybrid", 79.0),
    ] {
        let compression: Compression = name.parse().unwrap();
        let bytes = compression.encode(&gradient).unwrap().len();
        assert_eq!(
            bytes,
            24 + compression.payload_bytes(100_003, DataType::F32)
        );
        assert!(400_012.0 / bytes as f64 > ratio, "{name} takes {bytes}");
    }
}
