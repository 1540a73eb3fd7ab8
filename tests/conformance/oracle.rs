//! What a reduction may give, whatever order NCCL takes its operands in.
//!
//! Integers, minima and maxima have one answer. For a float sum or product NCCL may use any tree of
//! pairwise steps, and may round each step to the element type or carry more bits. So the oracle
//! bounds the error of all steps before the last, and rounds both ends of that interval. Where no
//! earlier step can round, the interval is a single value.

use crate::format::{Class, DOUBLE, Float, Format, two_to};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Operator {
    Sum,
    Prod,
    Min,
    Max,
    Avg,
    PreMulSum,
}

use Operator::*;

pub const OPERATORS: [Operator; 6] = [Sum, Prod, Min, Max, Avg, PreMulSum];

/// The results that are right for one element.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Allowed {
    Bits(u64),
    Between(f64, f64),
    NotANumber,
}

impl Allowed {
    pub fn admits(self, format: Format, bits: u64) -> bool {
        match (self, format.class) {
            (Allowed::Between(low, high), Class::Float(float)) => {
                (low..=high).contains(&float.decode(bits))
            }
            (Allowed::NotANumber, Class::Float(float)) => float.decode(bits).is_nan(),
            _ => self == Allowed::Bits(bits),
        }
    }
}

/// Reduces one element from each rank. `scalars` are the ranks' factors for `PreMulSum`.
///
/// Float operands must be such that no product underflows, and that a sum or product overflows
/// in every order or in none.
pub fn reduce(format: Format, operator: Operator, inputs: &[u64], scalars: &[u64]) -> Allowed {
    let Class::Float(float) = format.class else {
        return Allowed::Bits(reduce_integers(format, operator, inputs, scalars));
    };
    let values = inputs.iter().map(|&bits| float.decode(bits));
    let (result, error) = match operator {
        // Like NCCL's, Rust's `min` and `max` give a NaN only if both operands are one.
        Min => (values.fold(f64::NAN, f64::min), 0.0),
        Max => (values.fold(f64::NAN, f64::max), 0.0),
        Prod => product(float, values.collect()),
        Sum => sum(float, values.map(|value| (value, 1.0))),
        Avg => {
            let factor = float.round(1.0 / inputs.len() as f64);
            sum(float, values.map(|value| (value, factor)))
        }
        PreMulSum => sum(
            float,
            values.zip(scalars.iter().map(|&bits| float.decode(bits))),
        ),
    };
    match float.round(result) {
        rounded if rounded.is_nan() => Allowed::NotANumber,
        rounded if rounded.is_infinite() => Allowed::Between(rounded, rounded),
        _ if result.is_infinite() => Allowed::Between(float.round(result), float.round(result)),
        _ => Allowed::Between(float.round(result - error), float.round(result + error)),
    }
}

fn reduce_integers(format: Format, operator: Operator, inputs: &[u64], scalars: &[u64]) -> u64 {
    let values = inputs.iter().map(|&bits| format.integer(bits));
    format.wrap(match operator {
        Sum => values.sum(),
        Prod => values.fold(1, i128::wrapping_mul),
        Min => values.fold(i128::MAX, i128::min),
        Max => values.fold(i128::MIN, i128::max),
        Avg => format.integer(format.wrap(values.sum())) / inputs.len() as i128,
        PreMulSum => {
            let terms = values
                .zip(scalars)
                .map(|(value, &bits)| value.wrapping_mul(bits.into()));
            terms.fold(0, i128::wrapping_add)
        }
    })
}

/// The sum of the pairs' products, and a bound on its error before the last rounding.
fn sum(float: Float, pairs: impl Iterator<Item = (f64, f64)>) -> (f64, f64) {
    let mut scaling_rounds = false;
    let mut terms = Vec::new();
    for (value, factor) in pairs.filter(|(value, factor)| value * factor != 0.0) {
        let term = value * factor;
        scaling_rounds |= float.round(term) != term || value.mul_add(factor, -term) != 0.0;
        terms.push(term);
    }
    let total: f64 = terms.iter().sum();
    if terms.len() < 2 || !total.is_finite() {
        return (total, 0.0);
    }
    // Every partial sum is a multiple of `unit`, and lies between the sums of each sign.
    let unit = terms
        .iter()
        .map(|&term| lowest_bit(term))
        .fold(f64::INFINITY, f64::min);
    let magnitude: f64 = terms.iter().map(|term| term.abs()).sum();
    let reach = (magnitude + total.abs()) / 2.0;
    let roundings = match scaling_rounds {
        true => terms.len() - 1,
        false if reach / unit < 1.0 / float.roundoff() => 0,
        false => terms.len() - 2,
    };
    (total, magnitude * relative_error(float, roundings))
}

