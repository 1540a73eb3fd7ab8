//! One step of a ring sends one chunk of a buffer, and receives into another.

use nccl::*;

#[test]
fn a_ring_step_sends_one_chunk_and_receives_another() -> Result<()> {
    let devices = Runtime::emulated(1)?.devices();
    let comm = Communicator::init_all(&devices, &Config::default())?.remove(0);
    let mut buffer = DeviceBuffer::from_slice(&Stream::new(&devices[0])?, &[1, 2, 3, 4, 5, 6u32])?;
    let mut chunks: Vec<_> = buffer.view_mut().chunks(2).collect();
    let (i, j, next, prev) = (0, 2, 0, 0);

    let [out, into] = chunks.get_disjoint_mut([i, j]).expect("distinct chunks");
    group([comm.send(&*out, next), comm.recv(into, prev)])?;
    assert_eq!(buffer.to_vec()?, [1, 2, 3, 4, 1, 2]);
    Ok(())
}
