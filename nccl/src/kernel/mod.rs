//! Launching a crate's own compute kernels, on a GPU or on the emulator.

mod driver;
#[cfg(feature = "emu")]
mod emulated;
mod table;

use std::ffi::{CStr, c_void};
use std::time::Duration;
use std::{fmt, ptr};

use table::Function;
pub(crate) use table::Table;

use crate::native::Task;
use crate::sync::lock;
use crate::{Device, Error, ErrorKind, Result, Stream};

/// A compute kernel in two forms: PTX for a GPU, and a function that does the same on the host,
/// for the emulator. Both take one argument, a `#[repr(C)]` struct.
///
/// ```
/// # use std::{ffi::c_void, time::Duration};
/// # use nccl::{DeviceBuffer, Grid, Kernel, Runtime, Stream};
/// #[repr(C)]
/// #[derive(Clone, Copy)]
/// struct Args(*mut u32);
///
/// unsafe extern "C" fn on_host(args: *const c_void) {
///     unsafe { *(*args.cast::<Args>()).0 = 42 };
/// }
///
/// let ptx = c".version 8.0 .target sm_70 .address_size 64
///     .visible .entry answer(.param .u64 args) {
///         .reg .u64 %to;
///         ld.param.u64 %to, [args];
///         st.u32 [%to], 42;
///         ret;
///     }";
/// // SAFETY: both forms write one u32 to the address in `Args`.
/// let kernel = unsafe { Kernel::new(ptx, c"answer", on_host) };
///
/// let device = Runtime::detect(1)?.device(0)?;
/// let answer = kernel.load(&device, Duration::from_secs(60))?;
/// let stream = Stream::new(&device)?;
/// let mut cell = DeviceBuffer::<u32>::zeros(&stream, 1)?;
/// // SAFETY: the cell belongs to this stream, and is borrowed for writing.
/// unsafe { answer.launch(&stream, Grid::new(1, 1), &Args(cell.view_mut().as_mut_ptr())) }?;
/// assert_eq!(cell.to_vec()?, [42]);
/// # Ok::<(), nccl::Error>(())
/// ```
#[derive(Clone, Copy)]
pub struct Kernel {
    ptx: &'static CStr,
    name: &'static CStr,
    host: unsafe extern "C" fn(*const c_void),
}

impl Kernel {
    /// The entry `name` of the module `ptx`. In its place the emulator calls `host` once, with the
    /// address of a copy of the argument, to do the work of the whole grid.
    ///
    /// # Safety
    ///
    /// The entry must have one parameter. `host` may run on any thread, and must not write to its
    /// argument or call this crate. Neither may do more than [`LoadedKernel::launch`] is promised.
    pub const unsafe fn new(
        ptx: &'static CStr,
        name: &'static CStr,
        host: unsafe extern "C" fn(*const c_void),
    ) -> Self {
        Self { ptx, name, host }
    }

    /// Compiles the kernel for `device`, where it stays for good. A second load only looks it up.
    ///
    /// CUDA may wait for all the device's work when it loads code, so load before enqueuing a
    /// collective whose peers this thread has yet to serve. A launch never loads.
    ///
    /// # Errors
    ///
    /// [`Timeout`](ErrorKind::Timeout) if the load takes longer than `timeout`; it goes on in the
    /// background, and can be tried again. [`InvalidArgument`](ErrorKind::InvalidArgument) with the
    /// compiler's message if the driver refuses the PTX or it has no such entry.
    /// [`Unsupported`](ErrorKind::Unsupported) if the driver cannot compile PTX of that version.
    /// [`Unavailable`](ErrorKind::Unavailable) if the driver's library does not load.
    /// No error is fatal.
    #[doc(alias = "cuModuleLoadDataEx", alias = "cuModuleGetFunction")]
    pub fn load(&self, device: &Device, timeout: Duration) -> Result<LoadedKernel> {
        let function = self.function(device, timeout).map_err(|error| {
            let (name, ordinal) = (self.name.to_string_lossy(), device.ordinal());
            let what = format!("loading the kernel {name} on device {ordinal}");
            error.fatal(false).during(what)
        })?;
        Ok(LoadedKernel {
            device: device.clone(),
            name: self.name,
            function,
        })
    }

