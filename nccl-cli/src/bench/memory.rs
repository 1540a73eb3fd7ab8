//! The buffers: how large they can be, allocating and registering them, and the speed of a copy.

use std::fs;
use std::time::Instant;

use anyhow::Result;
use nccl::{Communicator, Device, DeviceBuffer, ErrorKind, Stream, WindowFlags};

use super::member::Member;
use super::team::Team;
use super::{Args, threads, worker};
use crate::emulator;

/// The size of the widest type.
const WIDEST: usize = 8;

/// The largest size for which this process has room.
pub fn largest_size(team: &Team, args: &Args) -> Result<u64> {
    let mut free = u64::MAX;
    for device in &team.devices {
        free = free.min(device.memory()?.free() as u64);
    }
    // Emulated devices share the host's memory, and overfilling that gets the process killed.
    if let Some(available) = host_memory().filter(|_| team.emulated) {
        free = free.min(available / team.roster.len() as u64);
    }
    // NCCL allocates as it connects.
    let room = free - (free / 4).min(4 << 30);
    Ok((room / 2).saturating_sub((WIDEST * (args.unalign + 1)) as u64) / args.agg_iters as u64)
}

fn host_memory() -> Option<u64> {
    let info = fs::read_to_string("/proc/meminfo").ok()?;
    let line = info
        .lines()
        .find_map(|line| line.strip_prefix("MemAvailable:"))?;
    Some(line.split_whitespace().next()?.parse::<u64>().ok()? << 10)
}

/// Gives each communicator its buffers. With -p, each thread does so for its own.
pub fn equip(comms: Vec<Communicator>, largest: u64, args: &Args) -> Result<Vec<Member>> {
    let shares = if args.parallel_init == 1 {
        args.nthreads
    } else {
        1
    };
    let (len, mut comms) = (comms.len() / shares, comms.into_iter());
    let shares = (0..shares).map(|_| Vec::from_iter(comms.by_ref().take(len)));
    let members = threads::each(shares.collect(), |share| {
        let members = share.into_iter().map(|comm| equip_one(comm, largest, args));
        members.collect::<nccl::Result<Vec<_>>>()
    })?;
    Ok(members.into_iter().flatten().collect())
}

/// From NCCL's allocator where it has one, as in nccl-tests.
fn equip_one(comm: Communicator, largest: u64, args: &Args) -> nccl::Result<Member> {
    let stream = Stream::new(comm.device())?;
    let bytes = (largest as usize * args.agg_iters)
        .max(1)
        .next_multiple_of(WIDEST)
        + WIDEST * args.unalign;
    let buffer = || match DeviceBuffer::registrable(&stream, bytes) {
        Err(error) if error.kind() == ErrorKind::Unsupported && args.local_register == 0 => {
            DeviceBuffer::zeros(&stream, bytes)
        }
        outcome => outcome,
    };
    let (input, output) = (buffer()?, buffer()?);
    Ok(Member {
        input,
        output,
        stream,
        emulated: emulator::serves(comm.device().runtime()),
        comm: comm.into(),
    })
}

/// Registers the buffers as -R says. With -p, each thread does so for its own.
pub fn register(members: &mut [Member], args: &Args) -> Result<()> {
    match args.parallel_init {
        0 => Ok(register_together(members, args)?),
        _ => worker::on_threads(members, args, |worker| {
            register_together(worker.members, args)
        })
        .map(drop),
    }
}

fn register_together(members: &mut [Member], args: &Args) -> nccl::Result<()> {
    if args.local_register == 1 {
        for member in members.iter_mut() {
            member.comm.register(&mut member.input)?;
            member.comm.register(&mut member.output)?;
        }
    } else if args.local_register == 2 {
        // SAFETY: all ranks register buffers of one size in one order, and use them at equal
        // offsets. The windows are only ever accessed by collectives that every rank takes part in.
        unsafe {
            let inputs = members
                .iter_mut()
                .map(|member| (&*member.comm, &mut member.input));
            nccl::register_windows(inputs, WindowFlags::SYMMETRIC)?;
            let outputs = members
                .iter_mut()
                .map(|member| (&*member.comm, &mut member.output));
            nccl::register_windows(outputs, WindowFlags::SYMMETRIC)?;
        }
    }
    Ok(())
}

/// The best of a few copies within `device`, in GB/s, and their size, which is beyond its caches.
pub fn copy_bandwidth(device: &Device, room: u64) -> nccl::Result<(f64, u64)> {
    let (wanted, copies) = if emulator::serves(device.runtime()) {
        (64 << 20, 1)
    } else {
        (256 << 20, 8)
    };
    let (stream, bytes) = (Stream::new(device)?, room.clamp(1, wanted));
    let mut both = DeviceBuffer::<u8>::zeros(&stream, 2 * bytes as usize)?;
    let (source, mut target) = both.view_mut().split_at(bytes as usize);
    let mut best = f64::MAX;
    for _ in 0..4 {
        stream.synchronize()?;
        let started = Instant::now();
        (0..copies).try_for_each(|_| target.copy_from(&source))?;
        stream.synchronize()?;
        best = best.min(started.elapsed().as_secs_f64() / f64::from(copies));
    }
    Ok((bytes as f64 / 1e9 / best, bytes))
}
