//! PreMulSum operators.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use nccl_sys::*;

use super::comm::Comm;
use super::op::{Buffer, Scalar, read_scalar};
use super::{Failure, Result, not_null, put};
use crate::cuda::SendPtr;
use crate::reduce::{Operator, Type};
use crate::sync::lock;

const BUILT_IN: u32 = 5;

enum Factor {
    Host(u64),
    Device(SendPtr<c_void>),
}

#[derive(Default)]
pub(super) struct RedOps(BTreeMap<u32, (Type, Factor)>);

impl Comm {
    pub(super) fn element_type(&self, raw: ncclDataType_t) -> Result<Type> {
        let has_fp8 = self.device.settings.pose.version() >= 22400;
        let ty = Type::from_raw(raw.0)
            .filter(|ty| has_fp8 || !matches!(ty, Type::F8E4M3 | Type::F8E5M2));
        ty.ok_or_else(|| Failure::argument(format!("invalid type {}", raw.0 as i32)))
    }

    /// An op takes a copy, so the operator may be destroyed as soon as the call returns.
    pub(super) fn operator(&self, raw: ncclRedOp_t, ty: Type) -> Result<(Operator, Scalar)> {
        if let Some(operator) = Operator::from_raw(raw.0) {
            return Ok((operator, Scalar::Value(0)));
        }
        let scalar = match lock(&self.red_ops).0.get(&raw.0) {
            Some((own, _)) if *own != ty => {
                return Err(Failure::argument(format!(
                    "reduction operation {} is for {own}, not {ty}",
                    raw.0
                )));
            }
            Some((_, Factor::Host(value))) => Scalar::Value(*value),
            Some((_, Factor::Device(ptr))) => Scalar::OnDevice(Buffer::new(ptr.get(), ty.size())),
            None => return Err(unknown(raw)),
        };
        Ok((Operator::PreMulSum, scalar))
    }
}

fn unknown(raw: ncclRedOp_t) -> Failure {
    Failure::argument(format!(
        "reduction operation {} unknown to this communicator",
        raw.0 as i32
    ))
}

pub(crate) unsafe fn create_pre_mul_sum(
    out: *mut ncclRedOp_t,
    scalar: *mut c_void,
    ty: ncclDataType_t,
    residence: ncclScalarResidence_t,
    comm: ncclComm_t,
) -> Result {
    // One series for the process, so that another communicator's operator is unknown.
    static NEXT: AtomicU32 = AtomicU32::new(0);
    Comm::with(comm, |comm| {
        comm.ready()?;
        not_null(out, "op")?;
        not_null(scalar, "scalar")?;
        let ty = comm.element_type(ty)?;
        let factor = if residence == ncclScalarHostImmediate {
            // SAFETY: the C caller's pointer to one element.
            Factor::Host(unsafe { read_scalar(scalar.cast(), ty) })
        } else {
            Factor::Device(SendPtr(scalar))
        };
        let raw = BUILT_IN + NEXT.fetch_add(1, Relaxed) % (i32::MAX as u32 - BUILT_IN);
        lock(&comm.red_ops).0.insert(raw, (ty, factor));
        // SAFETY: the C caller's out-pointer.
        unsafe { put(out, "op", ncclRedOp_t(raw)) }
    })
}

pub(crate) fn destroy(op: ncclRedOp_t, comm: ncclComm_t) -> Result {
    Comm::with(comm, |comm| {
        lock(&comm.red_ops)
            .0
            .remove(&op.0)
            .map(drop)
            .ok_or_else(|| unknown(op))
    })
}
