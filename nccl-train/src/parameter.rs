//! What is known of a parameter.

use std::collections::HashSet;

use nccl::{DataType, DynSlice, Result, Stream};

use crate::invalid;

const MAX_PARAMETERS: usize = 1 << 20;
const MAX_NAME_BYTES: usize = 1024;
/// Far beyond any device, and small enough that no sum of sizes overflows.
const MAX_BYTES: u64 = 1 << 48;

/// The name, shape and element type of a trainable tensor.
#[derive(Clone, Debug, PartialEq)]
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

/// Refuses a list that cannot be trained.
pub(crate) fn check(parameters: &[Parameter]) -> Result<()> {
    if !(1..=MAX_PARAMETERS).contains(&parameters.len()) {
        return Err(invalid(format!(
            "there must be from 1 to {MAX_PARAMETERS} parameters, not {}",
            parameters.len()
        )));
    }
    let (mut names, mut bytes) = (HashSet::new(), 0u64);
    for (index, parameter) in parameters.iter().enumerate() {
        let (name, data_type) = (parameter.name(), parameter.data_type());
        bytes = bytes.saturating_add(parameter.bytes() as u64);
        let flaw = if name.len() > MAX_NAME_BYTES {
            format!("the name of parameter {index} is longer than {MAX_NAME_BYTES} bytes")
        } else if !names.insert(name) {
            format!("two parameters are named {name:?}")
        } else if !matches!(
            data_type,
            DataType::F16 | DataType::BF16 | DataType::F32 | DataType::F64
        ) {
            format!("{name:?} is of {data_type}, but a parameter must be f16, bf16, f32 or f64")
        } else if bytes > MAX_BYTES {
            format!("with {name:?} the parameters take more than 256 TiB")
        } else {
            continue;
        };
        return Err(invalid(flaw));
    }
    Ok(())
}
