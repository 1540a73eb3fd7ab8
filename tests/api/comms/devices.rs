use nccl::ErrorKind::InvalidArgument;
use nccl::emu::Machine;
use nccl::{DeviceBuffer, Runtime, Stream};
use nccl_workspace::expect_error;

#[test]
fn a_device_tells_its_name_memory_and_peers() {
    let machine = Machine::builder(2).capacity(64 << 20).build().unwrap();
    let runtime = Runtime::on_emulator(&machine).unwrap();
    let [first, second] = [0, 1].map(|ordinal| runtime.device(ordinal).unwrap());
    assert_eq!(first.name().unwrap(), "NCCL emulator (CPU)");
    let _buffer = DeviceBuffer::<u8>::zeros(&Stream::new(&second).unwrap(), 1 << 20).unwrap();
    let [idle, used] = [&first, &second].map(|device| device.memory().unwrap());
    assert_eq!((idle.free(), used.total()), (64 << 20, 64 << 20));
    assert!(used.free() <= 63 << 20);
    assert!(first.can_access_peer(&second).unwrap() && !first.can_access_peer(&first).unwrap());
    let stranger = Runtime::emulated(1).unwrap().device(0).unwrap();
    expect_error(
        first.can_access_peer(&stranger),
        InvalidArgument,
        &["different runtimes"],
    );
    assert_eq!((runtime.nccl_path(), runtime.cudart_path()), (None, None));
    assert_eq!(runtime.driver_version().unwrap(), (12, 9));
}

#[test]
#[cfg(target_os = "linux")]
fn a_loaded_runtime_tells_its_files() {
    use crate::mock::Mock;

    let (nccl, cudart) = (Mock::nccl().build(), Mock::cudart().build());
    // SAFETY: the mocks behave as the libraries do, as far as they are used here.
    let runtime = unsafe { Runtime::load(&nccl, &cudart) }.unwrap();
    assert_eq!(
        (runtime.nccl_path(), runtime.cudart_path()),
        (Some(&*nccl), Some(&*cudart))
    );
    assert_eq!(runtime.cuda_version(), (12, 9));
}
