//! One collective, send or receive, and what the checker asks of its buffers.

use std::fmt;
use std::sync::Arc;

use super::comm::Comm;
use super::link::Link;
use super::registration::Registration;
use super::siblings::LAST_WITH_DIRECT_WRITES;
use super::{Failure, Result, proxy};
use crate::cuda::{Allocation, Device, Origin, SendPtr};
use crate::fault::OpFault;
use crate::reduce::{Operator, Type};
use crate::sync::lock;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    AllReduce,
    Reduce,
    ReduceScatter,
    Broadcast,
    AllGather,
    AlltoAll,
    Gather,
    Scatter,
    Send,
    Recv,
}

impl Kind {
    pub const ALL: [Kind; 10] = {
        use Kind::*;
        [
            AllReduce,
            Reduce,
            ReduceScatter,
            Broadcast,
            AllGather,
            AlltoAll,
            Gather,
            Scatter,
            Send,
            Recv,
        ]
    };

    pub fn is_transfer(self) -> bool {
        matches!(self, Kind::Send | Kind::Recv)
    }

    pub fn reduces(self) -> bool {
        matches!(self, Kind::AllReduce | Kind::Reduce | Kind::ReduceScatter)
    }

    /// How many times `count` elements a rank sends and receives.
    pub fn blocks(self, size: usize, is_root: bool) -> (usize, usize) {
        let root = usize::from(is_root);
        match self {
            Kind::AllReduce => (1, 1),
            Kind::Reduce => (1, root),
            Kind::ReduceScatter => (size, 1),
            Kind::Broadcast => (root, 1),
            Kind::AllGather => (1, size),
            Kind::AlltoAll => (size, size),
            Kind::Gather => (1, root * size),
            Kind::Scatter => (root * size, 1),
            Kind::Send => (1, 0),
            Kind::Recv => (0, 1),
        }
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

#[derive(Clone)]
pub(super) struct Buffer {
    ptr: SendPtr<u8>,
    /// 0 where the rank doesn't use it. Saturated on overflow, which no allocation can hold.
    pub len: usize,
    /// The one that `ptr` was in at the call.
    pub allocation: Option<Arc<Allocation>>,
    pub registration: Option<Arc<Registration>>,
}

impl Buffer {
    pub fn new<T>(ptr: *const T, len: usize) -> Buffer {
        let allocation = if len == 0 {
            None
        } else {
            Allocation::find(ptr.addr())
        };
        Buffer {
            ptr: SendPtr(ptr.cast_mut().cast()),
            len,
            allocation,
            registration: None,
        }
    }

    #[inline]
    pub fn known_to(mut self, comm: &Comm) -> Buffer {
        self.registration = comm.registrations.find(self.ptr(), self.len);
        self
    }

    /// Its registration, if an op has shown that to a peer.
    pub fn shown(&self) -> Option<&Arc<Registration>> {
        let registration = self.registration.as_ref();
        registration.filter(|registration| !lock(&registration.peers).is_empty())
    }

    pub fn is_from_mem_alloc(&self) -> bool {
        (self.allocation.as_ref()).is_some_and(|it| matches!(it.origin, Origin::Mapped))
    }

    /// Valid for `len` bytes once the op has passed its check.
    pub fn ptr(&self) -> *mut u8 {
        self.ptr.get()
    }

    /// Where peers find it in this rank's arena.
    pub fn offset(&self) -> u64 {
        let arena = self
            .allocation
            .as_ref()
            .and_then(|allocation| allocation.device.arena().ok());
        arena.map_or(0, |arena| arena.offset_of(self.ptr()))
    }

    /// The rest of a sentence about the buffer, if something is wrong with it.
    fn flaw(&self, device: &Device, alignment: usize) -> Option<String> {
        let address = self.ptr().addr();
        if self.len == 0 {
            return None;
        }
        let Some(allocation) = self
            .allocation
            .as_ref()
            .filter(|allocation| !allocation.is_freed())
        else {
            return Some("is not in a live allocation".into());
        };
        let (owner, room) = (&allocation.device, allocation.room_from(address));
        if owner.ordinal != device.ordinal {
            let machine = if owner.machine == device.machine {
                ""
            } else {
                " of another machine"
            };
            let (owner, own) = (owner.index(), device.index());
            Some(format!(
                "is on device {owner}{machine}, but the communicator is on device {own}"
            ))
        } else if room < self.len {
            Some(format!(
                "needs {} bytes, but its allocation ends after {room}",
                self.len
            ))
        } else if self.registration.as_ref().is_some_and(|r| !r.is_live()) {
            Some("was deregistered under its op".into())
        } else if !address.is_multiple_of(alignment) {
            Some(format!("is not aligned to its {alignment}-byte elements"))
        } else {
            None
        }
    }

    /// Up to 2.22, NCCL lets ranks of one process use each other's pointers as they are.
    fn closed_pool(
        &self,
        device: &Device,
        link: &Link,
        peers: std::ops::Range<usize>,
    ) -> Option<String> {
        if device.settings.pose.version() > LAST_WITH_DIRECT_WRITES {
            return None;
        }
        let Origin::Pool(access) = &self.allocation.as_ref()?.origin else {
            return None;
        };
        peers.into_iter().find_map(|rank| {
            let index = link.peers[rank]
                .sibling
                .filter(|&index| index != device.index())?;
            (!access.is_granted(index)).then(|| {
                format!(
                    "is from a pool that is closed to device {index}, which rank {rank} is on: \
                     grant access with cudaMemPoolSetAccess"
                )
            })
        })
    }
}

/// A rank's factor for PreMulSum.
#[derive(Clone)]
pub(super) enum Scalar {
    Value(u64),
    /// Read when the kernel runs.
    OnDevice(Buffer),
}

/// Bits of [`Op::manner`].
pub(super) const CAPTURED: u8 = 1;
pub(super) const REGISTERED: u8 = 2;
/// A collective of count 0 launches nothing, so the next one speaks for it.
pub(super) const AFTER_EMPTY: u8 = 4;

/// A capture registers memory from `ncclMemAlloc`, and no other.
pub(super) const CAPTURED_MEM_ALLOC_INPUT: u8 = 8;
pub(super) const CAPTURED_MEM_ALLOC_OUTPUT: u8 = 16;

pub(super) fn manner_name(manner: u8) -> String {
    let call = if manner & CAPTURED == 0 {
        "a plain call"
    } else {
        "a captured call"
    };
    let details = [
        (REGISTERED, " on registered buffers"),
        (CAPTURED_MEM_ALLOC_INPUT, " that reads ncclMemAlloc memory"),
        (
            CAPTURED_MEM_ALLOC_OUTPUT,
            " that writes ncclMemAlloc memory",
        ),
        (AFTER_EMPTY, " after a collective of count 0"),
    ];
    let details = details.iter().filter(|(bit, _)| manner & bit != 0);
    details.fold(call.into(), |name, (_, words)| name + words)
}

#[derive(Clone)]
pub(super) struct Op {
    pub kind: Kind,
    pub count: usize,
    pub ty: Type,
    /// `Sum` where nothing is reduced.
    pub operator: Operator,
    pub scalar: Scalar,
    /// The root, or the peer of a send or receive.
    pub root: usize,
    pub send: Buffer,
    pub recv: Buffer,
    pub fault: Option<OpFault>,
    /// What else NCCL needs all ranks to do alike.
    pub manner: u8,
}

impl Op {
    /// The bytes of `count` elements.
    pub fn block(&self) -> usize {
        self.count.saturating_mul(self.ty.size())
    }

    /// The bits of its manner if it is captured. A buffer that only the root uses has no
    /// counterpart to differ from.
    pub fn captured_manner(&self) -> u8 {
        let (sent, received) = self.kind.blocks(1, false);
        let input = sent > 0 && self.send.is_from_mem_alloc();
        let output = received > 0 && self.recv.is_from_mem_alloc();
        CAPTURED
            | (CAPTURED_MEM_ALLOC_INPUT * u8::from(input))
            | (CAPTURED_MEM_ALLOC_OUTPUT * u8::from(output))
    }

    /// The bytes that cross this rank's link in each direction, unless it involves no other rank.
    pub fn traffic(&self, link: &Link) -> Option<usize> {
        let (block, others) = (self.block(), link.size() - 1);
        if others == 0 || self.kind.is_transfer() && self.root == link.rank {
            return None;
        }
        Some(match self.kind {
            Kind::AllReduce => block.saturating_mul(2 * others) / link.size(),
            Kind::Reduce | Kind::Broadcast | Kind::Send | Kind::Recv => block,
            _ => block.saturating_mul(others),
        })
    }

    /// The ranks that may map its buffers: its peer, or this rank's neighbours in a ring.
    pub fn neighbours(&self, link: &Link) -> impl Iterator<Item = usize> + use<> {
        let (rank, size) = (link.rank, link.size());
        let peers = if self.kind.is_transfer() {
            [self.root; 2]
        } else {
            [(rank + 1) % size, (rank + size - 1) % size]
        };
        peers.into_iter().filter(move |&peer| peer != rank)
    }

    pub fn registrations(&self) -> impl Iterator<Item = &Arc<Registration>> {
        self.send.registration.iter().chain(&self.recv.registration)
    }

    /// Makes its registered buffers known to the peers. NCCL does that for some sizes and
    /// algorithms only, but a caller cannot tell for which.
    #[inline]
    pub fn show_registrations(&self, comm: &Comm, link: &Link) {
        for registration in self.registrations() {
            registration.check_not_stale(comm);
            lock(&registration.peers).extend(self.neighbours(link));
            (self.neighbours(link)).for_each(|peer| proxy::connect(link, peer));
        }
    }

    #[inline]
    pub fn slowed(mut self, comm: &Comm) -> Op {
        let traffic = || self.traffic(comm.link.get()?);
        self.fault = comm.device.faults.slow(self.fault, traffic);
        self
    }

    /// Once this has passed, the op's pointers are safe to use for as long as it lives.
    pub fn check(&self, device: &Device, link: &Link) -> Result {
        let alignment = if self.kind.reduces() {
            self.ty.size()
        } else {
            1
        };
        let peers = if self.kind.is_transfer() {
            self.root..self.root + 1
        } else {
            0..link.size()
        };
        let refuse = |name: &str, buffer: &Buffer, flaw: String| {
            Failure::argument(format!(
                "{} on rank {}: {name} {:p} {flaw}",
                self.kind,
                link.rank,
                buffer.ptr()
            ))
        };
        for (name, buffer) in [("sendbuff", &self.send), ("recvbuff", &self.recv)] {
            let flaw = buffer
                .flaw(device, alignment)
                .or_else(|| buffer.closed_pool(device, link, peers.clone()));
            flaw.map_or(Ok(()), |flaw| Err(refuse(name, buffer, flaw)))?;
        }
        if let Scalar::OnDevice(scalar) = &self.scalar {
            scalar
                .flaw(device, alignment)
                .map_or(Ok(()), |flaw| Err(refuse("scalar", scalar, flaw)))?;
        }
        if self.overlaps_out_of_place(link) {
            return Err(refuse(
                "sendbuff",
                &self.send,
                "overlaps recvbuff, and the op is not in place".into(),
            ));
        }
        Ok(())
    }

    /// For an op that ends early: a peer may still be reading, and the caller is about to free
    /// the buffers.
    pub fn leave_buffers_to_peers(&self, link: &Link) {
        for buffer in [&self.send, &self.recv] {
            if let Some(allocation) = buffer.allocation.clone() {
                link.board.segment.attach(allocation);
            }
        }
    }

    pub fn has_freed_buffer(&self) -> bool {
        [&self.send, &self.recv]
            .iter()
            .flat_map(|buffer| &buffer.allocation)
            .any(|a| a.is_freed())
    }

    fn overlaps_out_of_place(&self, link: &Link) -> bool {
        let (send, recv) = (self.send.ptr().addr(), self.recv.ptr().addr());
        if self.send.len == 0
            || self.recv.len == 0
            || send + self.send.len <= recv
            || recv + self.recv.len <= send
        {
            return false;
        }
        let own = link.rank * self.block();
        match self.kind {
            Kind::AllGather | Kind::Gather => send != recv + own,
            Kind::ReduceScatter | Kind::Scatter => recv != send + own,
            Kind::AlltoAll if link.size() > 1 => true,
            _ => send != recv,
        }
    }

    /// # Safety
    /// The op has passed its check.
    pub unsafe fn scalar(&self) -> u64 {
        match &self.scalar {
            Scalar::Value(value) => *value,
            // SAFETY: the check has found one element there.
            Scalar::OnDevice(buffer) => unsafe { read_scalar(buffer.ptr(), self.ty) },
        }
    }
}

/// # Safety
/// `ptr` is valid for one element of `ty`.
pub(super) unsafe fn read_scalar(ptr: *const u8, ty: Type) -> u64 {
    let mut bytes = [0; 8];
    // SAFETY: the caller's promise; no element has more than 8 bytes.
    unsafe { bytes.as_mut_ptr().copy_from_nonoverlapping(ptr, ty.size()) };
    u64::from_ne_bytes(bytes)
}