    fn function(self, device: &Device, timeout: Duration) -> Result<Function> {
        let context = device.context();
        context.libs.epoch.check()?;
        let texts = [self.ptx, self.name].map(|text| text.as_ptr().addr());
        let key = (context.index, [texts[0], texts[1], self.host as usize]);
        if let Some(&function) = lock(&Table::of(device).loaded).get(&key) {
            return Ok(function);
        }
        let device = device.clone();
        // A thread of its own can be abandoned, and is outside any graph capture of the caller's.
        let load = move || {
            let context = device.context();
            context.adopt_thread()?;
            // SAFETY: the device is current, and `new` was promised the rest.
            let function = unsafe { Table::entries(&device)?.load(context, &self) }?;
            lock(&Table::of(&device).loaded).insert(key, function);
            Ok(function)
        };
        let late = || {
            let message = format!(
                "it did not end within {timeout:?}; a load waits for the device's work, so load kernels before enqueuing collectives"
            );
            Err(Error::new(ErrorKind::Timeout, message))
        };
        let task = Task::start("nccl-load", load, drop)?;
        task.wait(timeout).unwrap_or_else(late)
    }
}

impl fmt::Debug for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Kernel({:?})", self.name)
    }
}

/// The threads of a launch, in one dimension. The emulator checks it, and then ignores it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grid {
    blocks: u32,
    threads: u32,
}

impl Grid {
    /// `blocks` blocks (1 to 2^31 - 1) of `threads` threads (1 to 1024).
    pub const fn new(blocks: u32, threads: u32) -> Self {
        Self { blocks, threads }
    }

    fn check(self) -> Result<()> {
        let Self { blocks, threads } = self;
        if (1..1 << 31).contains(&blocks) && (1..=1024).contains(&threads) {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "the grid has {blocks} blocks of {threads} threads, but needs 1 to 2147483647 blocks of 1 to 1024"
        )))
    }
}

/// A [`Kernel`] that is ready to run on one device. Clones are cheap.
#[derive(Clone)]
#[doc(alias = "CUfunction")]
pub struct LoadedKernel {
    device: Device,
    name: &'static CStr,
    function: Function,
}

impl LoadedKernel {
    /// The device that the kernel was loaded on.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Enqueues the kernel on `stream` with a copy of `args`. It neither waits nor allocates, and
    /// can be captured in a graph. An `A` above 4096 bytes, or aligned above 8, does not compile.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](ErrorKind::InvalidArgument) if the stream is another device's or the
    /// grid is out of range. [`Cuda`](ErrorKind::Cuda) if the driver refuses the launch.
    ///
    /// # Safety
    ///
    /// `A` must have the layout of the kernel's parameter. With this grid and these arguments, the
    /// kernel may only read memory that the caller could view on `stream`, and only write memory
    /// that it could view there for writing.
    #[doc(alias = "cuLaunchKernel")]
    pub unsafe fn launch<A: Copy>(&self, stream: &Stream, grid: Grid, args: &A) -> Result<()> {
        const { assert!(size_of::<A>() <= 4096 && align_of::<A>() <= 8) };
        let args = ptr::slice_from_raw_parts(ptr::from_ref(args).cast(), size_of::<A>());
        let launch = || {
            let theirs = stream.device().context();
            let ours = self.device.context();
            ours.expect_same("the kernel", theirs, "the stream")?;
            grid.check()?;
            let entries = Table::entries(&self.device)?;
            stream.state.enqueue(|context, raw| {
                // SAFETY: the device is current and the function is its own, the stream is live,
                // and the caller vouches for the arguments.
                unsafe { entries.launch(context, self.function, grid, args, raw) }
            })
        };
        launch().map_err(|error| {
            let name = self.name.to_string_lossy();
            error.during(format_args!("launching the kernel {name}"))
        })
    }
}

impl fmt::Debug for LoadedKernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "LoadedKernel({:?} on {:?})", self.name, self.device)
    }
}