/// The product, and a bound on its error before the last rounding.
fn product(float: Float, factors: Vec<f64>) -> (f64, f64) {
    let total: f64 = factors.iter().product();
    let not_powers_of_two = factors
        .iter()
        .filter(|&&x| lowest_bit(x) != x.abs())
        .count();
    (
        total,
        total.abs() * relative_error(float, not_powers_of_two.saturating_sub(2)),
    )
}

/// What so many roundings in a row can add up to, with the oracle's own, which are those of `f64`.
fn relative_error(float: Float, roundings: usize) -> f64 {
    let own = if roundings == 0 {
        0.0
    } else {
        (roundings + 4) as f64 * DOUBLE.roundoff()
    };
    (roundings as f64 * float.roundoff().ln_1p()).exp_m1() + own
}

/// The value of the last set bit of a normal `f64`.
fn lowest_bit(value: f64) -> f64 {
    let bits = value.abs().to_bits();
    let leading = f64::from_bits(bits >> 52 << 52);
    leading * two_to((bits | 1 << 52).trailing_zeros() as i32 - 52)
}

#[cfg(test)]
mod tests {
    use nccl::DataType;

    use super::*;
    use crate::format::FORMATS;
    use crate::table::{PERIOD, Table};

    #[test]
    fn integers_wrap_and_the_average_divides_the_wrapped_sum_toward_zero() {
        let (signed, unsigned) = (Format::of(DataType::I8), Format::of(DataType::U8));
        // 100 + 100 + 0 wraps to -56 as an i8, and -56 / 3 is -18.
        assert_eq!(
            reduce(signed, Avg, &[100, 100, 0], &[]),
            Allowed::Bits(256 - 18)
        );
        assert_eq!(
            reduce(unsigned, Avg, &[100, 100, 0], &[]),
            Allowed::Bits(66)
        );
        assert_eq!(reduce(signed, Min, &[1, 0xff], &[]), Allowed::Bits(0xff));
        assert_eq!(reduce(unsigned, Min, &[1, 0xff], &[]), Allowed::Bits(1));
        assert_eq!(reduce(unsigned, Prod, &[16, 17], &[]), Allowed::Bits(16));
        assert_eq!(
            reduce(signed, PreMulSum, &[3, 5], &[0xff, 2]),
            Allowed::Bits(7)
        );
    }

    /// The result of every tree of pairwise steps over `operands`.
    fn every_order(operands: &[f64], step: &dyn Fn(f64, f64) -> f64) -> Vec<f64> {
        if operands.len() == 1 {
            return operands.to_vec();
        }
        let pairs = (0..operands.len()).flat_map(|j| (0..j).map(move |i| (i, j)));
        let after_one_step = |(i, j)| {
            let mut rest = operands.to_vec();
            rest[i] = step(operands[i], rest.remove(j));
            every_order(&rest, step)
        };
        pairs.flat_map(after_one_step).collect()
    }

    #[test]
    fn every_order_of_rounded_or_wide_steps_is_allowed() {
        let cases = FORMATS
            .into_iter()
            .flat_map(|f| [Sum, Prod, Avg, PreMulSum].map(|o| (f, o)));
        for ((format, operator), ranks) in cases.flat_map(|case| [(case, 3), (case, 4)]) {
            let Class::Float(float) = format.class else {
                continue;
            };
            let table = Table::new(format, Some(operator), ranks);
            let factor = |rank: usize| match operator {
                Avg => float.round(1.0 / ranks as f64),
                PreMulSum => float.decode(table.scalars[rank]),
                _ => 1.0,
            };
            for (column, wide) in (0..PERIOD).flat_map(|c| [(c, false), (c, true)]) {
                let round = |value| if wide { value } else { float.round(value) };
                let term = |rank| round(float.decode(table.input(rank, column)) * factor(rank));
                let step = |a, b| round(if operator == Prod { a * b } else { a + b });
                for result in every_order(&(0..ranks).map(term).collect::<Vec<_>>(), &step) {
                    let allowed = table.reduced[column];
                    assert!(
                        allowed.admits(format, float.encode(float.round(result))),
                        "{format:?} {operator:?}, column {column}: {result} is not {allowed:?}"
                    );
                }
            }
        }
    }

    #[test]
    fn a_third_of_the_columns_or_more_allow_a_single_value() {
        let cases = FORMATS.into_iter().flat_map(|f| OPERATORS.map(|o| (f, o)));
        for ((format, operator), ranks) in cases.flat_map(|case| [(case, 3), (case, 8)]) {
            let reduced = Table::new(format, Some(operator), ranks).reduced;
            let loose = reduced
                .iter()
                .filter(|a| matches!(a, Allowed::Between(l, h) if l != h));
            assert!(
                loose.count() < PERIOD * 2 / 3,
                "{format:?} {operator:?} on {ranks} ranks"
            );
        }
    }
}
