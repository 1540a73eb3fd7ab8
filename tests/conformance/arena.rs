//! The buffers of a batch of cases, laid out in one allocation with guard bytes around each.
//!
//! One upload and one download serve the whole batch, which matters where processes take turns on
//! one GPU. Every byte is checked afterwards: outputs, inputs and guards.

use std::ops::Range;
use std::rc::Rc;

use crate::case::{Case, Run, Source};
use crate::format::bits_of;
use crate::oracle::Allowed;
use crate::table::{PERIOD, Table};

const FILLER: u8 = 0xa5;
/// The least number of guard bytes on each side of a buffer, and the alignment before its offset.
const GUARD: usize = 64;

/// One buffer of one case.
struct Region {
    case: Case,
    table: Rc<Table>,
    name: &'static str,
    bytes: Range<usize>,
    after: Vec<Run>,
}

#[derive(Default)]
pub struct Arena {
    /// What to upload.
    pub image: Vec<u8>,
    regions: Vec<Region>,
}

impl Arena {
    /// Adds the buffers of `rank` for a case, and returns where its input and its output lie. A
    /// case that will be `refused` must leave them as they were.
    pub fn add(
        &mut self,
        case: Case,
        table: &Rc<Table>,
        rank: usize,
        refused: bool,
    ) -> [Option<Range<usize>>; 2] {
        let [input, output] = case.buffers(rank, table.rows.len());
        // NCCL's fast path needs 16-byte alignment of every buffer on every rank. One case in three
        // has that; in the others, the offsets differ between buffers and between ranks.
        let offset = |step| {
            if case.seed.is_multiple_of(3) {
                0
            } else {
                (case.seed + step * rank) % 7
            }
        };
        let buffers = [
            ("input", input, offset(1)),
            ("output", output, offset(2) * 3),
        ];
        buffers.map(|(name, contents, offset)| {
            let contents = contents?;
            let start = self.image.len().next_multiple_of(GUARD) + GUARD;
            let start = start + offset * case.format.bytes;
            self.pad_to(start);
            for &run in &contents.before {
                append(&mut self.image, &case, table, run);
            }
            let bytes = start..self.image.len();
            self.pad_to(bytes.end + GUARD);
            let after = if refused {
                contents.before
            } else {
                contents.after
            };
            let table = table.clone();
            self.regions.push(Region {
                case,
                table,
                name,
                bytes: bytes.clone(),
                after,
            });
            Some(bytes)
        })
    }

    fn pad_to(&mut self, len: usize) {
        self.image.resize(len, FILLER);
    }

    /// Describes the first wrong element of each buffer in `actual`, and each overwritten guard.
    pub fn faults(&self, actual: &[u8]) -> Vec<String> {
        let mut faults = Vec::new();
        let mut checked = 0;
        for region in &self.regions {
            let Region {
                case, name, bytes, ..
            } = region;
            let guards = [
                ("before", checked..bytes.start),
                ("after", bytes.end..bytes.end + GUARD),
            ];
            for (side, guard) in guards {
                if actual[guard.clone()] != self.image[guard] {
                    faults.push(format!("{case}: memory {side} the {name} was overwritten"));
                }
            }
            checked = bytes.end + GUARD;
            if let Err(fault) = region.check(&actual[bytes.clone()]) {
                faults.push(format!("{case}: in the {name}, {fault}"));
            }
        }
        faults
    }
}

fn append(image: &mut Vec<u8>, case: &Case, table: &Table, run: Run) {
    let size = case.format.bytes;
    let end = image.len() + run.len * size;
    let filler = [FILLER; 8 * PERIOD];
    let row = match run.source {
        Source::Input(rank) => &table.rows[rank][..],
        _ => &filler,
    };
    let mut rest = &row[(case.seed + run.start) % PERIOD * size..];
    while image.len() < end {
        image.extend_from_slice(&rest[..rest.len().min(end - image.len())]);
        rest = row;
    }
}

impl Region {
    fn check(&self, actual: &[u8]) -> Result<(), String> {
        let size = self.case.format.bytes;
        let mut first = 0;
        for &run in &self.after {
            let actual = &actual[first * size..][..run.len * size];
            if let Some((index, bits, allowed)) = self.first_wrong(run, actual) {
                let index = first + index;
                return Err(format!(
                    "element {index} has the bits {bits}, not {allowed:?}"
                ));
            }
            first += run.len;
        }
        Ok(())
    }

    fn first_wrong(&self, run: Run, actual: &[u8]) -> Option<(usize, u64, Allowed)> {
        let format = self.case.format;
        // Comparing bytes is far quicker than judging elements, so a period that is known to be
        // right stands in for the oracle.
        let mut right = Vec::new();
        if !matches!(run.source, Source::Reduced) {
            append(
                &mut right,
                &self.case,
                &self.table,
                Run {
                    len: run.len.min(PERIOD),
                    ..run
                },
            );
        }
        for (period, actual) in actual.chunks(PERIOD * format.bytes).enumerate() {
            if right.starts_with(actual) {
                continue;
            }
            for (index, bits) in actual.chunks(format.bytes).map(bits_of).enumerate() {
                let column = (self.case.seed + run.start + index) % PERIOD;
                let allowed = match run.source {
                    Source::Filler => Allowed::Bits(bits_of(&[FILLER; 8][..format.bytes])),
                    Source::Input(rank) => Allowed::Bits(self.table.input(rank, column)),
                    Source::Reduced => self.table.reduced[column],
                };
                if !allowed.admits(format, bits) {
                    return Some((period * PERIOD + index, bits, allowed));
                }
            }
            right = actual.to_vec();
        }
        None
    }
}

#[test]
fn any_wrong_byte_is_a_fault() {
    use crate::{case::Kind, format::Format, oracle::Operator};

    let (format, operator) = (Format::of(nccl::DataType::I32), Some(Operator::Sum));
    let case = Case {
        kind: Kind::AllReduce,
        format,
        operator,
        root: 0,
        len: 600,
        seed: 1,
    };
    let mut arena = Arena::default();
    let table = Rc::new(Table::new(format, operator, 1));
    let [input, output] = arena.add(case, &table, 0, false).map(Option::unwrap);
    let mut actual = arena.image.clone();
    assert_eq!(
        arena.faults(&actual).len(),
        1,
        "the output is not written yet"
    );

    actual.copy_within(input, output.start);
    assert_eq!(arena.faults(&actual), [""; 0]);
    for byte in 0..actual.len() {
        actual[byte] ^= 1;
        assert_eq!(arena.faults(&actual).len(), 1, "byte {byte}");
        actual[byte] ^= 1;
    }
}
