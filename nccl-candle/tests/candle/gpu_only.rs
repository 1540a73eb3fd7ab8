//! CUDA tensors, on a rank for each GPU.

use candle_core::{DType, Device};
use nccl::{Config, Runtime};
use nccl_candle::{Backend, Distributed, SyncConfig};

use crate::collectives::{check_all, connect};
use crate::optimiser::{expected_after, train};
use crate::support::{assert_close, on_threads};

#[test]
#[ignore = "needs a GPU"]
fn collectives_run_on_cuda_tensors_of_either_kind_of_stream() {
    let config = Config::default().watch_each_op(true);
    on_threads(connect(&Runtime::cuda().unwrap(), &config), |rank, c| {
        for device in [Device::new_cuda(rank)?, Device::new_cuda_with_stream(rank)?] {
            for dtype in [DType::F32, DType::BF16, DType::I64] {
                check_all(&c, dtype, &device)?;
            }
        }
        Ok(())
    });
}

#[test]
#[ignore = "needs a GPU"]
fn adamw_trains_cuda_variables() {
    let gpus = Runtime::cuda().unwrap().device_count();
    let devices: Vec<_> = (0..gpus)
        .map(|gpu| Device::new_cuda(gpu).unwrap())
        .collect();
    for (backend, sharded) in [
        (Backend::Nccl, false),
        (Backend::Nccl, true),
        (Backend::CpuStaging, false),
    ] {
        let config = Distributed::default()
            .backend(backend)
            .sync_config(SyncConfig::default().sharded(sharded));
        on_threads(config.for_devices(&devices).unwrap(), |rank, sync| {
            assert_close(&train(sync, 5, &devices[rank])?, &expected_after(5), 1e-5);
            Ok(())
        });
    }
}
