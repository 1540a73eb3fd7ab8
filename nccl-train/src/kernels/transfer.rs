//! Pack, unpack, cast and scale, which are one kernel.

use std::ops::Range;

use nccl::{DeviceSlice, DynSlice, DynSliceMut, Result, Stream};

use super::args::{Pair, TRANSFER, TransferHead};
use super::list::Batch;
use super::{Kernels, address, expect_len, sized, type_code};
use crate::invalid;

/// What happens to each value: `to = from * scale * factor`, with `from + to` in the place of `from`
/// if it accumulates. The arithmetic is in f32, or in f64 if either side is.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Transfer<'a> {
    pub scale: f64,
    pub factor: Factor<'a>,
    pub accumulate: bool,
}

impl Default for Transfer<'_> {
    fn default() -> Self {
        Self {
            scale: 1.0,
            factor: Factor::One,
            accumulate: false,
        }
    }
}

impl Transfer<'_> {
    pub fn scaled(scale: f64) -> Self {
        Self {
            scale,
            ..Self::default()
        }
    }
}

/// A number that is read on the device, from a view of one element.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) enum Factor<'a> {
    #[default]
    One,
    Cell(DeviceSlice<'a, f64>),
    /// `ranks / active`, or 1 if none is active.
    Mean {
        ranks: u32,
        active: DeviceSlice<'a, u32>,
    },
}

const IN_PLACE: u32 = 2;

struct Copies<'a> {
    stream: &'a Stream,
    accumulate: bool,
    batch: Batch<'a, TransferHead, Pair, 126>,
}

impl<'a> Copies<'a> {
    fn new(all: &'a Kernels, stream: &'a Stream, how: Transfer, in_place: bool) -> Result<Self> {
        let mut head = TransferHead {
            scale: how.scale,
            mode: match how.accumulate {
                false if in_place => IN_PLACE,
                accumulate => accumulate.into(),
            },
            ..TransferHead::default()
        };
        match how.factor {
            Factor::One => {}
            Factor::Cell(cell) => head.factor = sized(stream, cell, 1)?,
            Factor::Mean { ranks, active } => {
                (head.ranks, head.active) = (ranks, sized(stream, active, 1)?);
            }
        }
        Ok(Self {
            stream,
            accumulate: how.accumulate,
            batch: Batch::new(all.on(stream), TRANSFER, head),
        })
    }

    /// # Safety
    ///
    /// Both views must stay borrowed until the flush, and `to` must be exclusive but for `from`
    /// being the very same memory.
    unsafe fn push(&mut self, from: Option<DynSlice>, to: DynSlice) -> Result<()> {
        if from.is_none() && self.accumulate {
            return Ok(());
        }
        let from_type = type_code(from.unwrap_or(to).data_type())?;
        let pair = Pair {
            from: from.map_or(Ok(0), |from| sized(self.stream, from, to.len()))?,
            to: address(self.stream, to)?,
        };
        let types = (from_type, type_code(to.data_type())?);
        // SAFETY: both have this length, these types and the stream.
        unsafe { self.batch.push(to.len(), types, pair) }
    }
}

fn part(bucket: DynSlice<'_>, range: Range<usize>, least: usize) -> Result<DynSlice<'_>> {
    if least <= range.start && range.start <= range.end && range.end <= bucket.len() {
        return Ok(bucket.slice(range));
    }
    Err(invalid(format!(
        "the part {range:?} of a bucket is not within {least}..{}",
        bucket.len()
    )))
}

impl Kernels {
    /// Fills ascending, disjoint ranges of `bucket`. An absent tensor gives zeros, or leaves its
    /// range as it is if the transfer accumulates.
    pub fn pack<'t>(
        &self,
        bucket: DynSliceMut<'_>,
        parts: impl IntoIterator<Item = (Range<usize>, Option<DynSlice<'t>>)>,
        how: Transfer<'_>,
    ) -> Result<()> {
        let mut copies = Copies::new(self, bucket.stream(), how, false)?;
        let mut filled = 0;
        for (range, tensor) in parts {
            let to = part(bucket.view(), range.clone(), filled)?;
            filled = range.end;
            // SAFETY: the bucket is exclusive, its parts are disjoint, and `'t` outlives this call.
            unsafe { copies.push(tensor, to) }?;
        }
        copies.batch.flush()
    }

    /// Fills each tensor from `bucket`, starting at its offset.
    pub fn unpack<'t>(
        &self,
        bucket: DynSlice<'_>,
        parts: impl IntoIterator<Item = (usize, DynSliceMut<'t>)>,
        how: Transfer<'_>,
    ) -> Result<()> {
        let mut copies = Copies::new(self, bucket.stream(), how, false)?;
        for (offset, tensor) in parts {
            let from = part(bucket, offset..offset.saturating_add(tensor.len()), 0)?;
            // SAFETY: each tensor is exclusive for `'t`, which outlives this call.
            unsafe { copies.push(Some(from), tensor.view()) }?;
        }
        copies.batch.flush()
    }

    pub fn cast(&self, from: DynSlice<'_>, to: DynSliceMut<'_>, how: Transfer<'_>) -> Result<()> {
        expect_len(to.len(), from.len())?;
        self.unpack(from, [(0, to)], how)
    }

    /// Scales ascending, disjoint ranges of `bucket` in place.
    pub fn scale_parts(
        &self,
        bucket: DynSliceMut<'_>,
        ranges: impl IntoIterator<Item = Range<usize>>,
        scale: f64,
    ) -> Result<()> {
        let mut copies = Copies::new(self, bucket.stream(), Transfer::scaled(scale), true)?;
        let mut done = 0;
        for range in ranges {
            let values = part(bucket.view(), range.clone(), done)?;
            done = range.end;
            // SAFETY: the bucket is exclusive, and its parts are disjoint.
            unsafe { copies.push(Some(values), values) }?;
        }
        copies.batch.flush()
    }

    /// Scales in place. If the scale comes to 1, the kernel touches nothing.
    pub fn scale<'t>(
        &self,
        tensors: impl IntoIterator<Item = DynSliceMut<'t>>,
        how: Transfer<'_>,
    ) -> Result<()> {
        let mut tensors = tensors.into_iter().peekable();
        let Some(stream) = tensors.peek().map(DynSliceMut::stream) else {
            return Ok(());
        };
        let mut copies = Copies::new(self, stream, how, true)?;
        for tensor in tensors {
            // SAFETY: each tensor is exclusive for `'t`, which outlives this call.
            unsafe { copies.push(Some(tensor.view()), tensor.view()) }?;
        }
        copies.batch.flush()
    }
}
