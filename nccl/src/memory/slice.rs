use std::fmt;
use std::marker::PhantomData;
use std::ops::{Bound, RangeBounds};

use super::transfer;
use crate::native::Ptr;
use crate::{DataType, Element, Error, Result, Stream};

/// A view of device memory for reading, like `&[T]`, with the stream that orders its use.
#[derive(Clone, Copy)]
pub struct DeviceSlice<'a, T: Element> {
    ptr: Ptr<*mut T>,
    len: usize,
    stream: &'a Stream,
    memory: PhantomData<&'a [T]>,
}

impl<'a, T: Element> DeviceSlice<'a, T> {
    /// A view of memory that something else owns.
    ///
    /// # Safety
    ///
    /// `ptr` must point to `len` elements in memory of `stream`'s device. Every earlier write must
    /// be ordered before what `stream` runs next, and none may be enqueued during `'a`. Later
    /// writes, and the free, must be ordered after all that is enqueued on `stream` during `'a`.
    ///
    /// Ranks of one process access each other's buffers, so memory from a CUDA memory pool must be
    /// open to their devices (`cudaMemPoolSetAccess`).
    pub unsafe fn from_raw_parts(stream: &'a Stream, ptr: *const T, len: usize) -> Self {
        const { DataType::of::<T>() };
        Self {
            ptr: Ptr(ptr.cast_mut()),
            len,
            stream,
            memory: PhantomData,
        }
    }

    /// The device address of the first element. It may be null if the view is empty.
    pub fn as_ptr(&self) -> *const T {
        self.ptr.0
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The stream that work on this view runs on.
    pub fn stream(&self) -> &'a Stream {
        self.stream
    }

    /// A part of the view.
    ///
    /// # Panics
    ///
    /// If the range is out of bounds, as slicing does in std.
    #[track_caller]
    pub fn slice(self, range: impl RangeBounds<usize>) -> Self {
        let start = match range.start_bound() {
            Bound::Included(&start) => Some(start),
            Bound::Excluded(&start) => start.checked_add(1),
            Bound::Unbounded => Some(0),
        };
        let end = match range.end_bound() {
            Bound::Included(&end) => end.checked_add(1),
            Bound::Excluded(&end) => Some(end),
            Bound::Unbounded => Some(self.len),
        };
        let (Some(start), Some(end)) = (start, end) else {
            panic!("a bound of the range overflows usize")
        };
        assert!(
            start <= end && end <= self.len,
            "range {start}..{end} is out of bounds for {} elements",
            self.len
        );
        Self {
            ptr: Ptr(self.ptr.0.wrapping_add(start)),
            len: end - start,
            ..self
        }
    }

    /// The same bytes as elements of another type.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if the address or the size in bytes
    /// is not a multiple of the size of `U`.
    pub fn cast<U: Element>(self) -> Result<DeviceSlice<'a, U>> {
        let (bytes, size) = (self.len * size_of::<T>(), DataType::of::<U>().size());
        let refuse = |why: String| {
            Err(Error::invalid(format!(
                "a view of {} cannot be cast to {}: {why}",
                T::TYPE,
                U::TYPE
            )))
        };
        if !bytes.is_multiple_of(size) {
            return refuse(format!("its {bytes} bytes are not a multiple of {size}"));
        }
        if !self.ptr.0.addr().is_multiple_of(size) {
            return refuse(format!("its address is not aligned to {size} bytes"));
        }
        Ok(DeviceSlice {
            ptr: Ptr(self.ptr.0.cast()),
            len: bytes / size,
            stream: self.stream,
            memory: PhantomData,
        })
    }

    /// Waits for the stream and copies the elements to the host.
    ///
    /// # Errors
    ///
    /// Those of [`Event::wait`](crate::Event::wait): data that a failed collective may have touched
    /// is never returned. [`OutOfMemory`](crate::ErrorKind::OutOfMemory) if the host has no room.
    pub fn to_vec(&self) -> Result<Vec<T>> {
        transfer::download(*self)
    }

    pub(super) fn describe(&self, name: &str, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct(name)
            .field("type", &T::TYPE)
            .field("len", &self.len)
            .field("stream", self.stream)
            .finish()
    }
}

impl<'a, T: Element> From<&DeviceSlice<'a, T>> for DeviceSlice<'a, T> {
    fn from(view: &Self) -> Self {
        *view
    }
}

impl<T: Element> fmt::Debug for DeviceSlice<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.describe("DeviceSlice", f)
    }
}
