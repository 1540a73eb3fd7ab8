//! How many ranks had a gradient for each parameter, and how many had a batch.

use nccl::{Communicator, DeviceBuffer, DeviceSlice, PinnedBuffer, ReduceOp, Result, Stream};

use crate::metrics::Meter;

pub(crate) struct Tally {
    /// One for each slot, and then the active ranks.
    counts: DeviceBuffer<u32>,
    /// A vote is made from these on the device. An upload would need host memory for each step
    /// that the host is ahead.
    ones: DeviceBuffer<u32>,
    host: PinnedBuffer<u32>,
    downloaded: bool,
}

impl Tally {
    pub fn new(stream: &Stream, slots: usize) -> Result<Self> {
        Ok(Self {
            counts: DeviceBuffer::zeros(stream, slots + 1)?,
            ones: DeviceBuffer::from_slice(stream, &vec![1; slots + 1])?,
            host: PinnedBuffer::zeros(stream.device(), slots + 1)?,
            downloaded: false,
        })
    }

    /// Sets this rank's vote, with one call for each run of slots that it lacks.
    pub fn vote(&mut self, has: impl Fn(usize) -> bool, active: bool) -> Result<()> {
        self.downloaded = false;
        let (slots, mut counts) = (self.slots(), self.counts.view_mut());
        if !active {
            return counts.fill(0);
        }
        counts.copy_from(&self.ones)?;
        let mut end = 0;
        while let Some(start) = (end..slots).find(|&slot| !has(slot)) {
            end = (start..slots).find(|&slot| has(slot)).unwrap_or(slots);
            counts.view_mut().slice(start..end).fill(0)?;
        }
        Ok(())
    }

    pub fn count(&mut self, comm: &Communicator, meter: &mut Meter) -> Result<()> {
        let _timer = meter.communication(self.counts.stream())?;
        meter.count_ring(comm, self.counts.len() * size_of::<u32>(), 2);
        comm.all_reduce_in_place(&mut self.counts, ReduceOp::Sum)
            .enqueue()
    }

    fn slots(&self) -> usize {
        self.counts.len() - 1
    }

    pub fn present(&self) -> DeviceSlice<'_, u32> {
        self.counts.view().slice(..self.slots())
    }

    pub fn active(&self) -> DeviceSlice<'_, u32> {
        self.counts.view().slice(self.slots()..)
    }

    /// Waits, and returns the count of each slot and that of the active ranks.
    pub fn read(&mut self) -> Result<(&[u32], u32)> {
        if !self.downloaded {
            self.host.download(&self.counts)?;
            self.downloaded = true;
        }
        let slots = self.slots();
        let counts = self.host.wait()?;
        Ok((&counts[..slots], counts[slots]))
    }
}
