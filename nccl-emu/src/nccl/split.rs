//! Split and shrink. The child's rank 0 makes an id and offers it on the parent's board.

use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use nccl_sys::*;

use super::comm::Comm;
use super::config::Config;
use super::group::{self, Job, pending_is_success};
use super::join::Join;
use super::link::{DEAD, Link, Stop};
use super::watch::{Look, Watch};
use super::{Failure, Id, Result, init, mix, not_null, put};
use crate::cuda::SendPtr;
use crate::sync::lock;

const SPLITS: u64 = 0;

enum Members {
    Split { color: c_int, key: c_int },
    Survivors(Vec<usize>),
}

pub(crate) unsafe fn split(
    comm: ncclComm_t,
    color: c_int,
    key: c_int,
    out: *mut ncclComm_t,
    config: *mut ncclConfig_t,
) -> Result {
    pending_is_success(group::call(|| {
        Comm::with(comm, |parent| {
            // SAFETY: the C caller's pointers.
            unsafe {
                start(
                    parent,
                    Members::Split { color, key },
                    parent.config.split_share,
                    out,
                    config,
                )
            }
        })
    }))
}

pub(crate) unsafe fn shrink(
    comm: ncclComm_t,
    exclude: *mut c_int,
    count: c_int,
    out: *mut ncclComm_t,
    config: *mut ncclConfig_t,
    flags: c_int,
) -> Result {
    let shrink = |parent: &Arc<Comm>| {
        // As in NCCL, this comes before any check.
        let abort = flags & NCCL_SHRINK_ABORT != 0;
        if abort {
            parent.raise_flag(Stop::Interrupted);
            parent.wait_for_kernels();
            parent.lower_flag();
        }
        not_null(exclude, "excludeRanksList")?;
        if count < 1 {
            return Err(Failure::argument("the list of ranks to exclude is empty"));
        }
        // SAFETY: the C caller's list, which NCCL too sorts in place.
        let exclude = unsafe { std::slice::from_raw_parts_mut(exclude, count as usize) };
        exclude.sort_unstable();
        let members = Members::Survivors(survivors(parent.ready()?, exclude)?);
        // SAFETY: the C caller's pointers.
        unsafe {
            start(
                parent,
                members,
                parent.config.shrink_share && !abort,
                out,
                config,
            )
        }
    };
    pending_is_success(group::call(|| Comm::with(comm, shrink)))
}

fn survivors(link: &Link, exclude: &[c_int]) -> Result<Vec<usize>> {
    let kept = |rank: &usize| exclude.binary_search(&(*rank as c_int)).is_err();
    let survivors: Vec<usize> = (0..link.size()).filter(kept).collect();
    if !kept(&link.rank) {
        return Err(Failure::argument(format!(
            "rank {} cannot exclude itself",
            link.rank
        )));
    }
    if survivors.len() + exclude.len() != link.size() {
        let last = link.size() - 1;
        return Err(Failure::argument(format!(
            "the ranks to exclude, {exclude:?}, must be distinct and in 0..={last}"
        )));
    }
    Ok(survivors)
}

/// # Safety
/// `config` is null or valid. `out` is null, or valid until the parent's state settles.
unsafe fn start(
    parent: &Arc<Comm>,
    members: Members,
    share: bool,
    out: *mut ncclComm_t,
    config: *const ncclConfig_t,
) -> Result {
    let watch = parent.watch();
    not_null(out, "newcomm")?;
    parent.ready()?;
    // SAFETY: the caller's promise.
    unsafe { put(out, "newcomm", std::ptr::null_mut()) }?;
    // SAFETY: the caller's promise.
    let config = unsafe { Config::of_child(parent, config) }?;
    let share = share && !parent.revoked.load(SeqCst);
    let child = Comm::new(parent.device.clone(), config, share.then_some(parent));
    *lock(&parent.child_flag) = (!share).then(|| child.flag.clone());
    if share {
        (child.family).get_or_init(|| parent.family.get_or_init(Arc::default).clone());
    }
    let wanted = !matches!(
        members,
        Members::Split {
            color: NCCL_SPLIT_NOCOLOR,
            ..
        }
    );
    let (number, tag) = next_tag(parent, &members);
    let (out, splitting) = (SendPtr(out), parent.clone());
    group::add_job(Job::new(parent, move || {
        let Some(link) = splitting.link.get() else {
            return Ok(());
        };
        let result = Birth {
            link,
            watch: &watch,
            tag,
        }
        .run(&child, members, number);
        *lock(&splitting.child_flag) = None;
        if result.is_err() {
            link.slot().abandoned.store(tag, SeqCst);
        }
        // As in NCCL, one that fails leaves a half-built child to be aborted.
        if wanted {
            // SAFETY: the caller's promise.
            unsafe { put(out.get(), "newcomm", child.publish()) }?;
        }
        result
    }))
}

