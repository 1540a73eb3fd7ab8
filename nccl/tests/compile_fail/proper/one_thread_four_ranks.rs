//! One thread drives four ranks.

use nccl::{ReduceOp::Sum, *};

#[test]
fn one_thread_drives_four_ranks() -> Result<()> {
    let rt = Runtime::emulated(4)?;
    let devices = (0..rt.device_count())
        .map(|i| rt.device(i))
        .collect::<Result<Vec<_>>>()?;
    let comms = Communicator::init_all(&devices, &Config::default())?;
    let ones = |d| DeviceBuffer::from_slice(&Stream::new(d)?, &[1.0f32; 1024]);
    let mut bufs = devices.iter().map(ones).collect::<Result<Vec<_>>>()?;
    group(
        comms
            .iter()
            .zip(&mut bufs)
            .map(|(c, b)| c.all_reduce_in_place(b, Sum)),
    )?;
    let sum = bufs[0].to_vec()?;
    assert_eq!(sum, [4.0; 1024]);
    Ok(())
}
