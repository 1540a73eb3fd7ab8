//! How a parameter's values are handed over.

use nccl::{AnyElement, DeviceBuffer, DeviceSliceMut, DynSlice, DynSliceMut};

/// The device memory of one parameter's values. Buffers and exclusive views have it, and a
/// framework may give it to its own tensor type. Weights of several types share a slice as
/// `&mut dyn Weight`.
pub trait Weight {
    /// The values, for reading. They must have the length and type of their
    /// [`Parameter`](crate::Parameter), and be on the communicator's device.
    fn values(&self) -> DynSlice<'_>;

    /// The same memory on the same stream, for writing. Anything else is refused.
    fn values_mut(&mut self) -> DynSliceMut<'_>;
}

impl<T: AnyElement> Weight for DeviceBuffer<T> {
    fn values(&self) -> DynSlice<'_> {
        self.view().into_dyn()
    }

    fn values_mut(&mut self) -> DynSliceMut<'_> {
        self.view_mut().into_dyn()
    }
}

impl<T: AnyElement> Weight for DeviceSliceMut<'_, T> {
    fn values(&self) -> DynSlice<'_> {
        self.view().into_dyn()
    }

    fn values_mut(&mut self) -> DynSliceMut<'_> {
        self.view_mut().into_dyn()
    }
}

impl<W: Weight + ?Sized> Weight for &mut W {
    fn values(&self) -> DynSlice<'_> {
        W::values(self)
    }

    fn values_mut(&mut self) -> DynSliceMut<'_> {
        W::values_mut(self)
    }
}

impl<W: Weight + ?Sized> Weight for Box<W> {
    fn values(&self) -> DynSlice<'_> {
        W::values(self)
    }

    fn values_mut(&mut self) -> DynSliceMut<'_> {
        W::values_mut(self)
    }
}
