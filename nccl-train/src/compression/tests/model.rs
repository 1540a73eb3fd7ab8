//! What each compression should do, written plainly.

use nccl::{bf16, f16};

use crate::Compression;

fn int8(values: &[f32]) -> Vec<f32> {
    let span = |span: &[f32]| {
        let mut scale = span.iter().fold(0f32, |most, v| most.max(v.abs())) / 127.0;
        if span.iter().any(|value| !value.is_finite()) {
            return vec![f32::NAN; span.len()];
        }
        while (scale * 127.0).is_infinite() {
            scale = scale.next_down();
        }
        let level = |value: f32| (value / scale).round_ties_even().clamp(-127.0, 127.0) as i8;
        span.iter()
            .map(|&v| {
                if scale > 0.0 {
                    f32::from(level(v)) * scale
                } else {
                    0.0
                }
            })
            .collect()
    };
    values.chunks(256).flat_map(span).collect()
}

/// What a receiver makes of `values`.
pub fn received(compression: Compression, values: &[f32]) -> Vec<f32> {
    let narrow = |limit: f32, round: fn(f32) -> f32| {
        let within = |v: f32| {
            if v.is_finite() {
                v.clamp(-limit, limit)
            } else {
                v
            }
        };
        values.iter().map(|&value| round(within(value))).collect()
    };
    match compression {
        Compression::None => values.to_vec(),
        Compression::F16 => narrow(f16::MAX.into(), |v| f16::from_f32(v).into()),
        Compression::BF16 => narrow(bf16::MAX.into(), |v| bf16::from_f32(v).into()),
        Compression::Int8 => int8(values),
        Compression::TopK(density) | Compression::Hybrid(density) => {
            let mut order: Vec<_> = (0..values.len()).collect();
            order.sort_by(|&a, &b| values[b].abs().total_cmp(&values[a].abs()));
            order.truncate((values.len() as f64 * density.fraction() - 1e-9).ceil() as usize);
            order.sort();
            let mut kept: Vec<_> = order.iter().map(|&i| values[i]).collect();
            if matches!(compression, Compression::Hybrid(_)) {
                kept = int8(&kept);
            }
            let mut result = vec![0.0; values.len()];
            order
                .into_iter()
                .zip(kept)
                .for_each(|(i, v)| result[i] += v);
            result
        }
    }
}

/// The result of a step, from each rank's gradient plus its residual.
pub fn reduced(compression: Compression, inputs: &[Vec<f32>], scale: f32) -> Vec<f32> {
    let sent: Vec<_> = inputs.iter().map(|v| received(compression, v)).collect();
    let column = |i: usize| sent.iter().map(move |values| values[i]);
    let places = 0..inputs[0].len();
    if matches!(compression, Compression::TopK(_) | Compression::Hybrid(_)) {
        return places
            .map(|i| column(i).fold(0.0, |sum, v| sum + v * scale))
            .collect();
    }
    let sums: Vec<_> = places.map(|i| column(i).sum::<f32>() * scale).collect();
    received(compression, &sums)
}

/// Gradients that are hard on a codec.
pub fn awkward(len: usize) -> Vec<Vec<f32>> {
    let mut random = fastrand::Rng::with_seed(len as u64);
    let makers: [fn(&mut fastrand::Rng) -> f32; 7] = [
        |_| 0.0,
        |r| f32::from_bits(r.u32(..50)),
        |r| -f32::from_bits(r.u32(..1 << 23)),
        |r| [1.0, -1.0, 0.5][r.usize(..3)],
        |r| f32::from_bits(1f32.to_bits() + r.u32(..2000)),
        |r| [f32::MAX, f32::MIN, 7e4, 1e-7][r.usize(..4)],
        |r| if r.u32(..100) == 0 { r.f32() } else { 0.0 },
    ];
    let fill = |make: fn(&mut _) -> f32| (0..len).map(|_| make(&mut random)).collect();
    makers.map(fill).to_vec()
}
