//! Leaving the job: on drop, during a panic, or when the process exits without dropping anything.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::sync::{Arc, Mutex, Once, Weak};
use std::time::{Duration, Instant};
use std::{mem, process, thread};

use nccl::{Error, Result};

use super::membership::{Membership, Who};
use super::news::{How, Loss, News};
use super::record::Records;
use super::session::Session;
use super::supervisor::Watched;
use super::{GRACE, lock, remote};
use crate::store::Store;

/// Counts the ranks that have left and need the store no more.
const GONE: &str = "gone";

pub(super) fn left_key(launched: usize) -> String {
    format!("left/{launched}")
}

/// The `Job`'s share in its session.
pub(super) struct Presence(pub Arc<Session>);

impl Presence {
    pub fn new(session: Arc<Session>) -> Self {
        static HOOK: Once = Once::new();
        HOOK.call_once(hook_exit);
        let mut sessions = lock(&SESSIONS);
        sessions.retain(|session| session.strong_count() > 0);
        sessions.push(Arc::downgrade(&session));
        OWNER.store(process::id(), SeqCst);
        Self(session)
    }
}

impl Drop for Presence {
    fn drop(&mut self) {
        if thread::panicking() {
            self.0.leave(Some(How::Panicked), None);
        }
        self.0.release(None);
    }
}

impl Session {
    /// Gives up one share, and leaves with the last. `closing` is the communicator that had it.
    pub fn release(&self, closing: Option<Arc<Watched>>) {
        if self.users.fetch_sub(1, SeqCst) == 1 {
            self.leave(thread::panicking().then_some(How::Panicked), closing);
        }
    }

    /// An error if a member has left, for a rank that needs them all.
    pub fn departure(&self, membership: &Membership) -> Result<Option<Error>> {
        let first: Option<Who> = self.store.peek(&membership.key("left"))?;
        Ok(first.map(|who| {
            let prelude = self.known().prelude(membership);
            remote(format!(
                "{} has left the job{prelude}",
                membership.name(&who)
            ))
        }))
    }

    fn leave(&self, failure: Option<How>, closing: Option<Arc<Watched>>) {
        if self.is_forked() || self.leaving.swap(true, SeqCst) {
            return;
        }
        let membership = lock(&self.membership).clone();
        let failed = self.check(&membership).is_err();
        let mut comms = mem::take(&mut *lock(&self.comms));
        comms.iter().for_each(|comm| self.sign_off(comm));
        match failure {
            // After a failure every rank ends badly, and that is no news.
            Some(how) if !failed => self.report(Loss {
                who: self.me.clone(),
                how,
            }),
            _ if self.is_out() || !self.has_store() => {}
            // Without the store, the goodbye alone must do.
            _ => drop(self.announce(&self.hasty_store(), &membership)),
        }
        self.leave_ring();
        let server = lock(&self.server).take();
        if server.is_some() {
            comms.extend(closing);
            self.linger(&membership, &comms);
        }
        self.left.store(true, SeqCst);
    }

    fn announce(&self, store: &Store, membership: &Membership) -> Result<()> {
        store.put(&left_key(self.me.launched), &())?;
        store.claim(&membership.key("left"), &self.me)?;
        if lock(&self.server).is_some() {
            self.post(store, News::HostLeft)?;
        }
        store.add(GONE, 1).map(drop)
    }

    /// Keeps the store up while others may still need it. NCCL has not freed the `open`
    /// communicators yet, so a rank that closes one waits for this one, and cannot be waited for.
    fn linger(&self, membership: &Membership, open: &[Arc<Watched>]) {
        let (store, started) = (self.hasty_store(), Instant::now());
        while let Ok(gone) = store.add(GONE, 0) {
            let lost = self.known().losses().count();
            let is_awaited = || open.iter().any(|comm| comm.is_closed_by_a_peer(&store));
            let limit = match self.check(membership) {
                Ok(()) if !is_awaited() => self.settings.linger,
                _ => Duration::ZERO,
            };
            let remaining = (self.launched.saturating_sub(lost) as i64).saturating_sub(gone);
            if remaining <= 0 || started.elapsed() >= limit.max(GRACE / 2) {
                break;
            }
            thread::sleep((started.elapsed() / 8).clamp(Duration::from_millis(1), GRACE / 20));
        }
    }
}

static SESSIONS: Mutex<Vec<Weak<Session>>> = Mutex::new(Vec::new());
/// The process that `SESSIONS` belongs to. In a forked child its lock may be held by nobody.
static OWNER: AtomicU32 = AtomicU32::new(0);

fn on_exit_with(status: i32) {
    if OWNER.load(SeqCst) != process::id() {
        return;
    }
    let sessions = mem::take(&mut *lock(&SESSIONS));
    // This thread's thread-locals are gone by now. Sessions of one process may wait for each other.
    let start = |session: Arc<Session>| {
        let leave = move || session.leave((status != 0).then_some(How::Exited(status)), None);
        thread::Builder::new().spawn(leave).ok()
    };
    let leaving: Vec<_> = sessions
        .iter()
        .filter_map(Weak::upgrade)
        .filter_map(start)
        .collect();
    leaving.into_iter().for_each(|thread| drop(thread.join()));
}

#[cfg(all(target_os = "linux", target_env = "gnu"))]
fn hook_exit() {
    use std::ffi::{c_int, c_void};
    unsafe extern "C" {
        fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
    }
    extern "C" fn handler(status: c_int, _: *mut c_void) {
        on_exit_with(status);
    }
    // SAFETY: this is glibc's signature, and the handler does not use its argument.
    unsafe { on_exit(handler, std::ptr::null_mut()) };
}

/// Only glibc tells a handler the status, so here any `exit` counts as finishing.
#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
fn hook_exit() {
    unsafe extern "C" {
        safe fn atexit(handler: extern "C" fn()) -> std::ffi::c_int;
    }
    extern "C" fn handler() {
        on_exit_with(0);
    }
    atexit(handler);
}
