//! The kinds of cudarc memory that are accepted. cudarc's own `DevicePtr` will not do: safe code
//! can implement it, with any address.

use cudarc::driver::{CudaSlice, CudaView, CudaViewMut};

/// cudarc memory to read: `&CudaSlice`, `CudaView`, `&CudaView` or `&CudaViewMut`. It is sealed.
pub trait Readable<'a, T>: sealed::Readable<'a, T> {}

/// cudarc memory to write: `&mut CudaSlice`, `CudaViewMut` or `&mut CudaViewMut`. It is sealed.
pub trait Writable<'a, T>: sealed::Writable<'a, T> {}

impl<'a, T, M: sealed::Readable<'a, T>> Readable<'a, T> for M {}
impl<'a, T, M: sealed::Writable<'a, T>> Writable<'a, T> for M {}

mod sealed {
    use super::{CudaView, CudaViewMut};

    pub trait Readable<'a, T> {
        fn into_view(self) -> CudaView<'a, T>;
    }

    pub trait Writable<'a, T> {
        fn into_view_mut(self) -> CudaViewMut<'a, T>;
    }
}

impl<'a, T> sealed::Readable<'a, T> for &'a CudaSlice<T> {
    fn into_view(self) -> CudaView<'a, T> {
        self.as_view()
    }
}

impl<'a, T> sealed::Readable<'a, T> for CudaView<'a, T> {
    fn into_view(self) -> Self {
        self
    }
}

impl<'a, T> sealed::Readable<'a, T> for &'a CudaView<'_, T> {
    fn into_view(self) -> CudaView<'a, T> {
        self.slice(..)
    }
}

impl<'a, T> sealed::Readable<'a, T> for &'a CudaViewMut<'_, T> {
    fn into_view(self) -> CudaView<'a, T> {
        self.as_view()
    }
}

impl<'a, T> sealed::Writable<'a, T> for &'a mut CudaSlice<T> {
    fn into_view_mut(self) -> CudaViewMut<'a, T> {
        self.as_view_mut()
    }
}

impl<'a, T> sealed::Writable<'a, T> for CudaViewMut<'a, T> {
    fn into_view_mut(self) -> Self {
        self
    }
}

impl<'a, T> sealed::Writable<'a, T> for &'a mut CudaViewMut<'_, T> {
    fn into_view_mut(self) -> CudaViewMut<'a, T> {
        self.slice_mut(..)
    }
}
