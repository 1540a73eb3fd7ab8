//! Overlap on a slow link. The backward pass is a sleep on the main stream, which like a GPU's
//! kernels takes no CPU.

use std::ffi::c_void;
use std::time::Duration;
use std::{ptr, thread};

use anyhow::{Context, Result};
use nccl::emu::Fault;
use nccl::{DataType, Error, ErrorKind};
use nccl_train::{Parameter, SyncConfig};

use crate::{Finding, Rank, expect_mean};

const REPEATS: usize = 15;
const LAYERS: usize = 16;
const LAYER_BYTES: usize = 1 << 20;
const LAYER_TIME: Duration = Duration::from_millis(5);
/// A layer's gradient takes nearly as long as its computation.
const LINK: Fault = Fault::SlowLink {
    latency: Duration::from_micros(200),
    bytes_per_second: 250_000_000,
};

extern "C" fn compute(_: *mut c_void) {
    thread::sleep(LAYER_TIME);
}

pub fn run(rank: &Rank) -> Result<Finding> {
    let describe = |index| Parameter::new(format!("p{index}"), &[LAYER_BYTES / 4], DataType::F32);
    let model = Vec::from_iter((0..LAYERS).map(describe));
    let gradients = rank.gradients(&model)?;
    // SAFETY: the emulator implements each symbol as cudart declares it.
    let cuda = unsafe { cuda_sys::Api::from_fn(|name| rank.machine.symbol(name)) };
    let launch = cuda.cudaLaunchHostFunc.context("no cudaLaunchHostFunc")?;
    let layer = || {
        // SAFETY: the stream is live, and `compute` ignores its argument.
        match unsafe { launch(rank.stream.as_raw().cast(), Some(compute), ptr::null_mut()) } {
            cuda_sys::cudaSuccess => Ok(()),
            code => Err(Error::new(ErrorKind::Cuda, format!("{code:?}"))),
        }
    };
    let step = |overlap| {
        let config = SyncConfig::default()
            .bucket_bytes(LAYER_BYTES)
            .overlap(overlap);
        let mut sync = rank.sync(&model, &config)?;
        for (index, gradient) in gradients.iter().enumerate() {
            sync.accumulate(index, gradient)?;
        }
        let time = rank.time(REPEATS, || {
            for index in (0..LAYERS).rev() {
                layer()?;
                sync.gradient_storage(index)?;
                sync.ready(index)?;
            }
            sync.finish().map(drop)
        })?;
        expect_mean(&sync.gradient(0)?.downcast()?.to_vec()?).map(|()| time)
    };

    rank.machine.inject(rank.comm.rank(), LINK)?;
    let alone = rank.time(REPEATS, || (0..LAYERS).try_for_each(|_| layer()))?;
    let (serial, overlapped) = (step(false)?, step(true)?);
    rank.machine.clear_faults();
    // Nothing is sent during the first layer, and nothing is computed during the last bucket.
    let hideable = alone.min(serial - alone) * (LAYERS - 1) as f64 / LAYERS as f64;
    Ok(Finding {
        title: format!(
            "Overlap: {LAYERS} layers of {LAYER_TIME:?} and 1 MiB, on a link of 250 MB/s"
        ),
        times: vec![
            ("the backward pass alone", alone),
            ("a step without overlap", serial),
            ("a step with overlap", overlapped),
            ("what can be hidden", hideable),
        ],
        ratio: (
            "the share of it that is hidden",
            (serial - overlapped) / hideable,
        ),
        aim: 0.8,
    })
}
