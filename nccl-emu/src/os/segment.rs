use std::any::Any;
use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex, Weak};

use super::imp::Mapping;
use crate::sync::lock;

/// Where to find a segment, for as long as the process that made it keeps it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Address {
    pub pid: u32,
    pub fd: u32,
    /// Random, and part of the segment's name, so a recycled pid or descriptor never matches.
    pub token: u64,
}

impl Address {
    /// The pid and the descriptor as one word, whose top bit is clear.
    pub fn place(self) -> u64 {
        u64::from(self.fd) << 32 | u64::from(self.pid)
    }

    pub fn at(place: u64, token: u64) -> Address {
        Address {
            pid: place as u32,
            fd: (place >> 32) as u32,
            token,
        }
    }
}

pub(crate) fn random() -> io::Result<u64> {
    getrandom::u64().map_err(|error| io::Error::other(error.to_string()))
}

/// Memory that starts zeroed and that peers can open. A process maps each segment once.
pub(crate) struct Segment {
    mapping: Mapping,
    address: Address,
    attached: Mutex<Vec<Arc<dyn Any + Send + Sync>>>,
}

struct Entry {
    segment: Weak<Segment>,
    range: Range<usize>,
}

static MAPPED: Mutex<BTreeMap<u64, Entry>> = Mutex::new(BTreeMap::new());

impl Segment {
    pub fn create(token: u64, len: usize) -> io::Result<Arc<Segment>> {
        let (mapping, fd) = Mapping::create(token, len)?;
        let address = Address {
            pid: std::process::id(),
            fd,
            token,
        };
        Ok(Segment::register(&mut lock(&MAPPED), mapping, address))
    }

    pub fn open(address: Address) -> io::Result<Arc<Segment>> {
        let mut mapped = lock(&MAPPED);
        match mapped
            .get(&address.token)
            .and_then(|entry| entry.segment.upgrade())
        {
            Some(segment) => Ok(segment),
            None => Ok(Segment::register(
                &mut mapped,
                Mapping::open(address)?,
                address,
            )),
        }
    }

    fn register(
        mapped: &mut BTreeMap<u64, Entry>,
        mapping: Mapping,
        address: Address,
    ) -> Arc<Self> {
        let range = mapping.base.addr()..mapping.base.addr() + mapping.len;
        let segment = Arc::new(Segment {
            mapping,
            address,
            attached: Mutex::default(),
        });
        mapped.insert(
            address.token,
            Entry {
                segment: Arc::downgrade(&segment),
                range,
            },
        );
        segment
    }

    /// Whether any segment of this process holds this address.
    pub fn any_contains(address: usize) -> bool {
        lock(&MAPPED)
            .values()
            .any(|entry| entry.range.contains(&address))
    }

    pub fn address(&self) -> Address {
        self.address
    }

    /// Aligned to [`ALIGNMENT`](super::ALIGNMENT).
    pub fn base(&self) -> *mut u8 {
        self.mapping.base
    }

    pub fn len(&self) -> usize {
        self.mapping.len
    }

    /// Keeps `value` alive for as long as anyone in this process has the segment.
    pub fn attach(&self, value: Arc<dyn Any + Send + Sync>) {
        lock(&self.attached).push(value);
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        let mut mapped = lock(&MAPPED);
        // The entry may belong to a newer mapping of the same segment.
        if mapped
            .get(&self.address.token)
            .is_some_and(|entry| entry.segment.strong_count() == 0)
        {
            mapped.remove(&self.address.token);
        }
    }
}
