//! What `compare_ops` makes of ranks that capture different kinds of buffer.

use nccl::Capture;

use super::*;

#[test]
fn comparing_refuses_a_capture_of_different_kinds_of_buffer_and_names_them() {
    as_rank(|| {
        let job = Job::builder().compare_ops(true).join()?;
        let comm = job.communicator(&Config::default())?;
        let (stream, first) = (Stream::new(job.device())?, job.rank() == 0);
        let mut pooled = DeviceBuffer::from_slice(&stream, &[3u32; 4])?;
        let mut registrable = DeviceBuffer::<u32>::registrable(&stream, 4)?;
        let mut capture = Capture::new();

        let own = if first { &mut registrable } else { &mut pooled };
        let collective = capture.add(comm.all_reduce_in_place(&mut *own, Sum));
        let transfer = capture.add(if first {
            comm.send(&*own, 1)
        } else {
            comm.recv(&mut *own, 0)
        });
        for outcome in [collective, transfer] {
            let error = outcome.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::InvalidArgument);
            assert_has(
                &error.to_string(),
                &[
                    "rank 0 captures",
                    "on registrable buffers",
                    "rank 1 captures",
                    "on pool buffers",
                ],
            );
        }

        // Outside a graph NCCL registers nothing by itself, so the kinds may differ.
        comm.all_reduce_in_place(own, Sum).enqueue()?;
        pooled.view_mut().fill(3)?;
        capture.add(comm.all_reduce(&pooled, &mut registrable, Sum))?;
        let graph = capture.finish()?;
        graph.replay()?;
        assert_eq!(registrable.to_vec()?, [6; 4]);
        Ok(())
    });
    Launch::new(2, Venue::Rank0).start_all().expect_ok(0..2);
}
