//! Which cases the suite runs. Each list crosses some dimensions in full, and draws the others from
//! a seeded generator, so that every rank makes the same list.

use fastrand::Rng;

use crate::case::{Case, Kind, MOVES, REDUCTIONS};
use crate::format::{FORMATS, Format};
use crate::oracle::{OPERATORS, Operator};

/// Around the sizes of vectors, warps and blocks, below the rank count, and not divisible by it.
const LENGTHS: [usize; 13] = [0, 1, 2, 3, 7, 15, 16, 17, 33, 127, 256, 1025, 4099];

struct Draw {
    rng: Rng,
    ranks: usize,
}

impl Draw {
    fn new(seed: u64, ranks: usize) -> Self {
        Draw {
            rng: Rng::with_seed(seed << 32 | ranks as u64),
            ranks,
        }
    }

    /// A case that every library and GPU can run, and that is long enough to tell operators apart.
    fn case(&mut self, kind: Kind) -> Case {
        let reduces = REDUCTIONS.contains(&kind);
        let formats: Vec<_> = FORMATS
            .into_iter()
            .filter(|f| !(reduces && f.is_fp8()))
            .collect();
        Case {
            kind,
            format: formats[self.rng.usize(..formats.len())],
            operator: reduces.then(|| OPERATORS[self.rng.usize(..OPERATORS.len())]),
            root: self.rng.usize(..self.ranks),
            len: self.rng.usize(33..300),
            seed: self.rng.usize(..1 << 20),
        }
    }

    /// A case whose larger buffer holds a little over `bytes`.
    fn of_size(&mut self, kind: Kind, bytes: usize) -> Case {
        let case = self.case(kind);
        let chunks = if kind.is_chunked() { self.ranks } else { 1 };
        Case {
            len: bytes / case.format.bytes / chunks + case.len,
            ..case
        }
    }
}

/// Every collective and placement x type x operator.
pub fn combinations(ranks: usize) -> Vec<Case> {
    let mut draw = Draw::new(1, ranks);
    let mut cases = Vec::new();
    for format in FORMATS {
        for operator in OPERATORS.map(Some) {
            cases.extend(REDUCTIONS.map(|kind| Case {
                format,
                operator,
                ..draw.case(kind)
            }));
        }
        cases.extend(MOVES.map(|kind| Case {
            format,
            ..draw.case(kind)
        }));
    }
    cases
}

/// Every rooted operation and placement x root.
pub fn roots(ranks: usize) -> Vec<Case> {
    let mut draw = Draw::new(2, ranks);
    let rooted = Kind::all().filter(|kind| kind.has_root());
    let pairs = rooted.flat_map(|kind| (0..ranks).map(move |root| (kind, root)));
    pairs
        .map(|(kind, root)| Case {
            root,
            ..draw.case(kind)
        })
        .collect()
}

/// Every collective and placement x awkward length.
pub fn lengths(ranks: usize) -> Vec<Case> {
    let mut draw = Draw::new(3, ranks);
    let pairs = LENGTHS
        .into_iter()
        .flat_map(|len| Kind::all().map(move |kind| (kind, len)));
    pairs
        .map(|(kind, len)| Case {
            len,
            ..draw.case(kind)
        })
        .collect()
}

/// Buffers that take several steps: NCCL moves 512 KiB at a time, through a queue of 4 MiB.
pub fn large(ranks: usize) -> Vec<Case> {
    let mut draw = Draw::new(4, ranks);
    let mut cases: Vec<_> = Kind::all()
        .map(|kind| draw.of_size(kind, 1 << 20))
        .collect();
    cases.push(draw.of_size(Kind::AllReduceInPlace, 9 << 20));
    cases
}

/// Each collective and placement once.
pub fn sample(seed: u64, ranks: usize) -> Vec<Case> {
    let mut draw = Draw::new(100 + seed, ranks);
    Kind::all().map(|kind| draw.case(kind)).collect()
}

/// Several messages of different lengths between the same two ranks, which must arrive in order.
pub fn messages(ranks: usize) -> Vec<Case> {
    let mut draw = Draw::new(5, ranks);
    let root = 1 % ranks;
    [5, 0, 1, 300, 5, 2]
        .map(|len| Case {
            root,
            len,
            ..draw.case(Kind::SendRecv)
        })
        .to_vec()
}

/// Lengths whose last elements NCCL's one-rank scaling kernel misses before 2.29.7.
pub fn one_rank_tails() -> Vec<Case> {
    let mut draw = Draw::new(6, 1);
    let mut cases = Vec::new();
    for format in FORMATS {
        for operator in [Operator::Avg, Operator::PreMulSum].map(Some) {
            for (index, len) in tail_lengths(format).into_iter().enumerate() {
                // The longest is for all-reduce alone, in both placements.
                let kinds = if index == 2 {
                    &REDUCTIONS[..2]
                } else {
                    &REDUCTIONS
                };
                cases.extend(kinds.iter().map(|&k| Case {
                    format,
                    operator,
                    len,
                    ..draw.case(k)
                }));
            }
        }
    }
    cases
}

/// The kernel has a block per 16 KiB, 32 at most. It gives each block `len / blocks` elements,
/// rounded down and then up to 16 bytes, so the remainder is lost when that adds nothing.
fn tail_lengths(format: Format) -> [usize; 3] {
    [(16 << 10, 1), (36 << 10, 2), (512 << 10, 31)].map(|(bytes, tail)| bytes / format.bytes + tail)
}

#[test]
fn the_old_one_rank_kernel_would_miss_each_tail() {
    for format in FORMATS {
        for len in tail_lengths(format) {
            let blocks = (len * format.bytes).div_ceil(16 << 10).min(32);
            let written = blocks * (len / blocks).next_multiple_of(16 / format.bytes);
            assert!(written < len, "{len} x {format:?}");
        }
    }
}
