//! Launching kernels.

#[cfg(target_os = "linux")]
mod driver;

use std::ffi::{CStr, c_void};
use std::ptr;
use std::time::Duration;

use cuda_sys::{cudaStreamCaptureModeGlobal, cudaSuccess};
use nccl::ReduceOp::Sum;
use nccl::emu::Machine;
use nccl::{Communicator, Config, DeviceBuffer, ErrorKind, Grid, Kernel, LoadedKernel};
use nccl::{Result, Runtime, Stream};

const PATIENCE: Duration = Duration::from_secs(120);

#[repr(C)]
#[derive(Clone, Copy)]
struct Args {
    cell: *mut u64,
    digit: u64,
}

static PTX: &CStr = c"
.version 8.0
.target sm_70
.address_size 64
.visible .entry append(.param .align 8 .b8 args[16]) {
    .reg .u64 %cell, %digit, %value;
    ld.param.u64 %cell, [args];
    ld.param.u64 %digit, [args+8];
    ld.u64 %value, [%cell];
    mad.lo.u64 %value, %value, 10, %digit;
    st.u64 [%cell], %value;
    ret;
}";

unsafe extern "C" fn on_host(args: *const c_void) {
    // SAFETY: `append` passes these arguments, and a cell that is its own.
    unsafe {
        let Args { cell, digit } = *args.cast();
        *cell = *cell * 10 + digit;
    }
}

// SAFETY: both forms take `Args`, and append its digit to the number in its cell.
static APPEND: Kernel = unsafe { Kernel::new(PTX, c"append", on_host) };

fn append(kernel: &LoadedKernel, buffer: &mut DeviceBuffer<u64>, digit: u64) -> Result<()> {
    let cell = buffer.view_mut().as_mut_ptr();
    // SAFETY: the buffer is exclusive, and this is its stream.
    unsafe { kernel.launch(buffer.stream(), Grid::new(1, 1), &Args { cell, digit }) }
}

fn cell(runtime: &Runtime, device: usize) -> DeviceBuffer<u64> {
    let stream = Stream::new(&runtime.device(device).unwrap()).unwrap();
    DeviceBuffer::from_slice(&stream, &[1]).unwrap()
}

#[test]
fn launches_run_in_stream_order_with_their_own_arguments_any_runtime() {
    let runtime = Runtime::detect(1).unwrap();
    let mut number = cell(&runtime, runtime.device_count() - 1);
    let kernel = APPEND.load(number.stream().device(), PATIENCE).unwrap();
    (2..10).for_each(|digit| append(&kernel, &mut number, digit).unwrap());
    assert_eq!(number.to_vec().unwrap(), [123_456_789]);
}

#[test]
fn another_device_or_a_grid_out_of_range_is_refused_on_the_emulator() {
    let runtime = Runtime::emulated(2).unwrap();
    let mut number = cell(&runtime, 0);
    let kernel = APPEND.load(number.stream().device(), PATIENCE).unwrap();
    let foreign = cell(&Runtime::emulated(1).unwrap(), 0);
    for (mut buffer, cause) in [
        (
            cell(&runtime, 1),
            "the stream is on device 1, but the kernel is on device 0",
        ),
        (foreign, "different runtimes"),
    ] {
        let error = append(&kernel, &mut buffer, 2).unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
    }
    let args = Args {
        cell: number.view_mut().as_mut_ptr(),
        digit: 2,
    };
    for (blocks, threads) in [(0, 1), (1, 0), (1, 1025), (1 << 31, 1)] {
        // SAFETY: the launch is refused, and on the emulator no grid changes what it touches.
        let refused = unsafe { kernel.launch(number.stream(), Grid::new(blocks, threads), &args) };
        assert_eq!(refused.unwrap_err().kind(), ErrorKind::InvalidArgument);
    }
    assert_eq!(number.to_vec().unwrap(), [1]);
}

#[test]
fn a_load_behind_a_waiting_collective_times_out_and_a_launch_does_not_wait_on_the_emulator() {
    let runtime = Runtime::emulated(2).unwrap();
    let comms = Communicator::init_all(&runtime.devices(), &Config::default()).unwrap();
    let [mut first, mut second] = [0, 1].map(|device| cell(&runtime, device));
    let [zero, one] = [0, 1].map(|device| runtime.device(device).unwrap());
    let ops = comms.iter().zip([&mut first, &mut second]);
    nccl::group(ops.map(|(comm, buffer)| comm.all_reduce_in_place(buffer, Sum))).unwrap();
    APPEND.load(&zero, PATIENCE).unwrap();

    comms[1]
        .all_reduce_in_place(&mut second, Sum)
        .enqueue()
        .unwrap();
    let error = APPEND.load(&one, Duration::from_millis(50)).unwrap_err();
    assert_eq!(
        (error.kind(), error.is_fatal()),
        (ErrorKind::Timeout, false)
    );
    assert!(
        error.to_string().contains("before enqueuing collectives"),
        "{error}"
    );
    comms[0]
        .all_reduce_in_place(&mut first, Sum)
        .enqueue()
        .unwrap();
    APPEND.load(&one, PATIENCE).unwrap();

    comms[0]
        .all_reduce_in_place(&mut first, Sum)
        .enqueue()
        .unwrap();
    let loaded = APPEND.load(&zero, Duration::ZERO).unwrap();
    append(&loaded, &mut first, 7).unwrap();
    comms[1]
        .all_reduce_in_place(&mut second, Sum)
        .enqueue()
        .unwrap();
    assert_eq!(first.to_vec().unwrap(), [87]);
}

#[test]
fn a_frameworks_capture_survives_a_load_and_replays_a_launch_on_the_emulator() {
    let machine = Machine::new(1).unwrap();
    let mut number = cell(&Runtime::on_emulator(&machine).unwrap(), 0);
    let stream = number.stream().clone();
    stream.synchronize().unwrap();
    let (raw, mut graph, mut exec) = (stream.as_raw().cast(), ptr::null_mut(), ptr::null_mut());
    // SAFETY: the emulator's functions have CUDA's signatures, the out-pointers are valid, and the
    // buffer outlives the graph.
    let codes = unsafe {
        let cuda = cuda_sys::Api::from_fn(|name| machine.symbol(name));
        stream.device().make_current().unwrap();
        let begun = cuda.cudaStreamBeginCapture.unwrap()(raw, cudaStreamCaptureModeGlobal);
        let kernel = APPEND.load(stream.device(), PATIENCE).unwrap();
        append(&kernel, &mut number, 5).unwrap();
        [
            begun,
            cuda.cudaStreamEndCapture.unwrap()(raw, &mut graph),
            cuda.cudaGraphInstantiateWithFlags.unwrap()(&mut exec, graph, 0),
            cuda.cudaGraphLaunch.unwrap()(exec, raw),
            cuda.cudaGraphLaunch.unwrap()(exec, raw),
            cuda.cudaGraphExecDestroy.unwrap()(exec),
            cuda.cudaGraphDestroy.unwrap()(graph),
        ]
    };
    assert_eq!(codes, [cudaSuccess; 7]);
    assert_eq!(number.to_vec().unwrap(), [155]);
}
