//! Emulated ranks in the test's own process, for tests that stage one exact situation.

use std::ffi::c_void;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};
use std::{process, thread};

use nccl::ReduceOp::Sum;
use nccl::emu::Machine;
use nccl::{Communicator, Config, DeviceBuffer, Element, Error, ErrorKind, Runtime, Stream, group};

/// Longer than anything here takes on a busy machine, and far shorter than the default timeout.
pub const PATIENCE: Duration = Duration::from_secs(30);

/// A communicator and a stream on each device of an emulated machine.
pub struct Rig {
    /// The ranks, in order.
    pub comms: Vec<Communicator>,
    /// A stream for each rank.
    pub streams: Vec<Stream>,
    /// The runtime of the ranks.
    pub runtime: Runtime,
    /// The machine, for faults and counters.
    pub machine: Machine,
    _alarm: Sender<()>,
}

impl Rig {
    /// `ranks` ranks with default settings.
    pub fn new(ranks: usize) -> Rig {
        Rig::on(Machine::new(ranks).unwrap(), &Config::default())
    }

    /// A rank on each device of `machine`. The process ends if the rig lives for minutes, so that a
    /// hang fails the test.
    pub fn on(machine: Machine, config: &Config) -> Rig {
        let test = thread::current().name().unwrap_or("a test").to_owned();
        let (alarm, disarmed) = mpsc::channel();
        thread::spawn(move || {
            if disarmed.recv_timeout(4 * PATIENCE) == Err(RecvTimeoutError::Timeout) {
                let _ = std::io::Write::write_all(
                    &mut std::io::stderr(),
                    format!("{test} hangs\n").as_bytes(),
                );
                process::abort();
            }
        });
        let runtime = Runtime::on_emulator(&machine).unwrap();
        let streams = runtime
            .devices()
            .iter()
            .map(|device| Stream::new(device).unwrap())
            .collect();
        let mut rig = Rig {
            comms: Vec::new(),
            streams,
            runtime,
            machine,
            _alarm: alarm,
        };
        rig.comms = rig.more_comms(config);
        rig
    }

    /// Another communicator on the same devices, with its collectives connected, so that one thread
    /// can enqueue for a single rank.
    pub fn more_comms(&self, config: &Config) -> Vec<Communicator> {
        let attempt = || {
            let devices = self.runtime.devices();
            let comms = Communicator::init_all(&devices, config)?;
            let streams = devices
                .iter()
                .map(Stream::new)
                .collect::<Result<Vec<_>, _>>()?;
            group(
                comms
                    .iter()
                    .zip(&streams)
                    .map(|(comm, stream)| comm.barrier(stream)),
            )?;
            streams
                .iter()
                .try_for_each(Stream::synchronize)
                .map(|()| comms)
        };
        // On a busy machine, a timeout chosen to strike later in the test can strike here.
        let mut comms = None;
        eventually("the ranks are connected", || {
            comms = attempt()
                .inspect_err(|error| {
                    assert!(
                        matches!(error.kind(), ErrorKind::Timeout | ErrorKind::Remote),
                        "{error}"
                    )
                })
                .ok();
            comms.is_some()
        });
        comms.unwrap()
    }

    /// A copy of `values` on the stream of `rank`.
    pub fn buffer<T: Element>(&self, rank: usize, values: &[T]) -> DeviceBuffer<T> {
        DeviceBuffer::from_slice(&self.streams[rank], values).unwrap()
    }

    /// Checks that `comms` sum correctly on the rig's streams.
    #[track_caller]
    pub fn assert_works(&self, comms: &[Communicator]) {
        let ranks = comms.len() as u64;
        let mut buffers: Vec<_> = (0..ranks)
            .map(|rank| self.buffer(rank as usize, &[rank + 1; 5]))
            .collect();
        group(
            comms
                .iter()
                .zip(&mut buffers)
                .map(|(comm, buffer)| comm.all_reduce_in_place(buffer, Sum)),
        )
        .unwrap();
        for buffer in buffers {
            assert_eq!(buffer.to_vec().unwrap(), [ranks * (ranks + 1) / 2; 5]);
        }
    }

    /// The machine's cudart, as a framework would call it.
    pub fn cuda(&self) -> cuda_sys::Api {
        // SAFETY: the emulator implements each symbol as cudart declares it.
        unsafe { cuda_sys::Api::from_fn(|name| self.machine.symbol(name)) }
    }

    /// Keeps `stream` busy, as a long kernel would, until the result is dropped.
    pub fn occupy(&self, stream: &Stream) -> Sender<()> {
        unsafe extern "C" fn wait(release: *mut c_void) {
            // SAFETY: this is the box made below, and the function runs once.
            let _ = unsafe { Box::from_raw(release.cast::<Receiver<()>>()) }.recv();
        }
        let (hold, release) = mpsc::channel::<()>();
        let release = Box::into_raw(Box::new(release)).cast();
        // SAFETY: the stream is live, and `wait` takes the box.
        let code = unsafe {
            self.cuda().cudaLaunchHostFunc.unwrap()(stream.as_raw().cast(), Some(wait), release)
        };
        assert_eq!(code, cuda_sys::cudaSuccess);
        hold
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        self.machine.clear_faults();
    }
}

/// Waits until `condition` holds.
///
/// # Panics
///
/// If it still does not after [`PATIENCE`].
#[track_caller]
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < PATIENCE, "gave up waiting until {what}");
        thread::sleep(Duration::from_millis(1));
    }
}

/// Returns the error of `result`.
///
/// # Panics
///
/// Unless it is an error of `kind` whose message has all the `phrases`.
#[track_caller]
pub fn expect_error<T>(result: Result<T, Error>, kind: ErrorKind, phrases: &[&str]) -> Error {
    let Err(error) = result else {
        panic!("it succeeded, but {kind:?} was expected")
    };
    assert_eq!(error.kind(), kind, "{error}");
    for phrase in phrases {
        assert!(
            error.to_string().contains(phrase),
            "{phrase:?} is not in: {error}"
        );
    }
    error
}
