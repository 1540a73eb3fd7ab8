//! A framework's own memory and stream communicate while its backward pass goes on.

use std::ffi::c_void;
use std::thread;

use nccl::{ReduceOp::Avg, *};

#[derive(Clone)]
struct ForeignStream(Stream);

impl ForeignStream {
    fn raw(&self) -> *mut c_void {
        self.0.as_raw()
    }
}

struct Framework {
    stream: ForeignStream,
    grads: *mut f32,
    len: usize,
}

fn step(fw: &Framework, comm: &Communicator, side: &Stream) -> Result<()> {
    let dev = comm.device();
    let backward = |bucket: &mut DeviceSliceMut<f32>| bucket.fill(comm.rank() as f32);

    // SAFETY: the clone keeps the stream alive, and the framework orders all use of `grads` on it.
    let compute = unsafe { Stream::from_raw(dev, fw.stream.raw(), fw.stream.clone())? };
    // SAFETY: as above, and `grads` holds `len` elements.
    let grads = unsafe { DeviceSliceMut::from_raw_parts(&compute, fw.grads, fw.len) };
    compute.overlap(side, |o| {
        grads.chunks(1 << 20).try_for_each(|mut bucket| {
            backward(&mut bucket)?;
            comm.all_reduce_in_place(o.lend_mut(bucket)?, Avg).enqueue()
        })
    })?;
    Ok(())
}

fn run_rank(comm: Communicator) -> Result<()> {
    let (stream, len) = (Stream::new(comm.device())?, (1 << 20) + 3);
    let mut memory = DeviceBuffer::<f32>::zeros(&stream, len)?;
    let grads = memory.view_mut().as_mut_ptr();
    let fw = Framework {
        stream: ForeignStream(stream),
        grads,
        len,
    };
    step(&fw, &comm, &Stream::new(comm.device())?)?;
    assert!(memory.to_vec()? == vec![0.5; len]);
    Ok(())
}

#[test]
fn a_framework_communicates_during_its_backward_pass() -> Result<()> {
    let comms = Communicator::init_all(&Runtime::emulated(2)?.devices(), &Config::default())?;
    let ranks: Vec<_> = comms
        .into_iter()
        .map(|comm| thread::spawn(|| run_rank(comm)))
        .collect();
    ranks.into_iter().try_for_each(|rank| rank.join().unwrap())
}
