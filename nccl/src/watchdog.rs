//! The thread that keeps deadlines while nobody waits, and wakes futures.

use std::mem;
use std::sync::{Arc, PoisonError, Weak};
use std::time::{Duration, Instant};

use crate::Result;
use crate::comm::Core;
use crate::native::spawn;
use crate::stream::Waiting;
use crate::sync::{Condvar, Mutex, lock};

/// How often each communicator is looked at. A clock that the watchdog keeps starts up to one tick
/// late and fires up to one tick late.
const TICK: Duration = Duration::from_millis(100);

/// One per runtime. Its thread runs only while there is a communicator or a future to watch.
#[derive(Default)]
pub(crate) struct Watchdog {
    duties: Mutex<Duties>,
    new_future: Condvar,
}

#[derive(Default)]
struct Duties {
    running: bool,
    comms: Vec<Weak<Core>>,
    /// Futures that the thread has yet to pick up.
    futures: Vec<Weak<Waiting>>,
}

impl Watchdog {
    pub fn watch(self: &Arc<Self>, core: &Arc<Core>) -> Result<()> {
        self.assign(|duties| duties.comms.push(Arc::downgrade(core)))
    }

    pub fn wake_when_done(self: &Arc<Self>, waiting: &Arc<Waiting>) -> Result<()> {
        self.assign(|duties| duties.futures.push(Arc::downgrade(waiting)))?;
        self.new_future.notify_one();
        Ok(())
    }

    /// The runtime's communicators, but for those that ended more than a tick ago.
    pub fn communicators(&self) -> Vec<Arc<Core>> {
        lock(&self.duties)
            .comms
            .iter()
            .filter_map(Weak::upgrade)
            .collect()
    }

    fn assign(self: &Arc<Self>, add: impl FnOnce(&mut Duties)) -> Result<()> {
        let mut duties = lock(&self.duties);
        if !duties.running {
            let watchdog = self.clone();
            spawn("nccl-watchdog", move || watchdog.run())?;
            duties.running = true;
        }
        add(&mut duties);
        Ok(())
    }

    fn run(&self) {
        let mut futures: Vec<Weak<Waiting>> = Vec::new();
        let mut last_tick = Instant::now();
        loop {
            let ticked = last_tick.elapsed() >= TICK;
            if ticked {
                last_tick = Instant::now();
                self.tick();
            }
            let mut pause = TICK.saturating_sub(last_tick.elapsed());
            futures.retain(|future| {
                let again = future.upgrade().and_then(|future| future.poll());
                again.inspect(|&again| pause = pause.min(again)).is_some()
            });

            let mut duties = lock(&self.duties);
            if duties.futures.is_empty() {
                if ticked && futures.is_empty() && duties.comms.is_empty() {
                    duties.running = false;
                    return;
                }
                duties = self
                    .new_future
                    .wait_timeout(duties, pause)
                    .unwrap_or_else(PoisonError::into_inner)
                    .0;
            }
            futures.extend(mem::take(&mut duties.futures));
        }
    }

    fn tick(&self) {
        let comms = self.communicators();
        let ended: Vec<_> = comms
            .iter()
            .filter(|core| !core.patrol())
            .map(Arc::as_ptr)
            .collect();
        lock(&self.duties)
            .comms
            .retain(|core| core.strong_count() > 0 && !ended.contains(&core.as_ptr()));
    }
}
