//! Small values that ranks exchange outside a step. Every call is collective and waits.

use nccl::{Communicator, DeviceBuffer, Error, ErrorKind, ReduceOp, Result, Stream};

/// The kinds of error that another rank repeats as they are. The rest become `Remote` there.
const LOCAL_KINDS: [ErrorKind; 4] = [
    ErrorKind::InvalidArgument,
    ErrorKind::OutOfMemory,
    ErrorKind::Unsupported,
    ErrorKind::Unavailable,
];

#[derive(Clone, Copy)]
pub(crate) struct Ranks<'a> {
    pub comm: &'a Communicator,
    pub stream: &'a Stream,
}

impl Ranks<'_> {
    pub fn reduce(self, value: u64, reduction: ReduceOp) -> Result<u64> {
        let mut cell = DeviceBuffer::from_slice(self.stream, &[value])?;
        self.comm
            .all_reduce_in_place(&mut cell, reduction)
            .enqueue()?;
        Ok(cell.to_vec()?[0])
    }

    /// The `bytes` of `root`.
    pub fn broadcast(self, bytes: &[u8], root: usize) -> Result<Vec<u8>> {
        let own = if self.comm.rank() == root { bytes } else { &[] };
        let len = self.reduce(own.len() as u64, ReduceOp::Max)?;
        let mut buffer = DeviceBuffer::zeros(self.stream, len as usize)?;
        buffer.view_mut().slice(..own.len()).copy_from_host(own)?;
        self.comm.broadcast_in_place(&mut buffer, root).enqueue()?;
        buffer.to_vec()
    }

    /// Succeeds on all ranks or on none. A rank that has no error of its own gets that of the
    /// lowest rank that has, so that none goes on to wait for another.
    pub fn agree<T>(self, outcome: Result<T>) -> Result<T> {
        let shared = self.first_error(outcome.as_ref().err());
        let value = outcome?;
        shared?.map_or(Ok(value), Err)
    }

    fn first_error(self, own: Option<&Error>) -> Result<Option<Error>> {
        let vote = own.map_or(u64::MAX, |_| self.comm.rank() as u64);
        let rank = self.reduce(vote, ReduceOp::Min)?;
        if rank == u64::MAX {
            return Ok(None);
        }
        let encode = |error: &Error| {
            let kind = LOCAL_KINDS.iter().position(|&kind| kind == error.kind());
            let mut bytes = vec![kind.unwrap_or(LOCAL_KINDS.len()) as u8];
            bytes.extend(error.to_string().bytes());
            bytes
        };
        let bytes = self.broadcast(&own.map(encode).unwrap_or_default(), rank as usize)?;
        let (kind, text) = bytes.split_first().unwrap_or((&u8::MAX, &[]));
        let kind = LOCAL_KINDS.get(usize::from(*kind));
        Ok(Some(Error::new(
            kind.copied().unwrap_or(ErrorKind::Remote),
            format!("on rank {rank}: {}", String::from_utf8_lossy(text)),
        )))
    }
}
