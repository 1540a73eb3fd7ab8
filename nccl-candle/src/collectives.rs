use std::panic::Location;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use candle_core::shape::Dim;
use candle_core::{DType, Device, Result, Shape, Tensor};
use nccl::{Communicator, DynSlice, DynSliceMut, Op, ReduceOp, Stream, group};

use crate::error::{InCandle, invalid};
use crate::port::format::{blank, data_type};
use crate::port::{Contents, Port};

/// A communicator's collectives, on tensors. All ranks must make the same calls, each on its own
/// thread, with tensors of the same shape and type. Results have no gradient.
///
/// A contiguous CUDA tensor is used where it is, on candle's stream, and the call does not wait.
/// candle cannot tell that a collective failed, so call [`synchronize`](Self::synchronize) before
/// you trust a download. Any other tensor is copied through a device buffer that is reused, and
/// the call waits for its result; one that has none, such as `send`, does not wait.
///
/// Calls fail as [`Op::enqueue`] and [`Event::wait`](nccl::Event::wait) do. NCCL has no `I16`, `F4`,
/// `F6` or `F8E8M0`: those can be moved, but not reduced.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// # use nccl::{Communicator, Config, ReduceOp::Sum, Runtime};
/// # let comm = Communicator::init_all(&Runtime::emulated(1)?.devices(), &Config::default())?.remove(0);
/// let collectives = nccl_candle::Collectives::new(comm)?;
/// let partial = Tensor::new(&[[1f32, 2.]], &Device::Cpu)?;
/// assert_eq!(collectives.all_reduce(&partial, Sum)?.to_vec2::<f32>()?, [[1., 2.]]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct Collectives {
    comm: Arc<Communicator>,
    /// For inputs and for outputs.
    ports: Mutex<[Port; 2]>,
}

impl Collectives {
    /// Takes a communicator. For CUDA tensors, make it with
    /// [`watch_each_op`](nccl::Config::watch_each_op), so that a stuck op is stopped at its deadline
    /// even while you wait inside candle.
    pub fn new(comm: impl Into<Arc<Communicator>>) -> Result<Self> {
        let comm = comm.into();
        let stream = Stream::new(comm.device()).in_candle()?;
        let ports = Mutex::new([Port::new(&stream)?, Port::new(&stream)?]);
        Ok(Self { comm, ports })
    }

    /// The communicator, for its rank, its size and all else.
    pub fn communicator(&self) -> &Arc<Communicator> {
        &self.comm
    }

    /// `tensor` reduced over all ranks.
    #[track_caller]
    pub fn all_reduce(&self, tensor: &Tensor, op: ReduceOp) -> Result<Tensor> {
        expect_reducible(tensor)?;
        self.map(tensor, tensor.shape().clone(), |comm, src, dst| {
            comm.all_reduce(src, dst, op)
        })
    }

    /// Reduces a contiguous `tensor` over all ranks into itself, and so into every alias of it.
    #[track_caller]
    pub fn all_reduce_in_place(&self, tensor: &Tensor, op: ReduceOp) -> Result<()> {
        expect_reducible(tensor)?;
        self.update(tensor, |comm, buffer| comm.all_reduce_in_place(buffer, op))
    }

    /// The root's `tensor`. The others' give only the shape, type and device.
    #[track_caller]
    pub fn broadcast(&self, tensor: &Tensor, root: usize) -> Result<Tensor> {
        self.map(tensor, tensor.shape().clone(), |comm, src, dst| {
            comm.broadcast(Some(src), dst, root)
        })
    }

    /// Overwrites a contiguous `tensor`, and so every alias of it, with the root's.
    #[track_caller]
    pub fn broadcast_in_place(&self, tensor: &Tensor, root: usize) -> Result<()> {
        self.update(tensor, |comm, buffer| comm.broadcast_in_place(buffer, root))
    }

    /// On the root, `tensor` reduced over all ranks.
    #[track_caller]
    pub fn reduce(&self, tensor: &Tensor, op: ReduceOp, root: usize) -> Result<Option<Tensor>> {
        expect_reducible(tensor)?;
        if root != self.comm.rank() {
            return self
                .offer(tensor, |comm, src| comm.reduce(src, None, op, root))
                .map(|()| None);
        }
        let shape = tensor.shape().clone();
        self.map(tensor, shape, |comm, src, dst| {
            comm.reduce(src, Some(dst), op, root)
        })
        .map(Some)
    }

    /// All ranks' tensors, joined along `dim` in rank order. Any `dim` but 0 costs a copy.
    #[track_caller]
    pub fn all_gather(&self, tensor: &Tensor, dim: impl Dim) -> Result<Tensor> {
        let (ranks, dim) = (
            self.comm.size(),
            dim.to_index(tensor.shape(), "all_gather")?,
        );
        let mut dims = tensor.dims().to_vec();
        dims[0] *= ranks;
        let stacked = self.map(tensor, dims.into(), |comm, src, dst| {
            comm.all_gather(src, dst)
        })?;
        recut(&stacked, ranks, 0, dim)
    }

    /// This rank's part, along `dim`, of `tensor` reduced over all ranks. The number of ranks must
    /// divide that dimension. Any `dim` but 0 costs a copy.
    #[track_caller]
    pub fn reduce_scatter(&self, tensor: &Tensor, dim: impl Dim, op: ReduceOp) -> Result<Tensor> {
        expect_reducible(tensor)?;
        let (ranks, dim) = (
            self.comm.size(),
            dim.to_index(tensor.shape(), "reduce_scatter")?,
        );
        let stacked = recut(tensor, ranks, dim, 0)?;
        let mut dims = tensor.dims().to_vec();
        dims[dim] /= ranks;
        self.map(&stacked, dims.into(), |comm, src, dst| {
            comm.reduce_scatter(src, dst, op)
        })
    }

