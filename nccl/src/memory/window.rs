//! Windows: buffers that all ranks have mapped, and address by offset.

use std::ffi::{c_int, c_void};
use std::ops::{BitOr, BitOrAssign};
use std::{fmt, ptr};

use super::{WindowPlace, register_windows};
use crate::native::{nccl, require};
use crate::{AnyElement, Communicator, DeviceBuffer, DeviceSlice, Result, Version};

/// How a window is registered. Combine flags with `|`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct WindowFlags(pub(super) c_int);

impl WindowFlags {
    /// No flag: ranks may pass any offsets to a collective.
    #[doc(alias = "NCCL_WIN_DEFAULT")]
    pub const NONE: Self = Self(nccl_sys::NCCL_WIN_DEFAULT);
    /// Ranks pass equal offsets to a collective, which allows NCCL's fastest kernels. The source of
    /// a one-sided put needs it.
    #[doc(alias = "NCCL_WIN_COLL_SYMMETRIC")]
    pub const SYMMETRIC: Self = Self(nccl_sys::NCCL_WIN_COLL_SYMMETRIC);
    /// InfiniBand keeps the order of accesses to the window. From NCCL 2.29.7.
    #[doc(alias = "NCCL_WIN_STRICT_ORDERING")]
    pub const STRICT_ORDERING: Self = Self(nccl_sys::NCCL_WIN_STRICT_ORDERING);
    /// Registers only for GIN, the device API's networking. From NCCL 2.32.
    #[doc(alias = "NCCL_WIN_GIN_ONLY")]
    pub const GIN_ONLY: Self = Self(nccl_sys::NCCL_WIN_GIN_ONLY);
    /// Registers only for the device API's counted CFT endpoints. From NCCL 2.32.
    #[doc(alias = "NCCL_WIN_CFT_COUNTED")]
    pub const CFT_COUNTED: Self = Self(nccl_sys::NCCL_WIN_CFT_COUNTED);

    /// Whether all of `flags` are set.
    pub const fn contains(self, flags: Self) -> bool {
        self.0 & flags.0 == flags.0
    }

    /// An older library would ignore a flag that it does not know.
    pub(super) fn expect_known_to(self, version: Version) -> Result<()> {
        let since = [
            (
                Self::STRICT_ORDERING,
                "STRICT_ORDERING",
                Version::new(2, 29, 7),
            ),
            (Self::GIN_ONLY, "GIN_ONLY", Version::new(2, 32, 0)),
            (Self::CFT_COUNTED, "CFT_COUNTED", Version::new(2, 32, 0)),
        ];
        let mut unknown = since.into_iter();
        match unknown.find(|&(flag, _, since)| self.contains(flag) && version < since) {
            None => Ok(()),
            Some((_, name, since)) => {
                Err(version.lacks_since(since, &format!("the window flag {name}")))
            }
        }
    }
}

impl BitOr for WindowFlags {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl BitOrAssign for WindowFlags {
    fn bitor_assign(&mut self, other: Self) {
        *self = *self | other;
    }
}

/// The window that a view lies in, from [`Communicator::window_of`].
#[derive(Clone, Copy)]
#[doc(alias = "ncclWindow_t")]
pub struct Window<'a> {
    comm: &'a Communicator,
    place: WindowPlace,
}

impl Window<'_> {
    /// The `ncclWindow_t`, for kernels that use NCCL's device API. It is valid until the buffer is
    /// dropped, or the communicator fails or is dropped.
    pub fn as_raw(&self) -> *mut c_void {
        self.place.raw.0.cast()
    }

    /// Where in the window the view starts, in bytes.
    pub fn offset(&self) -> usize {
        self.place.offset
    }

    /// Whether it was registered with [`WindowFlags::SYMMETRIC`].
    pub fn is_symmetric(&self) -> bool {
        self.place.symmetric
    }

    /// The device address at which the window starts on this rank, according to NCCL.
    ///
    /// # Errors
    ///
    /// [`Unsupported`](crate::ErrorKind::Unsupported) before NCCL 2.29, or the communicator's failure.
    #[doc(alias = "ncclWinGetUserPtr")]
    pub fn user_ptr(&self) -> Result<*mut c_void> {
        let (core, libs) = (&self.comm.core, self.comm.core.libs());
        require!(libs, ncclWinGetUserPtr)?;
        libs.epoch.check()?;
        let (turn, mut start) = (core.turn()?, ptr::null_mut());
        // SAFETY: the turn keeps the handle live, and the borrowed view keeps the window.
        unsafe {
            nccl!(
                libs,
                ncclWinGetUserPtr(turn.handle(), self.place.raw.0, &mut start)
            )
        }
        .map_err(|failure| turn.explain(failure).fatal(false))?;
        Ok(start)
    }
}

impl fmt::Debug for Window<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Window")
            .field("offset", &self.offset())
            .field("symmetric", &self.is_symmetric())
            .finish_non_exhaustive()
    }
}

impl Communicator {
    /// Makes a [`registrable`](DeviceBuffer::registrable) buffer a window: memory that the other
    /// ranks address directly, for NCCL's symmetric collectives and for one-sided puts.
    ///
    /// All ranks must call it, each on its own thread; one thread uses [`register_windows`]. It
    /// first waits for the buffer's stream and for the ops queued here. The window belongs to the
    /// buffer, and ends with it or with the communicator.
    ///
    /// # Safety
    ///
    /// A peer works out for itself where in this buffer to read and write, whatever is borrowed
    /// here. So, for as long as the window lasts:
    ///
    /// - All ranks register and drop matching windows in the same order, with the same flags.
    /// - No window is dropped before the communicator's first one-sided op or its first copy-engine
    ///   collective, unless another is registered in between. NCCL makes a window of its own there,
    ///   and the ranks would place it differently. Copy engines serve windows under
    ///   [`CtaPolicy::Zero`](crate::CtaPolicy::Zero), and large all-gathers on Blackwell.
    /// - Where one rank passes part of a window to an op, all pass the matching window; with
    ///   [`SYMMETRIC`](WindowFlags::SYMMETRIC), at the same offset.
    /// - Nothing here uses a range, or drops the buffer, while a peer's put to it may be under way.
    /// - Once the communicator has failed, peers may still write, so the buffer is only dropped.
    ///
    /// # Errors
    ///
    /// As for [`register`](Self::register), and if the buffer is a window here already.
    /// [`Unsupported`](crate::ErrorKind::Unsupported) before NCCL 2.27, for a newer flag, or where NCCL
    /// makes no windows; the buffer and the communicator still work then. If NCCL fails, or a rank
    /// does not come within the timeout, the communicator fails too.
    #[doc(alias = "ncclCommWindowRegister", alias = "ncclCommWindowDeregister")]
    pub unsafe fn register_window<T: AnyElement>(
        &self,
        buffer: &mut DeviceBuffer<T>,
        flags: WindowFlags,
    ) -> Result<()> {
        // SAFETY: the caller's promise, passed on.
        unsafe { register_windows([(self, buffer)], flags) }
    }

    /// The window of this communicator that `memory` lies in, if there is one. An empty view has
    /// none.
    pub fn window_of<'a, T: AnyElement>(
        &'a self,
        memory: impl Into<DeviceSlice<'a, T>>,
    ) -> Option<Window<'a>> {
        let bytes = memory.into().as_bytes();
        WindowPlace::find(&self.core, bytes.as_ptr(), bytes.len())
            .map(|place| Window { comm: self, place })
    }
}
