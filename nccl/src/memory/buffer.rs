use std::fmt;
use std::marker::PhantomData;

use super::{Allocation, size_in_bytes, transfer};
use crate::{DeviceSlice, DeviceSliceMut, Element, Error, Event, Result, Stream};

/// Device memory that belongs to one [`Stream`].
///
/// All work on it runs on that stream. So does its free: a buffer may be dropped as soon as its
/// work is enqueued, and dropping never waits.
pub struct DeviceBuffer<T: Element> {
    pub(crate) allocation: Allocation,
    len: usize,
    element: PhantomData<T>,
}

impl<T: Element> DeviceBuffer<T> {
    /// `len` zeros on `stream`. The host does not wait.
    ///
    /// # Errors
    ///
    /// [`OutOfMemory`](crate::ErrorKind::OutOfMemory), at once, if the device has no room.
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) on the per-thread default stream.
    #[doc(alias = "cudaMallocFromPoolAsync")]
    pub fn zeros(stream: &Stream, len: usize) -> Result<Self> {
        let mut buffer = Self::unfilled(stream, len)?;
        transfer::set_bytes(buffer.view_mut(), 0)?;
        Ok(buffer)
    }

    /// A copy of `values` on `stream`. The host does not wait for the device. It fails as
    /// [`zeros`](Self::zeros) does.
    pub fn from_slice(stream: &Stream, values: &[T]) -> Result<Self> {
        let mut buffer = Self::unfilled(stream, values.len())?;
        buffer.view_mut().copy_from_host(values)?;
        Ok(buffer)
    }

    fn unfilled(stream: &Stream, len: usize) -> Result<Self> {
        expect_can_own(stream)?;
        Ok(Self {
            allocation: Allocation::new(stream, size_in_bytes::<T>(len)?)?,
            len,
            element: PhantomData,
        })
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The stream that the buffer belongs to.
    pub fn stream(&self) -> &Stream {
        &self.allocation.stream
    }

    /// The whole buffer, for reading.
    pub fn view(&self) -> DeviceSlice<'_, T> {
        // SAFETY: the allocation holds `len` elements, belongs to this stream, and is borrowed.
        unsafe {
            DeviceSlice::from_raw_parts(self.stream(), self.allocation.ptr.0.cast(), self.len)
        }
    }

    /// The whole buffer, for writing.
    pub fn view_mut(&mut self) -> DeviceSliceMut<'_, T> {
        // SAFETY: as in `view`, and the borrow is exclusive.
        unsafe {
            DeviceSliceMut::from_raw_parts(self.stream(), self.allocation.ptr.0.cast(), self.len)
        }
    }

    /// Waits for the stream and copies the elements to the host. It fails as
    /// [`DeviceSlice::to_vec`] does.
    pub fn to_vec(&self) -> Result<Vec<T>> {
        self.view().to_vec()
    }

    /// Takes the buffer off its stream, after the work enqueued so far, so that another stream can
    /// [`acquire`](Released::acquire) it.
    pub fn release(self) -> Result<Released<T>> {
        Ok(Released {
            ready: self.stream().record()?,
            buffer: self,
        })
    }
}

/// A buffer between two streams. Dropping it frees the memory.
#[derive(Debug)]
pub struct Released<T: Element> {
    buffer: DeviceBuffer<T>,
    ready: Event,
}

impl<T: Element> Released<T> {
    /// Gives the buffer to `stream`, which is made to wait for the work before the release. The
    /// host does not wait. If that work fails, so does `stream`.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if `stream` is on another device, or
    /// is the per-thread default stream. The buffer is then freed.
    pub fn acquire(mut self, stream: &Stream) -> Result<DeviceBuffer<T>> {
        expect_can_own(stream)?;
        self.ready.device().context().expect_same(
            "the buffer",
            stream.device().context(),
            "the stream",
        )?;
        stream.wait_for(&self.ready)?;
        self.buffer.allocation.stream = stream.clone();
        Ok(self.buffer)
    }
}

fn expect_can_own(stream: &Stream) -> Result<()> {
    if stream.state.is_per_thread() {
        let message = "the per-thread default stream cannot own a buffer, which another thread may drop; use Stream::new";
        return Err(Error::invalid(message));
    }
    Ok(())
}

impl<'a, T: Element> From<&'a DeviceBuffer<T>> for DeviceSlice<'a, T> {
    fn from(buffer: &'a DeviceBuffer<T>) -> Self {
        buffer.view()
    }
}

impl<'a, T: Element> From<&'a mut DeviceBuffer<T>> for DeviceSliceMut<'a, T> {
    fn from(buffer: &'a mut DeviceBuffer<T>) -> Self {
        buffer.view_mut()
    }
}

impl<T: Element> fmt::Debug for DeviceBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.view().describe("DeviceBuffer", f)
    }
}
