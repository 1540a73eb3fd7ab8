//! What a finished step gives: gradients, their norm, and who had any.

use nccl::{DeviceBuffer, DynSlice, DynSliceMut, PinnedBuffer, ReduceOp, Result, Stream};

use super::bucket::Bucket;
use super::layout::Layout;
use super::{GradientSync, Phase, on_stream};
use crate::invalid;
use crate::kernels::{Factor, Kernels, Norm, Transfer, Verdict};

/// The norm, and what follows from it on the device.
pub(crate) struct Judge {
    pub verdict: Verdict,
    norm: Norm,
    squares: DeviceBuffer<f64>,
    host: PinnedBuffer<f64>,
    /// Measuring takes a pass over the gradients, so it is put off until something needs it.
    measured: bool,
    downloaded: bool,
    /// Whether the gradients may have shrunk since they were measured.
    clipped: bool,
}

impl Judge {
    pub(super) fn new(kernels: &Kernels, stream: &Stream) -> Result<Self> {
        Ok(Self {
            verdict: Verdict::new(kernels, stream)?,
            norm: Norm::new(kernels, stream)?,
            squares: DeviceBuffer::zeros(stream, 1)?,
            host: PinnedBuffer::zeros(stream.device(), 1)?,
            measured: false,
            downloaded: false,
            clipped: false,
        })
    }
}

