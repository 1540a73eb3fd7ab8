use std::cell::RefCell;
use std::fmt;
use std::sync::Arc;

use cudarc::driver::{CudaStream, DeviceSlice as _, DriverError, SyncOnDrop};
use nccl::{DeviceSlice, DeviceSliceMut, Element, Error, ErrorKind, Result};

use crate::{CudarcStream, Readable, Writable};

/// Runs `f`, which may view cudarc's memory and enqueue work on it. When `f` returns or panics,
/// cudarc's events for that memory are recorded behind the work. The host never waits.
///
/// One scope may span several streams and devices, as a [`group`](nccl::group) over the ranks of
/// one thread does.
pub fn scope<'env, R>(f: impl FnOnce(&Scope<'env>) -> R) -> R {
    f(&Scope {
        guards: RefCell::default(),
        loans: RefCell::default(),
    })
}

/// Makes views of cudarc's memory, inside [`scope`]. It cannot be leaked, as a guard could.
pub struct Scope<'env> {
    guards: RefCell<Vec<SyncOnDrop<'env>>>,
    loans: RefCell<Vec<Loan<'env>>>,
}

/// Memory of `owner` is in use on `borrower`.
struct Loan<'env> {
    owner: Arc<CudaStream>,
    borrower: &'env CudaStream,
}

impl<'env> Scope<'env> {
    /// `memory` as a view on `stream`, behind every write that cudarc has enqueued.
    ///
    /// If the memory was allocated on another stream, `stream` is put behind all work enqueued
    /// there so far, and that stream behind `stream` when the scope ends. cudarc's events alone
    /// would not do: it keeps only the last read, and none until a second stream is made. Work that
    /// should overlap the collective goes inside the scope.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](ErrorKind::InvalidArgument) if the memory is of another device or
    /// context; [`Cuda`](ErrorKind::Cuda) if cudarc has an error to report.
    pub fn view<T: Element>(
        &self,
        stream: &'env CudarcStream,
        memory: impl Readable<'env, T>,
    ) -> Result<DeviceSlice<'_, T>> {
        let memory = memory.into_view();
        let len = memory.len();
        self.borrow(memory.stream(), &stream.cudarc)?;
        let address = self.keep(memory.view_ptr(&stream.cudarc), stream)?;
        // SAFETY: the memory is of the stream's device, which is now behind all earlier writes. It
        // stays borrowed until the scope ends, which orders later writes and the free.
        Ok(unsafe { DeviceSlice::from_raw_parts(stream.stream(), address, len) })
    }

    /// Like [`view`](Self::view), but for writing, and behind cudarc's reads too.
    pub fn view_mut<T: Element>(
        &self,
        stream: &'env CudarcStream,
        memory: impl Writable<'env, T>,
    ) -> Result<DeviceSliceMut<'_, T>> {
        let memory = memory.into_view_mut();
        let len = memory.len();
        self.borrow(memory.stream(), &stream.cudarc)?;
        let address = self.keep(memory.view_ptr_mut(&stream.cudarc), stream)?;
        // SAFETY: as in `view`, and the borrow is exclusive.
        Ok(unsafe { DeviceSliceMut::from_raw_parts(stream.stream(), address, len) })
    }

    fn borrow(&self, owner: &Arc<CudaStream>, borrower: &'env CudaStream) -> Result<()> {
        if **owner == *borrower {
            return Ok(());
        }
        let (theirs, ours) = (owner.context(), borrower.context());
        if theirs != ours {
            let message = match (theirs.ordinal(), ours.ordinal()) {
                (a, b) if a == b => "the memory is not of the stream's context".to_owned(),
                (a, b) => format!("the memory is on device {a}, but the stream is on device {b}"),
            };
            return Err(Error::new(ErrorKind::InvalidArgument, message));
        }
        borrower.join(owner).map_err(from_cudarc)?;
        let mut loans = self.loans.borrow_mut();
        let known = |loan: &Loan<'_>| loan.owner == *owner && loan.borrower == borrower;
        if !loans.iter().any(known) {
            let owner = owner.clone();
            loans.push(Loan { owner, borrower });
        }
        Ok(())
    }

    fn keep<T>(
        &self,
        (address, guard): (u64, SyncOnDrop<'env>),
        stream: &CudarcStream,
    ) -> Result<*mut T> {
        self.guards.borrow_mut().push(guard);
        // This is where cudarc puts the error of a wait that it could not enqueue.
        stream.cudarc.context().check_err().map_err(from_cudarc)?;
        Ok(address as *mut T)
    }
}

impl Drop for Scope<'_> {
    /// A slice has one event for all its writes, and one for its reads. Since a view was made,
    /// another stream may have recorded it for another part, and that must not be forgotten.
    fn drop(&mut self) {
        for guard in self.guards.take() {
            if let SyncOnDrop::Record(Some((event, stream))) = &guard
                && stream.context().is_managing_stream_synchronization()
            {
                quietly(stream, || stream.wait(event));
            }
        }
    }
}

impl Drop for Loan<'_> {
    fn drop(&mut self) {
        quietly(&self.owner, || self.owner.join(self.borrower));
    }
}

/// Makes `call`, and leaves its error for cudarc to report, as cudarc's own destructors do.
fn quietly(stream: &CudaStream, call: impl FnOnce() -> Result<(), DriverError>) {
    let context = stream.context();
    // cudarc would return an error that it has put aside in place of making the call.
    let earlier = context.check_err();
    context.record_err(call());
    context.record_err(earlier);
}

fn from_cudarc(error: DriverError) -> Error {
    Error::new(ErrorKind::Cuda, format!("cudarc reports {error}"))
}

impl fmt::Debug for Scope<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scope").finish_non_exhaustive()
    }
}
