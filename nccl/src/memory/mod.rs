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

use crate::{Error, Result};

fn expect_equal_lengths(source: usize, destination: usize) -> Result<()> {
    if source == destination {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "the source of the copy holds {source} elements, but its destination holds {destination}"
    )))
}
