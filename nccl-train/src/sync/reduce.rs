//! Starting the buckets, in one order on every rank, and ending the step.

use nccl::{Event, ReduceOp, Result};

use super::{GradientSync, Phase};
use crate::kernels::{Factor, Transfer};
use crate::{Compression, invalid};

const SPARE_EVENTS: usize = 8;

impl GradientSync {
    /// Ends the step: starts the buckets that are left, and makes the main stream wait for all.
    /// The host does not wait. All ranks must call it, or [`idle`](Self::idle).
    ///
    /// The event is the end of the step's communication, and fails if any of it does. It may be
    /// dropped.
    ///
    /// A parameter that got no gradient here counts as zero, under any reduction. If it got none on
    /// any rank, it has no [gradient](Self::has_gradient).
    ///
    /// # Errors
    ///
    /// The communicator's failure, if it has one. A later failure shows in every wait.
    pub fn finish(&mut self) -> Result<Event> {
        self.expect_healthy()?;
        self.open();
        self.irrevocably(|sync| sync.end_step(true))
    }

    /// Takes part in a step without a batch, on a rank that has run out of them. It contributes
    /// nothing, and an average divides by the number of ranks that are not idle. The rank gets the
    /// result as all others do, and must step its optimiser too. Repeat it until
    /// [`active_ranks`](Self::active_ranks) is 0.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](nccl::ErrorKind::InvalidArgument) in the middle of a step, and those of
    /// [`finish`](Self::finish).
    pub fn idle(&mut self) -> Result<Event> {
        self.expect_healthy()?;
        if self.phase == Phase::Open {
            return Err(invalid(
                "a rank that has offered gradients in this step cannot be idle; call finish",
            ));
        }
        self.open();
        self.irrevocably(|sync| sync.end_step(false))
    }

    pub(super) fn start_ready_buckets(&mut self) -> Result<()> {
        while self.config.overlap
            && (self.buckets.get(self.started)).is_some_and(|next| next.awaited == 0)
        {
            self.start_next(true, true)?;
        }
        Ok(())
    }

    fn start_next(&mut self, active: bool, aside: bool) -> Result<()> {
        let bucket = &mut self.buckets[self.started];
        let plan = &self.layout.buckets[self.started];
        if active {
            // Padding too: a NaN may have spread to it in the last step, and would count in the norm.
            let blanks = self.layout.blanks(plan, |index| self.offers[index].present);
            let zeros = blanks.map(|range| (range, None));
            self.kernels
                .pack(bucket.view_mut(), zeros, Transfer::default())?;
        } else {
            bucket.fill_neutral(self.config.reduction)?;
        }
        self.started += 1;
        if aside {
            bucket.move_to(&bucket.side.clone())?;
        }
        let prescale = bucket.prescale;
        if prescale != 1.0 {
            // These were not submitted, so there was no copy that could have scaled them.
            let unscaled = (plan.members.iter())
                .filter(|&&index| self.offers[index].present && !self.offers[index].prescaled)
                .map(|&index| self.layout.places[index].range.clone());
            self.kernels
                .scale_parts(bucket.view_mut(), unscaled, prescale)?;
        }
        bucket.reduce(&self.comm, &self.config, &mut self.meter)
    }

    fn end_step(&mut self, active: bool) -> Result<Event> {
        let has = |slot: usize| self.offers[self.layout.order[slot]].present;
        self.tally.vote(has, active)?;
        let timer = self.meter.exposed(&self.stream)?;
        // With nothing to run beside, the way to a side stream and back would only add latency.
        let aside = self.started > 0 || self.buckets.iter().any(|b| b.reducer.is_some());
        while self.started < self.buckets.len() {
            self.start_next(active, aside)?;
        }
        for bucket in &mut self.buckets {
            bucket.move_to(&self.stream)?;
        }
        self.tally.count(&self.comm, &mut self.meter)?;
        drop(timer);

        if self.config.reduction == ReduceOp::Avg {
            // The buckets started before anyone knew who is idle. If nobody is, this touches nothing.
            let mean = Transfer {
                factor: Factor::Mean {
                    ranks: self.comm.size() as u32,
                    active: self.tally.active(),
                },
                ..Transfer::default()
            };
            let shares = super::outcome::shares_mut(&mut self.buckets, &self.layout);
            self.kernels.scale(shares, mean)?;
        }
        self.phase = Phase::Reduced;
        self.gradients_changed()?;
        if self.config.compression != Compression::None {
            self.commit_residuals()?;
        }
        self.meter.count_step();
        if !std::mem::replace(&mut self.warm, true) {
            // A stream reuses its dropped events. These stand in for those that a download or the
            // caller will hold from one step into the next.
            let spares = (0..SPARE_EVENTS).map(|_| self.stream.record());
            drop(spares.collect::<Result<Vec<_>>>()?);
        }
        self.stream.record()
    }

    /// Only now is it known whether any bucket held a NaN, so that none may keep its residual.
    fn commit_residuals(&mut self) -> Result<()> {
        self.measure()?;
        for side in &self.sides {
            self.stream.overlap(side, |overlap| {
                let skip = self.judge.verdict.skip();
                let skip = if *side == self.stream {
                    skip
                } else {
                    overlap.lend(skip)?
                };
                (self.buckets.iter_mut())
                    .filter(|bucket| bucket.side == *side)
                    .filter_map(|bucket| bucket.reducer.as_mut())
                    .try_for_each(|reducer| reducer.commit(Some(skip)))
            })?;
        }
        Ok(())
    }
}