/// How many times these members have been asked for, and a tag that they all work out alike.
/// Each set of survivors counts on its own, as the excluded ranks don't hear of a shrink.
fn next_tag(parent: &Comm, members: &Members) -> (u64, u64) {
    let series = match members {
        Members::Split { .. } => SPLITS,
        Members::Survivors(ranks) => ranks.iter().fold(1, |hash, &rank| mix(hash, rank as u64)),
    };
    let mut children = lock(&parent.children);
    let number = children
        .entry(series)
        .and_modify(|number| *number += 1)
        .or_insert(1);
    (*number, mix(series, *number) | 1)
}

struct Birth<'a> {
    link: &'a Link,
    watch: &'a Watch,
    tag: u64,
}

impl Birth<'_> {
    fn run(&self, child: &Comm, members: Members, number: u64) -> Result {
        self.watch.go_on()?;
        let members = match members {
            Members::Survivors(ranks) => ranks,
            Members::Split { color, key } => self.same_color(number, color, key)?,
        };
        let Some(rank) = members.iter().position(|&rank| rank == self.link.rank) else {
            return Ok(());
        };
        let id = self.agree_on_id(members[0])?;
        let outside_trouble = &|| self.trouble(Look::Thorough, |rank| members.contains(&rank));
        let join = Join {
            device: &child.device,
            rank,
            size: members.len(),
            watch: self.watch,
            outside_trouble,
        };
        init::complete(child, self.watch, join.run(&id)?)
    }

    /// The parent's ranks of this colour, in the child's order.
    fn same_color(&self, number: u64, color: c_int, key: c_int) -> Result<Vec<usize>> {
        let Birth { link, watch, .. } = self;
        let entry = |rank: usize| &link.board.slot(rank).splits[number as usize % 2];
        let posted = |rank| entry(rank)[0].load(SeqCst) >= number;
        let all_posted = || (0..link.size()).all(posted);
        entry(link.rank)[1].store(
            u64::from(color as u32) << 32 | u64::from(key as u32),
            SeqCst,
        );
        entry(link.rank)[0].store(number, SeqCst);
        let bell = &link.board.header().bell;
        if all_posted() {
            bell.ring();
        }
        let missing = |rank| !posted(rank);
        watch.wait_on_sockets(
            bell,
            all_posted,
            |look| self.trouble(look, missing),
            || link.find_gone(missing),
        )?;
        let choice = |rank| entry(rank)[1].load(SeqCst);
        let same =
            |&rank: &usize| color != NCCL_SPLIT_NOCOLOR && (choice(rank) >> 32) as c_int == color;
        let mut members: Vec<usize> = (0..link.size()).filter(same).collect();
        members.sort_by_key(|&rank| choice(rank) as c_int);
        Ok(members)
    }

    /// The leader waits for its members in the child's init, so it can't offer again too soon.
    fn agree_on_id(&self, leader: usize) -> Result<Id> {
        let (slot, bell) = (self.link.board.slot(leader), &self.link.board.header().bell);
        if leader == self.link.rank {
            slot.offer.set(Id::new()?.to_words());
            slot.offer_tag.store(self.tag, SeqCst);
            bell.ring();
        }
        let offered = || slot.offer_tag.load(SeqCst) == self.tag;
        self.watch.wait(bell, offered, |look| {
            self.trouble(look, |rank| rank == leader)
        })?;
        Ok(Id::from_words(slot.offer.get()))
    }

    /// A revoked rank may still split, so only one that is gone or has given up is trouble.
    fn trouble(&self, look: Look, awaited: impl Fn(usize) -> bool) -> Option<Failure> {
        if look == Look::Quick {
            return None;
        }
        let link = self.link;
        link.probe(&awaited);
        (0..link.size())
            .filter(|&rank| awaited(rank))
            .find_map(|rank| {
                let slot = link.board.slot(rank);
                let life = slot.life.load(SeqCst);
                if life == DEAD {
                    return Some(link.death_of(rank));
                }
                let gone = life != 0 || slot.abandoned.load(SeqCst) == self.tag;
                gone.then(|| {
                    Failure::remote(format!(
                        "rank {rank} left without finishing the split or shrink"
                    ))
                })
            })
    }
}
