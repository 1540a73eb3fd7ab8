//! Graphs that hold their memory, and cudarc's own, which do not.

use std::panic::{AssertUnwindSafe, catch_unwind};

use nccl::ReduceOp::Sum;
use nccl::{Capture, Communicator, DeviceBuffer, ErrorKind, Result};
use nccl_cudarc::cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use nccl_cudarc::cudarc::driver::{CudaGraph, DriverError};
use nccl_cudarc::{CudarcStream, config, scope};

use crate::assert_held_up;
use crate::bench::{Bench, occupy, wrap};

fn begin(stream: &CudarcStream) {
    let mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
    stream.cudarc().begin_capture(mode).unwrap();
}

fn end(stream: &CudarcStream) -> Result<Option<CudaGraph>, DriverError> {
    stream.cudarc().end_capture(CUgraphInstantiate_flags(0))
}

mod any_runtime {
    use super::*;

    #[test]
    fn a_view_is_refused_while_cudarc_captures() -> Result<()> {
        let bench = Bench::new();
        // With no other stream in the context, cudarc records no events, so its capture works.
        let stream = &wrap(&bench.contexts[0].per_thread_stream());
        let mut slice = stream.cudarc().alloc_zeros::<u32>(4).unwrap();
        begin(stream);
        let read = scope(|s| s.view(stream, &slice).map(drop));
        let written = scope(|s| s.view_mut(stream, &mut slice).map(drop));
        end(stream).unwrap();
        for error in [read.unwrap_err(), written.unwrap_err()] {
            assert_eq!(error.kind(), ErrorKind::InvalidArgument);
            assert!(error.to_string().contains("allow_capture"), "{error}");
        }
        scope(|s| s.view(stream, &slice).map(drop))
    }

    #[test]
    fn a_graph_holds_the_buffers_that_cudarc_writes_and_reads() -> Result<()> {
        let bench = Bench::new();
        let (streams, comms) = bench.ranks(1, &config());
        let (stream, cuda) = (&streams[0], streams[0].cudarc());
        let mut input = DeviceBuffer::<u32>::zeros(stream.stream(), 4)?;
        let mut output = DeviceBuffer::<u32>::zeros(stream.stream(), 4)?;
        let mut capture = Capture::new();
        capture.add(comms[0].all_reduce(&input, &mut output, Sum))?;
        let graph = capture.finish()?;

        stream
            .lend(&mut input, |mut view| cuda.memcpy_htod(&[5; 4], &mut view))?
            .unwrap();
        drop(input);
        // This would take the place of the input, if that had been freed.
        let _next = DeviceBuffer::from_slice(stream.stream(), &[9u32; 4])?;
        graph.replay()?;
        let found = stream.lend(&mut output, |view| cuda.clone_dtoh(&view))?;
        assert_eq!(found.unwrap(), [5; 4]);
        Ok(())
    }

    #[test]
    fn lent_memory_is_ordered_with_another_stream_both_ways_even_after_a_panic() -> Result<()> {
        let bench = Bench::new();
        let [stream, other] = [(); 2].map(|()| wrap(&bench.contexts[0].new_stream().unwrap()));
        let mut buffer = DeviceBuffer::<u8>::zeros(stream.stream(), 4)?;
        let mut copy = other.cudarc().alloc_zeros::<u8>(4).unwrap();

        let busy = occupy(stream.cudarc());
        buffer.view_mut().fill(6)?;
        stream
            .lend(&mut buffer, |view| {
                other.cudarc().memcpy_dtod(&view, &mut copy)
            })?
            .unwrap();
        assert_held_up(&other, busy);
        assert_eq!(other.cudarc().clone_dtoh(&copy).unwrap(), [6; 4]);

        let busy = occupy(other.cudarc());
        let work = || {
            stream.lend(buffer.view_mut().slice(2..), |mut view| {
                other.cudarc().memset_zeros(&mut view).unwrap();
                panic!("while it is lent");
            })
        };
        assert!(catch_unwind(AssertUnwindSafe(work)).is_err());
        assert_held_up(&stream, busy);
        assert_eq!(buffer.to_vec()?, [6, 6, 0, 0]);
        Ok(())
    }

    #[test]
    fn nothing_is_lent_from_another_stream_or_while_cudarc_captures() -> Result<()> {
        let bench = Bench::new();
        let [stream, other] = [(); 2].map(|()| wrap(&bench.contexts[0].new_stream().unwrap()));
        let mut buffer = DeviceBuffer::<u8>::zeros(stream.stream(), 4)?;
        let foreign = other.lend(&mut buffer, |_| ()).unwrap_err();
        assert!(foreign.to_string().contains("another stream"), "{foreign}");
        begin(&stream);
        let captured = stream.lend(&mut buffer, |_| ());
        end(&stream).unwrap();
        assert!(captured.unwrap_err().to_string().contains("allow_capture"));
        Ok(())
    }

    #[test]
    fn an_allowed_capture_takes_a_collective() -> Result<()> {
        let bench = Bench::new();
        // SAFETY: the graph is declared last, so it is dropped before all that it uses.
        let stream = &unsafe { wrap(&bench.contexts[0].per_thread_stream()).allow_capture() };
        let comm = Communicator::init_all(&[stream.device().clone()], &config())?.remove(0);
        let input = stream.cudarc().clone_htod(&[3u32; 4]).unwrap();
        let mut output = stream.cudarc().alloc_zeros::<u32>(4).unwrap();
        begin(stream);
        scope(|s| {
            let (src, dst) = (s.view(stream, &input)?, s.view_mut(stream, &mut output)?);
            comm.all_reduce(src, dst, Sum).enqueue()
        })?;
        let graph = end(stream).unwrap().unwrap();
        assert_eq!(stream.cudarc().clone_dtoh(&output).unwrap(), [0; 4]);
        graph.launch().unwrap();
        assert_eq!(stream.cudarc().clone_dtoh(&output).unwrap(), [3; 4]);
        Ok(())
    }
}
