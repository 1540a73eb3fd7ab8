//! Device memory, views of it, and the page-locked host memory that copies go through.

mod buffer;
mod host;
mod pinned;
mod pool;
mod slice;
mod slice_mut;
mod transfer;

pub use buffer::{DeviceBuffer, Released};
pub(crate) use host::HostPool;
pub use pinned::PinnedBuffer;
pub(crate) use pool::{Allocation, Pool, open_pool_to_peers};
pub use slice::DeviceSlice;
pub use slice_mut::DeviceSliceMut;

use crate::{DataType, Element, Error, ErrorKind, Result};

/// The bytes that `len` elements take, if that fits an address space.
fn size_in_bytes<T: Element>(len: usize) -> Result<usize> {
    let data_type = DataType::of::<T>();
    len.checked_mul(data_type.size())
        .filter(|&bytes| isize::try_from(bytes).is_ok())
        .ok_or_else(|| {
            Error::new(
                ErrorKind::OutOfMemory,
                format!("{len} elements of {data_type} do not fit in any memory"),
            )
        })
}

fn expect_equal_lengths(source: usize, destination: usize) -> Result<()> {
    if source == destination {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "the source of the copy holds {source} elements, but its destination holds {destination}"
    )))
}
