//! The rules of stream capture.

use crate::graphs::{Graph, begin, fill};
use crate::support::*;

fn status(stream: cudaStream_t) -> cudaStreamCaptureStatus {
    let mut status = cudaStreamCaptureStatusNone;
    ok!(cuda!(cudaStreamIsCapturing(stream, &mut status)));
    status
}

fn failed_end(stream: cudaStream_t) -> cudaError_t {
    let mut graph = std::ptr::dangling_mut();
    let code = cuda!(cudaStreamEndCapture(stream, &mut graph));
    assert!(graph.is_null());
    code
}

fn malloc_and_free() -> cudaError_t {
    let mut ptr = null_mut();
    let code = cuda!(cudaMalloc(&mut ptr, 8));
    ok!(cuda!(cudaFree(ptr)));
    code
}

#[test]
fn a_call_that_conflicts_invalidates_the_capture_and_the_stream_recovers() {
    let machine = checking(1);
    select(&machine, 0);
    let (stream, other, buffer) = (new_stream(), new_stream(), Buffer::new(&[0]));
    let (inside, outside) = (new_event(), new_event());
    ok!(cuda!(cudaEventRecord(outside, other)));
    let unsupported = cudaErrorStreamCaptureUnsupported;
    let pageable = || {
        let (from, kind) = ([0u8; 4], cudaMemcpyDefault);
        cuda!(cudaMemcpyAsync(
            buffer.ptr,
            from.as_ptr().cast(),
            4,
            kind,
            stream
        ))
    };
    let calls: [(&dyn Fn() -> cudaError_t, _); 10] = [
        (&|| cuda!(cudaStreamSynchronize(stream)), unsupported),
        (&|| cuda!(cudaStreamQuery(stream)), unsupported),
        (&|| cuda!(cudaStreamSynchronize(other)), unsupported),
        (&|| cuda!(cudaDeviceSynchronize()), unsupported),
        (&|| cuda!(cudaEventQuery(outside)), unsupported),
        (&malloc_and_free, unsupported),
        (&pageable, unsupported),
        (&|| cuda!(cudaEventQuery(inside)), cudaErrorCapturedEvent),
        (
            &|| cuda!(cudaEventSynchronize(inside)),
            cudaErrorCapturedEvent,
        ),
        (
            &|| cuda!(cudaStreamWaitEvent(stream, outside, 0)),
            cudaErrorStreamCaptureIsolation,
        ),
    ];
    for (i, (call, code)) in calls.into_iter().enumerate() {
        begin(stream);
        ok!(cuda!(cudaEventRecord(inside, stream)));
        assert_eq!(status(stream), cudaStreamCaptureStatusActive);
        assert_eq!(call(), code, "call {i}");
        assert_eq!(status(stream), cudaStreamCaptureStatusInvalidated);
        let invalidated = cudaErrorStreamCaptureInvalidated;
        assert_eq!(fill(&buffer, 1, stream), invalidated);
        assert_eq!(failed_end(stream), invalidated);
        assert_eq!(status(stream), cudaStreamCaptureStatusNone);
        ok!(cuda!(cudaStreamSynchronize(stream)));
    }
    assert_eq!(cuda!(cudaEventQuery(inside)), cudaErrorInvalidValue);
    assert_eq!(buffer.read(), [0]);
}

#[test]
fn the_modes_of_capture_and_thread_decide_who_may_make_unsafe_calls() {
    let (machine, elsewhere) = (checking(2), checking(1));
    let [global, local, relaxed] = [0, 1, 2].map(cudaStreamCaptureMode);
    let call = |machine: &Machine, device, mut mode| {
        select(machine, device);
        ok!(cuda!(cudaThreadExchangeStreamCaptureMode(&mut mode)));
        let code = malloc_and_free();
        ok!(cuda!(cudaThreadExchangeStreamCaptureMode(&mut mode)));
        code
    };
    select(&machine, 0);
    let stream = new_stream();
    for capture in [global, local, relaxed] {
        for thread in [global, local, relaxed] {
            for own in [true, false] {
                ok!(cuda!(cudaStreamBeginCapture(stream, capture)));
                ok!(in_parallel([0], |_| call(&elsewhere, 0, thread))[0]);
                let (code, forbidden) = if own {
                    (
                        call(&machine, 1, thread),
                        capture != relaxed && thread != relaxed,
                    )
                } else {
                    let code = in_parallel([0], |_| call(&machine, 1, thread))[0];
                    (code, capture == global && thread == global)
                };
                assert_eq!(
                    code != cudaSuccess,
                    forbidden,
                    "{capture:?} {thread:?} {own}"
                );
                let ended = cuda!(cudaStreamEndCapture(stream, &mut null_mut()));
                assert_eq!(ended != cudaSuccess, forbidden);
            }
        }
    }
}

#[test]
fn a_capture_ends_joined_on_its_own_stream_and_thread() {
    let machine = checking(1);
    select(&machine, 0);
    let (main, side, event) = (new_stream(), new_stream(), new_event());
    let buffer = Buffer::new(&[0]);
    let fork = || {
        begin(main);
        ok!(cuda!(cudaEventRecord(event, main)));
        cuda!(cudaStreamWaitEvent(side, event, 0))
    };
    assert_eq!(failed_end(main), cudaErrorIllegalState);

    ok!(fork());
    ok!(fill(&buffer, 1, side));
    assert_eq!(failed_end(main), cudaErrorStreamCaptureUnjoined);
    assert_eq!(status(side), cudaStreamCaptureStatusNone);

    ok!(fork());
    assert_eq!(failed_end(side), cudaErrorStreamCaptureUnmatched);
    assert_eq!(failed_end(main), cudaErrorStreamCaptureInvalidated);

    // A stream that joined and added nothing leaves nothing to join.
    ok!(fork());
    drop(Graph::end(main));

    begin(side);
    assert_eq!(fork(), cudaErrorStreamCaptureMerge);
    assert_eq!(
        [main, side].map(failed_end),
        [cudaErrorStreamCaptureInvalidated; 2]
    );

    begin(main);
    let codes = in_parallel([main.addr()], |main| failed_end(main as _));
    assert_eq!(codes, [cudaErrorStreamCaptureWrongThread]);
}

#[test]
fn the_legacy_stream_cannot_capture_nor_be_used_while_a_blocking_stream_does() {
    let machine = checking(1);
    select(&machine, 0);
    let (mut blocking, buffer) = (null_mut(), Buffer::new(&[0]));
    ok!(cuda!(cudaStreamCreate(&mut blocking)));
    let code = cuda!(cudaStreamBeginCapture(
        null_mut(),
        cudaStreamCaptureModeGlobal
    ));
    assert_eq!(code, cudaErrorStreamCaptureUnsupported);

    begin(blocking);
    let code = cuda!(cudaStreamIsCapturing(null_mut(), &mut status(blocking)));
    assert_eq!(code, cudaErrorStreamCaptureImplicit);
    assert_eq!(status(blocking), cudaStreamCaptureStatusActive);
    assert_eq!(fill(&buffer, 1, null_mut()), cudaErrorStreamCaptureImplicit);
    assert_eq!(failed_end(blocking), cudaErrorStreamCaptureInvalidated);
}
