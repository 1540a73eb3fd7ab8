//! Counts of what a rank has issued. Ranks match their ops by these, as NCCL has no tags.

use super::Call;
use super::issue::Transfer;

#[derive(Clone)]
pub(crate) struct Tally {
    collectives: u64,
    /// Receives from and sends to each rank.
    transfers: Vec<[u64; 2]>,
}

impl Tally {
    pub fn new(ranks: usize) -> Self {
        Self {
            collectives: 0,
            transfers: vec![[0; 2]; ranks],
        }
    }

    /// Counts an op, and returns its number.
    pub(super) fn count(&mut self, call: &Call<'_>) -> u64 {
        let last = call
            .transfers()
            .fold(0, |_, transfer| self.count_transfer(transfer));
        if call.signature.kind.is_transfer() {
            last
        } else {
            self.count_collective()
        }
    }

    #[inline]
    pub(super) fn count_collective(&mut self) -> u64 {
        self.collectives += 1;
        self.collectives
    }

    pub(super) fn count_transfer(&mut self, transfer: Transfer) -> u64 {
        let count = &mut self.transfers[transfer.peer][usize::from(transfer.sends)];
        *count += 1;
        *count
    }

    /// Takes back a collective that NCCL refused.
    pub(super) fn retract_collective(&mut self) {
        self.collectives -= 1;
    }
}
