use std::sync::Arc;

use cudarc::driver::CudaStream;
use nccl::{Device, Error, ErrorKind, Result, Runtime, Stream};

/// One of cudarc's streams, as a stream that collectives run on. Make it once and keep it.
///
/// cudarc knows nothing of a collective that failed: its downloads then give garbage. Wait through
/// [`stream`](Self::stream) before you trust one.
#[derive(Clone, Debug)]
pub struct CudarcStream {
    pub(crate) cudarc: Arc<CudaStream>,
    stream: Stream,
}

impl CudarcStream {
    /// Wraps `stream`, on its device of [`Runtime::cuda`]. cudarc's per-thread stream then works
    /// only on this thread.
    ///
    /// Two gaps in cudarc's own safety remain. It orders nothing between the per-thread streams of
    /// two threads, so synchronise before such memory changes thread. And its graphs keep nothing
    /// alive, so the memory that you capture in one must outlive it.
    ///
    /// # Errors
    ///
    /// Those of [`Runtime::cuda`], or [`InvalidArgument`](ErrorKind::InvalidArgument) if the stream
    /// is not of its device's primary context, the only one that NCCL uses.
    pub fn new(stream: &Arc<CudaStream>) -> Result<Self> {
        // SAFETY: the installed CUDA runtime and cudarc both use the installed driver.
        unsafe { Self::with_runtime(stream, &Runtime::cuda()?) }
    }

    /// Like [`new`](Self::new), in a runtime from [`Runtime::load`].
    ///
    /// # Safety
    ///
    /// `runtime` must run on the driver that cudarc uses.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](ErrorKind::InvalidArgument) if the stream is not of a primary context,
    /// and those of [`Runtime::device`] and [`Device::share_pool_with_peers`].
    pub unsafe fn with_runtime(stream: &Arc<CudaStream>, runtime: &Runtime) -> Result<Self> {
        if !stream.context().is_primary() {
            let message = "the stream is not of a primary context; use CudaContext::new";
            return Err(Error::new(ErrorKind::InvalidArgument, message));
        }
        let device = runtime.device(stream.context().ordinal())?;
        device.share_pool_with_peers()?;
        // SAFETY: that is the stream's device, and its context is the primary one.
        unsafe { Self::on(&device, stream) }
    }

    /// # Safety
    ///
    /// `stream` must be of the primary context of `device`.
    pub(crate) unsafe fn on(device: &Device, stream: &Arc<CudaStream>) -> Result<Self> {
        // SAFETY: the caller vouches for the context, and the clone keeps the stream alive.
        // Captures are cudarc's own affair, as `new` says.
        let wrapped =
            unsafe { Stream::from_raw(device, stream.cu_stream().cast(), stream.clone()) }?;
        Ok(Self {
            cudarc: stream.clone(),
            stream: wrapped,
        })
    }

    /// The stream as `nccl` knows it: for waits with a deadline, `overlap` and buffers of its own.
    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    /// The stream as cudarc knows it.
    pub fn cudarc(&self) -> &Arc<CudaStream> {
        &self.cudarc
    }

    /// The device to make a communicator on.
    pub fn device(&self) -> &Device {
        self.stream.device()
    }
}
