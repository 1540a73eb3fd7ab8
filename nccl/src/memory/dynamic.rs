use crate::{DeviceBuffer, DeviceSlice, DeviceSliceMut, Dyn};

/// A [`DeviceBuffer`] whose element type is chosen at run time.
///
/// Collectives, copies and loans take it and its views through the same methods as typed ones.
/// Where typed views of different types would not compile, dynamic ones are refused. To mix the two
/// sorts in one call, turn the typed view [`into_dyn`](DeviceSlice::into_dyn).
///
/// ```
/// # use nccl::{Communicator, Config, DataType, DynBuffer, ReduceOp::Sum, Runtime, Stream};
/// # let device = Runtime::emulated(1)?.device(0)?;
/// # let comm = Communicator::init_all(&[device.clone()], &Config::default())?.remove(0);
/// # let stream = Stream::new(&device)?;
/// let data_type: DataType = "bfloat16".parse()?;
/// let mut grads = DynBuffer::zeros_of(&stream, data_type, 1024)?;
/// comm.all_reduce_in_place(&mut grads, Sum).enqueue()?;
/// assert_eq!(grads.to_bytes()?, [0; 2048]);
/// # Ok::<(), nccl::Error>(())
/// ```
pub type DynBuffer = DeviceBuffer<Dyn>;

/// A [`DeviceSlice`] whose element type is chosen at run time; see [`DynBuffer`].
pub type DynSlice<'a> = DeviceSlice<'a, Dyn>;

/// A [`DeviceSliceMut`] whose element type is chosen at run time; see
/// [`DynBuffer`].
pub type DynSliceMut<'a> = DeviceSliceMut<'a, Dyn>;