    /// Sends each rank its part of `tensor` along dimension 0, which the number of ranks must
    /// divide, and returns the parts that came, in rank order.
    #[track_caller]
    pub fn all_to_all(&self, tensor: &Tensor) -> Result<Tensor> {
        let parts = recut(tensor, self.comm.size(), 0, 0)?;
        self.map(&parts, parts.shape().clone(), |comm, src, dst| {
            comm.all_to_all(src, dst)
        })
    }

    /// Sends `tensor` to another rank, which must [`recv`](Self::recv) that shape and type. Two
    /// ranks that both send first block each other: use [`send_recv`](Self::send_recv).
    #[track_caller]
    pub fn send(&self, tensor: &Tensor, peer: usize) -> Result<()> {
        self.offer(tensor, |comm, src| comm.send(src, peer))
    }

    /// The tensor that `peer` sends next, which must have this shape and type.
    #[track_caller]
    pub fn recv(
        &self,
        shape: impl Into<Shape>,
        dtype: DType,
        device: &Device,
        peer: usize,
    ) -> Result<Tensor> {
        let (site, output) = (Location::caller(), blank(shape, dtype, device)?);
        self.ports()[1].write(&[&output], Contents::Anything, |mut dst| {
            self.comm
                .recv(dst.remove(0), peer)
                .at(site)
                .enqueue()
                .in_candle()
        })?;
        Ok(output)
    }

    /// Sends `tensor` to rank `to`, and at the same time receives one like it from rank `from`.
    #[track_caller]
    pub fn send_recv(&self, tensor: &Tensor, to: usize, from: usize) -> Result<Tensor> {
        let site = Location::caller();
        self.between(tensor, tensor.shape().clone(), |src, dst| {
            group([
                self.comm.send(src, to).at(site),
                self.comm.recv(dst, from).at(site),
            ])
        })
    }

    /// Waits until every rank has called this.
    #[track_caller]
    pub fn barrier(&self) -> Result<()> {
        self.comm
            .barrier(self.ports()[0].stream())
            .wait()
            .in_candle()
    }

    /// Waits, under the communicator's timeout, for this thread's collectives, and fails if the
    /// communicator has.
    pub fn synchronize(&self) -> Result<()> {
        self.ports().iter().try_for_each(Port::synchronize)?;
        self.comm.check().in_candle()
    }

    pub(crate) fn stream(&self) -> Stream {
        self.ports()[0].stream().clone()
    }

    fn ports(&self) -> MutexGuard<'_, [Port; 2]> {
        self.ports.lock().unwrap_or_else(PoisonError::into_inner)
    }

    #[track_caller]
    fn offer(
        &self,
        input: &Tensor,
        op: impl for<'a> FnOnce(&'a Communicator, DynSlice<'a>) -> Op<'a>,
    ) -> Result<()> {
        let site = Location::caller();
        self.ports()[0].read(&[input], |src| {
            op(&self.comm, src[0]).at(site).enqueue().in_candle()
        })
    }

    #[track_caller]
    fn update(
        &self,
        tensor: &Tensor,
        op: impl for<'a> FnOnce(&'a Communicator, DynSliceMut<'a>) -> Op<'a>,
    ) -> Result<()> {
        let site = Location::caller();
        self.ports()[1].write(&[tensor], Contents::Values, |mut buffer| {
            op(&self.comm, buffer.remove(0))
                .at(site)
                .enqueue()
                .in_candle()
        })
    }

    #[track_caller]
    fn map(
        &self,
        input: &Tensor,
        shape: Shape,
        op: impl for<'a> FnOnce(&'a Communicator, DynSlice<'a>, DynSliceMut<'a>) -> Op<'a>,
    ) -> Result<Tensor> {
        let site = Location::caller();
        self.between(input, shape, |src, dst| {
            op(&self.comm, src, dst).at(site).enqueue()
        })
    }

    fn between(
        &self,
        input: &Tensor,
        shape: Shape,
        enqueue: impl FnOnce(DynSlice<'_>, DynSliceMut<'_>) -> nccl::Result<()>,
    ) -> Result<Tensor> {
        let output = blank(shape, input.dtype(), input.device())?;
        let [reader, writer] = &mut *self.ports();
        reader.read(&[input], |src| {
            writer.write(&[&output], Contents::Anything, |mut dst| {
                enqueue(src[0], dst.remove(0)).in_candle()
            })
        })?;
        Ok(output)
    }
}

fn expect_reducible(tensor: &Tensor) -> Result<()> {
    match data_type(tensor.dtype()) {
        Some(_) => Ok(()),
        None => Err(invalid(format!(
            "NCCL cannot reduce {:?}; convert the tensor first",
            tensor.dtype()
        ))),
    }
}

/// Cuts `tensor` into a part per rank along `from`, and joins the parts along `to`.
fn recut(tensor: &Tensor, ranks: usize, from: usize, to: usize) -> Result<Tensor> {
    let len = tensor.dim(from)?;
    if !len.is_multiple_of(ranks) {
        let message =
            format!("dimension {from} is {len} long, which {ranks} ranks cannot share equally");
        return Err(invalid(message));
    }
    if from == to {
        return Ok(tensor.clone());
    }
    let parts = (0..ranks).map(|rank| tensor.narrow(from, rank * (len / ranks), len / ranks));
    Tensor::cat(&parts.collect::<Result<Vec<_>>>()?, to)
}