/// These need a finished step. Those that return a number or a `bool` wait for the device, and
/// give the same answer on every rank. They send nothing, so one rank may ask alone.
impl GradientSync {
    /// The combined gradient of parameter `index`, on the main stream. If no rank had one, it is
    /// zeros, or what compression had held back. If all ranks were idle, it means nothing.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](nccl::ErrorKind::InvalidArgument) for a wrong index, with no finished
    /// step, or when [sharded](crate::SyncConfig::sharded).
    pub fn gradient(&self, index: usize) -> Result<DynSlice<'_>> {
        self.expect_whole()?;
        self.layout.parameter(index)?;
        let place = &self.layout.places[index];
        Ok(self.buckets[place.bucket].view().slice(place.range.clone()))
    }

    /// Enqueues a copy of each [`gradient`](Self::gradient) for which `into` has `Some`, in a few
    /// launches.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](nccl::ErrorKind::InvalidArgument) as for [`gradient`](Self::gradient),
    /// or unless there is an entry for each parameter, and the views fit and belong to one stream.
    pub fn copy_gradients(&mut self, into: &mut [Option<DynSliceMut<'_>>]) -> Result<()> {
        self.expect_whole()?;
        let views = into.iter().map(|view| view.as_ref().map(DynSliceMut::view));
        let stream = self.expect_each("gradient", views)?;
        for (number, bucket) in self.buckets.iter_mut().enumerate() {
            let parts = (self.layout.places.iter().zip(&mut *into))
                .filter(|(place, _)| place.bucket == number)
                .filter_map(|(place, view)| Some((place.range.start, view.as_mut()?.view_mut())));
            on_stream(&stream, bucket.view_mut(), |bucket| {
                self.kernels
                    .unpack(bucket.view(), parts, Transfer::default())
            })?;
        }
        Ok(())
    }

    /// Whether any rank had a gradient for parameter `index`.
    ///
    /// # Errors
    ///
    /// The failure of the step, or [`InvalidArgument`](nccl::ErrorKind::InvalidArgument) if none
    /// is finished or the index is wrong.
    pub fn has_gradient(&mut self, index: usize) -> Result<bool> {
        self.expect_finished()?;
        self.layout.parameter(index)?;
        Ok(self.tally.read()?.0[self.layout.places[index].slot] > 0)
    }

    /// How many ranks were not [`idle`](Self::idle).
    ///
    /// # Errors
    ///
    /// The failure of the step, or [`InvalidArgument`](nccl::ErrorKind::InvalidArgument) if none
    /// is finished.
    pub fn active_ranks(&mut self) -> Result<usize> {
        self.expect_finished()?;
        Ok(self.tally.read()?.1 as usize)
    }

    /// The Euclidean norm of all combined gradients, as it was before the last
    /// [`clip_norm`](Self::clip_norm). It is summed in `f64`, so from about 1e154 on it is infinite.
    ///
    /// # Errors
    ///
    /// The failure of the step, or [`InvalidArgument`](nccl::ErrorKind::InvalidArgument) if none
    /// is finished.
    pub fn norm(&mut self) -> Result<f64> {
        self.expect_finished()?;
        self.irrevocably(Self::measure)?;
        let judge = &mut self.judge;
        if !judge.downloaded {
            judge.host.download(&judge.squares)?;
            judge.downloaded = true;
        }
        Ok(judge.host.wait()?[0].sqrt())
    }

    /// Whether the [`norm`](Self::norm) is finite, and so the combined gradients are free of NaN and
    /// infinity. If not, skip the step, as [`AdamW`](crate::AdamW) and the residuals of compression
    /// do by themselves.
    ///
    /// # Errors
    ///
    /// Those of [`norm`](Self::norm).
    pub fn is_finite(&mut self) -> Result<bool> {
        self.norm().map(f64::is_finite)
    }

    /// Multiplies the gradients by `max_norm / (norm + 1e-6)` if that is below 1, as PyTorch's
    /// `clip_grad_norm_` does. A norm that is not finite leaves them as they are. All ranks must
    /// call it alike. It does not wait.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](nccl::ErrorKind::InvalidArgument) if `max_norm` is negative or NaN, or
    /// unless there is a finished step that no optimiser has used.
    pub fn clip_norm(&mut self, max_norm: f64) -> Result<()> {
        self.expect_unapplied()?;
        if max_norm.is_nan() || max_norm < 0.0 {
            return Err(invalid(format!(
                "the norm to clip to must be 0 or more, not {max_norm}"
            )));
        }
        self.irrevocably(|sync| {
            sync.judge.measured &= !sync.judge.clipped;
            sync.measure()?;
            sync.decide(Some(max_norm))?;
            sync.judge.clipped = true;
            let clip = Transfer {
                factor: Factor::Cell(sync.judge.verdict.clip()),
                ..Transfer::default()
            };
            let shares = shares_mut(&mut sync.buckets, &sync.layout);
            sync.kernels.scale(shares, clip)
        })
    }

    /// Multiplies the gradients by `factor`, such as one over a loss scale or over the number of
    /// micro-batches. All ranks must call it alike. It does not wait.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](nccl::ErrorKind::InvalidArgument) if `factor` is not finite, or unless
    /// there is a finished step that no optimiser has used.
    pub fn scale(&mut self, factor: f64) -> Result<()> {
        self.expect_unapplied()?;
        if !factor.is_finite() {
            return Err(invalid(format!(
                "gradients cannot be scaled by {factor}, which is not finite"
            )));
        }
        self.irrevocably(|sync| {
            let shares = shares_mut(&mut sync.buckets, &sync.layout);
            sync.kernels.scale(shares, Transfer::scaled(factor))?;
            sync.gradients_changed()
        })
    }

    pub(super) fn gradients_changed(&mut self) -> Result<()> {
        self.judge.measured = false;
        // Measuring shards is collective, so it cannot wait until one rank asks.
        if self.config.sharded {
            self.measure()?;
        }
        Ok(())
    }

    /// Replicated gradients have the same bits on every rank, and so has their norm.
    pub(crate) fn measure(&mut self) -> Result<()> {
        let judge = &mut self.judge;
        if judge.measured {
            return Ok(());
        }
        (judge.measured, judge.downloaded, judge.clipped) = (true, false, false);
        let shares = (self.buckets.iter().zip(&self.layout.buckets))
            .map(|(bucket, plan)| bucket.view().slice(plan.share.clone()));
        judge.norm.sum_squares(shares, judge.squares.view_mut())?;
        if self.config.sharded {
            let _exposed = self.meter.exposed(&self.stream)?;
            let _timer = self.meter.communication(&self.stream)?;
            self.meter.count_ring(&self.comm, size_of::<f64>(), 2);
            self.comm
                .all_reduce_in_place(&mut judge.squares, ReduceOp::Sum)
                .enqueue()?;
        }
        self.decide(None)
    }

    fn decide(&mut self, max_norm: Option<f64>) -> Result<()> {
        let (squares, active) = (self.judge.squares.view(), self.tally.active());
        self.judge.verdict.decide(squares, max_norm, active)
    }

    fn expect_finished(&self) -> Result<()> {
        self.expect_healthy()?;
        match self.phase {
            Phase::Reduced | Phase::Applied => Ok(()),
            Phase::Blank | Phase::Open => Err(invalid(
                "there are no combined gradients until a step is finished; call finish first",
            )),
        }
    }

    pub(crate) fn expect_unapplied(&self) -> Result<()> {
        self.expect_finished()?;
        if self.phase == Phase::Applied {
            return Err(invalid(
                "an optimiser has already used the gradients of this step",
            ));
        }
        Ok(())
    }

    pub(crate) fn mark_applied(&mut self) {
        self.phase = Phase::Applied;
    }

    fn expect_whole(&self) -> Result<()> {
        self.expect_finished()?;
        if self.config.sharded {
            return Err(invalid(
                "no rank has a whole gradient when they are sharded; only AdamW can use them",
            ));
        }
        Ok(())
    }
}

pub(super) fn shares_mut<'a>(
    buckets: &'a mut [Bucket],
    layout: &'a Layout,
) -> impl Iterator<Item = DynSliceMut<'a>> {
    (buckets.iter_mut().zip(&layout.buckets))
        .map(|(bucket, plan)| bucket.view_mut().slice(plan.share.clone()))
}
