//! Checks of an op against its library, device and stream.

use nccl_sys::ncclCollConfig_t;

use super::{Call, OpKind};
use crate::{Error, ErrorKind, ReductionKind, Result};

impl Call<'_> {
    /// Returns the op's config as NCCL takes it.
    pub(super) fn check_support(&self) -> Result<Option<ncclCollConfig_t>> {
        let (version, signature) = (self.core.libs().version, &self.signature);
        if signature.data_type.is_fp8() && signature.reduction.is_some() {
            version.require(24, "FP8 reductions")?;
            // NCCL's own refusal would ruin a non-blocking communicator, or the rest of a group.
            if self.core.size == 1 && signature.reduction == Some(ReductionKind::PreMulSum) {
                let message = "NCCL has no PreMulSum of FP8 for a communicator of one rank";
                return Err(Error::new(ErrorKind::Unsupported, message));
            }
        }
        let kind = signature.kind;
        if kind.is_one_sided() {
            version.require(29, "a one-sided op")?;
        }
        let Some(config) = self.config else {
            return Ok(None);
        };
        if kind.is_transfer() {
            return Err(Error::invalid("a send or recv takes no config"));
        }
        if kind.is_one_sided() || kind == OpKind::AllToAllUneven {
            return Err(Error::invalid("NCCL has no config for this kind of op"));
        }
        config.to_raw(version).map(Some)
    }

    pub(super) fn check_stream(&self, first: &Call<'_>) -> Result<()> {
        let (device, stream) = (self.core.context(), &self.stream.state);
        first
            .core
            .context()
            .expect_runtime("the first op of the group", device, "this op")?;
        device.expect_same(
            "the communicator",
            stream.device.context(),
            "the op's memory",
        )?;
        stream.check_thread()?;
        if stream.is_per_thread() && self.core.is_nonblocking() {
            let message = "with NCCL_COMM_BLOCKING=0 NCCL launches from another thread, so the per-thread default stream cannot be used";
            return Err(Error::invalid(message));
        }
        stream.check_recovered()
    }
}
