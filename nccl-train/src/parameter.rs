//! What is known of a parameter, and how its values are handed over.

use nccl::{AnyElement, DataType, DeviceBuffer, DeviceSliceMut, DynSlice, DynSliceMut};
use nccl::{Result, Stream};

use crate::invalid;

/// The name, shape and element type of a trainable tensor.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Parameter {
    name: String,
    shape: Vec<usize>,
    data_type: DataType,
    len: usize,
}

impl Parameter {
    /// Describes a parameter. [`GradientSync::new`](crate::GradientSync::new) checks it: the name
    /// must be unique, and the type `f16`, `bf16`, `f32` or `f64`. An empty shape is a scalar.
    pub fn new(name: impl Into<String>, shape: &[usize], data_type: DataType) -> Self {
        Self {
            name: name.into(),
            shape: shape.to_vec(),
            data_type,
            len: shape.iter().fold(1, |len, &side| len.saturating_mul(side)),
        }
    }

    /// The name, which identifies it across ranks and in files.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The length of each dimension.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The element type of the weights and of their gradient.
    pub fn data_type(&self) -> DataType {
        self.data_type
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub(crate) fn bytes(&self) -> usize {
        self.len.saturating_mul(self.data_type.size())
    }

    /// Refuses a `view` that cannot be this parameter's `what` on the device of `home`.
    pub(crate) fn expect(&self, what: &str, view: DynSlice<'_>, home: &Stream) -> Result<()> {
        if (view.len(), view.data_type()) != (self.len, self.data_type) {
            return Err(invalid(format!(
                "the {what} of {:?} holds {} elements of {}, but the parameter has {} of {}",
                self.name,
                view.len(),
                view.data_type(),
                self.len,
                self.data_type
            )));
        }
        if view.stream().device() != home.device() {
            return Err(invalid(format!(
                "the {what} of {:?} is not on the communicator's device",
                self.name
            )));
        }
        Ok(())
    }
}

/// The device memory of one parameter's values. Buffers and exclusive views have it, and a
/// framework may give it to its own tensor type.
pub trait Weight {
    /// The values, for reading.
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
