//! Turns a case and its untyped buffers into calls of the typed API.

use nccl::{
    Communicator, DataType, DeviceSlice, DeviceSliceMut, Element, F8E4M3, F8E5M2, Op, PreMulSum,
    ReduceOp, Reduction, Result, bf16, f16,
};

use crate::case::{Case, Kind};
use crate::oracle::Operator;

/// What one rank passes to the operation of one case.
pub struct Call<'a> {
    pub comm: &'a Communicator,
    pub case: Case,
    pub input: Option<DeviceSlice<'a, u8>>,
    pub output: Option<DeviceSliceMut<'a, u8>>,
    /// The bits of this rank's factor for `PreMulSum`.
    pub scalar: u64,
}

impl<'a> Call<'a> {
    /// One op for a collective; a send and a receive, which need a group, for `SendRecv`.
    pub fn ops(self) -> Result<Vec<Op<'a>>> {
        let bits = self.scalar;
        match self.case.format.data_type {
            DataType::I8 => self.typed(bits as i8),
            DataType::U8 => self.typed(bits as u8),
            DataType::I32 => self.typed(bits as i32),
            DataType::U32 => self.typed(bits as u32),
            DataType::I64 => self.typed(bits as i64),
            DataType::U64 => self.typed(bits),
            DataType::F16 => self.typed(f16::from_bits(bits as u16)),
            DataType::BF16 => self.typed(bf16::from_bits(bits as u16)),
            DataType::F32 => self.typed(f32::from_bits(bits as u32)),
            DataType::F64 => self.typed(f64::from_bits(bits)),
            DataType::F8E4M3 => self.typed(F8E4M3::from_bits(bits as u8)),
            DataType::F8E5M2 => self.typed(F8E5M2::from_bits(bits as u8)),
            other => panic!("the suite does not know {other:?}"),
        }
    }

    fn typed<T: Element>(self, scalar: T) -> Result<Vec<Op<'a>>> {
        assert_eq!(T::TYPE, self.case.format.data_type);
        let Call { comm, case, .. } = self;
        let input = self.input.map(|bytes| bytes.cast::<T>()).transpose()?;
        let output = self.output.map(|bytes| bytes.cast::<T>()).transpose()?;
        let operator = match case.operator {
            None => return Ok(movement(comm, case, input, output)),
            Some(Operator::PreMulSum) => {
                return Ok(vec![reduction(
                    comm,
                    case,
                    input,
                    output,
                    PreMulSum(scalar),
                )]);
            }
            Some(Operator::Sum) => ReduceOp::Sum,
            Some(Operator::Prod) => ReduceOp::Prod,
            Some(Operator::Min) => ReduceOp::Min,
            Some(Operator::Max) => ReduceOp::Max,
            Some(Operator::Avg) => ReduceOp::Avg,
        };
        Ok(vec![reduction(comm, case, input, output, operator)])
    }
}

fn reduction<'a, T: Element>(
    comm: &'a Communicator,
    case: Case,
    input: Option<DeviceSlice<'a, T>>,
    output: Option<DeviceSliceMut<'a, T>>,
    by: impl Reduction<T> + 'a,
) -> Op<'a> {
    match (case.kind, input, output) {
        (Kind::AllReduce, Some(input), Some(output)) => comm.all_reduce(input, output, by),
        (Kind::AllReduceInPlace, None, Some(both)) => comm.all_reduce_in_place(both, by),
        (Kind::ReduceScatter, Some(input), Some(output)) => comm.reduce_scatter(input, output, by),
        (Kind::ReduceScatterInPlace, None, Some(both)) => comm.reduce_scatter_in_place(both, by),
        (Kind::Reduce, Some(input), output) => comm.reduce(input, output, by, case.root),
        (Kind::ReduceInPlace, None, Some(both)) => comm.reduce_in_place(both, by, case.root),
        _ => panic!("{case} has the wrong buffers"),
    }
}

fn movement<'a, T: Element>(
    comm: &'a Communicator,
    case: Case,
    input: Option<DeviceSlice<'a, T>>,
    output: Option<DeviceSliceMut<'a, T>>,
) -> Vec<Op<'a>> {
    let root = case.root;
    vec![match (case.kind, input, output) {
        (Kind::AllGather, Some(input), Some(output)) => comm.all_gather(input, output),
        (Kind::AllGatherInPlace, None, Some(both)) => comm.all_gather_in_place(both),
        (Kind::Broadcast, input, Some(output)) => comm.broadcast(input, output, root),
        (Kind::BroadcastInPlace, None, Some(both)) => comm.broadcast_in_place(both, root),
        (Kind::Gather, Some(input), output) => comm.gather(input, output, root),
        (Kind::Scatter, input, Some(output)) => comm.scatter(input, output, root),
        (Kind::AllToAll, Some(input), Some(output)) => comm.all_to_all(input, output),
        (Kind::SendRecv, Some(input), Some(output)) => {
            let (rank, ranks) = (comm.rank(), comm.size());
            let (to, from) = ((rank + root) % ranks, (rank + ranks - root) % ranks);
            return vec![comm.send(input, to), comm.recv(output, from)];
        }
        _ => panic!("{case} has the wrong buffers"),
    }]
}
