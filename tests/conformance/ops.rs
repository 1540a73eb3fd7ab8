//! Turns a case and its untyped buffers into calls of the API, with typed or dynamic views.

use nccl::{
    AnyElement, Communicator, DataType, DeviceSlice, DeviceSliceMut, Dyn, Element, F8E4M3, F8E5M2,
    Op, PreMulSum, ReduceOp, Reduction, Result, bf16, f16,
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
    /// From `Case::counts`.
    pub counts: &'a [Vec<usize>; 2],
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
        let (data_type, input, output) = (T::TYPE, self.input, self.output);
        let input = input.map(|bytes| bytes.cast_to(data_type)).transpose()?;
        let output = output.map(|bytes| bytes.cast_to(data_type)).transpose()?;
        let site = (self.comm, self.case, self.counts);
        if (self.case.seed / 16).is_multiple_of(2) {
            return Ok(any(site, input, output, Dyn::from(scalar)));
        }
        let input = input.map(|view| view.downcast::<T>()).transpose()?;
        let output = output.map(|view| view.downcast::<T>()).transpose()?;
        Ok(any(site, input, output, scalar))
    }
}

type Site<'a> = (&'a Communicator, Case, &'a [Vec<usize>; 2]);

fn any<'a, T: AnyElement>(
    site: Site<'a>,
    input: Option<DeviceSlice<'a, T>>,
    output: Option<DeviceSliceMut<'a, T>>,
    scalar: T,
) -> Vec<Op<'a>> {
    let operator = match site.1.operator {
        None => return movement(site, input, output),
        Some(Operator::PreMulSum) => {
            return vec![reduction(site, input, output, PreMulSum(scalar))];
        }
        Some(Operator::Sum) => ReduceOp::Sum,
        Some(Operator::Prod) => ReduceOp::Prod,
        Some(Operator::Min) => ReduceOp::Min,
        Some(Operator::Max) => ReduceOp::Max,
        Some(Operator::Avg) => ReduceOp::Avg,
    };
    vec![reduction(site, input, output, operator)]
}

fn reduction<'a, T: AnyElement>(
    (comm, case, [counts, _]): Site<'a>,
    input: Option<DeviceSlice<'a, T>>,
    output: Option<DeviceSliceMut<'a, T>>,
    by: impl Reduction<T> + 'a,
) -> Op<'a> {
    match (case.kind, input, output) {
        (Kind::AllReduce, Some(input), Some(output)) => comm.all_reduce(input, output, by),
        (Kind::AllReduceInPlace, None, Some(both)) => comm.all_reduce_in_place(both, by),
        (Kind::ReduceScatter, Some(input), Some(output)) => comm.reduce_scatter(input, output, by),
        (Kind::ReduceScatterInPlace, None, Some(both)) => comm.reduce_scatter_in_place(both, by),
        (Kind::ReduceScatterUneven, Some(input), Some(output)) => {
            comm.reduce_scatter_uneven(input, counts, output, by)
        }
        (Kind::ReduceScatterUnevenInPlace, None, Some(both)) => {
            comm.reduce_scatter_uneven_in_place(both, counts, by)
        }
        (Kind::Reduce, Some(input), output) => comm.reduce(input, output, by, case.root),
        (Kind::ReduceInPlace, None, Some(both)) => comm.reduce_in_place(both, by, case.root),
        _ => panic!("{case} has the wrong buffers"),
    }
}

fn movement<'a, T: AnyElement>(
    (comm, case, [counts, received]): Site<'a>,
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
        (Kind::AllToAllUneven, Some(input), Some(output)) => {
            comm.all_to_all_uneven(input, counts, output, received)
        }
        (Kind::AllGatherUneven, Some(input), Some(output)) => {
            comm.all_gather_uneven(input, output, counts)
        }
        (Kind::AllGatherUnevenInPlace, None, Some(both)) => {
            comm.all_gather_uneven_in_place(both, counts)
        }
        (Kind::SendRecv, Some(input), Some(output)) => {
            let (rank, ranks) = (comm.rank(), comm.size());
            let (to, from) = ((rank + root) % ranks, (rank + ranks - root) % ranks);
            return vec![comm.send(input, to), comm.recv(output, from)];
        }
        _ => panic!("{case} has the wrong buffers"),
    }]
}
