//! AdamW, with its step counts on the device.

use nccl::{DataType, DeviceBuffer, DeviceSlice, DeviceSliceMut, DynSlice, DynSliceMut};
use nccl::{Result, Stream};

use super::args::{ADAMW, ADAMW_F64, ADVANCE, AdamWHead, AdvanceArgs, THREADS, Update};
use super::list::Batch;
use super::{Kernels, address, sized, type_code};
use crate::invalid;

pub(crate) type AdamWSettings = super::args::Rates;

/// A parameter or a part of one. The moments are f64 for an f64 parameter, and else f32.
pub(crate) struct AdamWTensor<'a> {
    /// Which step count applies.
    pub slot: usize,
    pub weight_decay: f64,
    pub param: DynSliceMut<'a>,
    pub grad: DynSlice<'a>,
    pub exp_avg: DynSliceMut<'a>,
    pub exp_avg_sq: DynSliceMut<'a>,
}

/// A step count for each parameter, as one that has no gradient sits a step out.
#[derive(Debug)]
pub(crate) struct AdamWSteps {
    kernels: Kernels,
    counts: DeviceBuffer<u64>,
    /// Two for each count.
    corrections: DeviceBuffer<f64>,
}

impl AdamWSteps {
    pub fn new(kernels: &Kernels, stream: &Stream, slots: usize) -> Result<Self> {
        Ok(Self {
            kernels: kernels.clone(),
            counts: DeviceBuffer::zeros(stream, slots)?,
            corrections: DeviceBuffer::zeros(stream, slots.saturating_mul(2))?,
        })
    }

    pub fn counts(&self) -> DeviceSlice<'_, u64> {
        self.counts.view()
    }

    pub fn counts_mut(&mut self) -> DeviceSliceMut<'_, u64> {
        self.counts.view_mut()
    }

    /// Unless `skip` is set, counts a step for each slot whose `present` is not zero, and updates
    /// those slots' tensors.
    pub fn step<'t>(
        &mut self,
        config: &AdamWSettings,
        skip: DeviceSlice<'_, f64>,
        present: DeviceSlice<'_, u32>,
        tensors: impl IntoIterator<Item = AdamWTensor<'t>>,
    ) -> Result<()> {
        let (stream, slots) = (self.counts.stream(), self.counts.len());
        let target = self.kernels.on(stream);
        let head = AdamWHead {
            rates: *config,
            corrections: address(stream, self.corrections.view())?,
        };
        let advance = AdvanceArgs {
            rates: *config,
            skip: sized(stream, skip, 1)?,
            present: sized(stream, present, slots)?,
            steps: address(stream, self.counts.view())?,
            corrections: head.corrections,
            slots: slots as u64,
        };
        // SAFETY: all is on the stream and as long as the slots need, and `self` is exclusive.
        unsafe { target.run(&ADVANCE, slots.div_ceil(THREADS as usize), &advance) }?;

        let mut single = Batch::new(target, ADAMW, head);
        let mut double = Batch::new(target, ADAMW_F64, head);
        for tensor in tensors {
            let (len, data_type) = (tensor.param.len(), tensor.param.data_type());
            let (batch, moments) = match data_type {
                DataType::F64 => (&mut double, DataType::F64),
                _ => (&mut single, DataType::F32),
            };
            if [tensor.exp_avg.data_type(), tensor.exp_avg_sq.data_type()] != [moments; 2] {
                return Err(invalid(format!(
                    "the moments of a parameter of {data_type} must be {moments}"
                )));
            }
            if tensor.slot >= slots {
                return Err(invalid(format!(
                    "there is no parameter {}: the optimiser has {slots}",
                    tensor.slot
                )));
            }
            let update = Update {
                gradient: sized(stream, tensor.grad, len)?,
                parameter: address(stream, tensor.param.view())?,
                average: sized(stream, tensor.exp_avg.view(), len)?,
                square_average: sized(stream, tensor.exp_avg_sq.view(), len)?,
                slot: tensor.slot as u64,
                weight_decay: tensor.weight_decay,
            };
            let types = (type_code(tensor.grad.data_type())?, type_code(data_type)?);
            // SAFETY: the four views have one length and stream, and `'t` outlives this call.
            unsafe { batch.push(len, types, update) }?;
        }
        single.flush()?;
        double.flush()
    }
}
