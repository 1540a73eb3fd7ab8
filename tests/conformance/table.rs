//! The data of a case. Each rank's input repeats a short row of seeded values, so that the oracle
//! works on few elements however long the buffers are.

use fastrand::Rng;

use crate::format::{Class, Float, Format, bits_of, two_to};
use crate::oracle::{self, Allowed, Operator};

/// The length of a row: a prime, so that data which is off by a chunk or a vector shows.
pub const PERIOD: usize = 251;

pub struct Table {
    format: Format,
    /// Each rank's row, as bytes.
    pub rows: Vec<Vec<u8>>,
    /// Each rank's factor for `PreMulSum`.
    pub scalars: Vec<u64>,
    /// What each column reduces to. Empty without an operator.
    pub reduced: Vec<Allowed>,
}

impl Table {
    /// The same arguments give the same table in every process.
    pub fn new(format: Format, operator: Option<Operator>, ranks: usize) -> Self {
        let mut rng = Rng::with_seed(ranks as u64);
        let scalar = |rank: usize| match format.class {
            Class::Float(float) => float.encode([1.5, -1.0, 0.5, 2.0, -0.75][rank % 5]),
            _ => format.wrap(i128::from(rng.u64(..) | 3)),
        };
        let scalars: Vec<_> = (0..ranks).map(scalar).collect();
        let mut table = Table {
            format,
            rows: vec![vec![]; ranks],
            scalars,
            reduced: vec![],
        };
        for column in 0..PERIOD {
            let inputs: Vec<u64> = match (format.class, operator) {
                (Class::Float(float), Some(operator)) => {
                    let values = floats(float, operator, column, ranks, &mut rng);
                    values
                        .into_iter()
                        .map(|value| float.encode(value))
                        .collect()
                }
                // Odd factors, or the product of many ranks would wrap to zero.
                (_, Some(Operator::Prod)) => (0..ranks)
                    .map(|_| format.wrap(i128::from(rng.u64(..) | 1)))
                    .collect(),
                _ => (0..ranks).map(|_| format.wrap(rng.i128(..))).collect(),
            };
            for (row, bits) in table.rows.iter_mut().zip(&inputs) {
                row.extend_from_slice(&bits.to_le_bytes()[..format.bytes]);
            }
            let reduced = operator.map(|op| oracle::reduce(format, op, &inputs, &table.scalars));
            table.reduced.extend(reduced);
        }
        table
    }

    pub fn input(&self, rank: usize, column: usize) -> u64 {
        bits_of(&self.rows[rank][column * self.format.bytes..][..self.format.bytes])
    }
}

/// One float from each rank. Most columns are made so that the order of operands cannot matter;
/// the others use every bit of the fraction.
fn floats(
    float: Float,
    operator: Operator,
    column: usize,
    ranks: usize,
    rng: &mut Rng,
) -> Vec<f64> {
    use Operator::*;
    let chosen = rng.usize(..ranks);
    let mut value = |rank: usize| {
        let sign = if rng.bool() { 1.0 } else { -1.0 };
        let one_to_two = float.round(1.0 + rng.f64());
        let distance = (rank + ranks - chosen) % ranks;
        match (operator, column) {
            (_, 100) => f64::NAN,
            (_, 101) if distance == 0 => f64::NAN,
            (Sum | Prod, 102) => float.largest(),
            (Min | Max, _) => match float.decode(rng.u64(..)) {
                // A step in FP8 turns an infinity into the largest value, and a copy does not.
                any if any.is_infinite() && float.is_fp8() => sign,
                any => any,
            },
            // Few factors differ from one, so that no partial product leaves the range of FP8.
            (Prod, _) if distance >= 4 => sign,
            (Prod, _) if distance >= 2 && !column.is_multiple_of(3) => {
                sign * two_to(rng.i32(-1..=1))
            }
            (Prod, _) => sign * one_to_two * two_to(rng.i32(-1..=0)),
            _ => match column % 5 {
                // Whole numbers, small enough to add without rounding.
                0 | 1 => {
                    let limit = (1u64 << float.fraction) / ranks as u64;
                    sign * rng.u64(..=limit.max(1)) as f64
                }
                // One term, which shows exactly how it was scaled.
                2 | 3 if distance != 0 => 0.0,
                _ => sign * one_to_two * two_to(rng.i32(0..=1)),
            },
        }
    };
    (0..ranks).map(&mut value).collect()
}
