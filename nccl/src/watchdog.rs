//! The threads that keep deadlines while nobody waits, query CUDA's events, ask supervisors, and wake
//! futures. All but the first call code that may block, so each duty has a thread of its own.

use std::sync::{Arc, PoisonError, Weak};
use std::time::{Duration, Instant};

use crate::Result;
use crate::comm::{AbandonedInits, Core, Families};
use crate::native::spawn;
use crate::stream::Waiting;
use crate::sync::{Condvar, Mutex, lock};

/// How often each communicator is looked at. A clock that the watchdog keeps starts up to one tick
/// late and fires up to one tick late.
const TICK: Duration = Duration::from_millis(100);

/// One per runtime. It also has what the runtime's communicators share.
pub(crate) struct Watchdog {
    pub families: Families,
    pub abandoned_inits: AbandonedInits,
    /// Each abort that is joining the thread of a non-blocking call holds a clone.
    pub joining: Arc<()>,
    clocks: Arc<Duty<Core>>,
    events: Arc<Duty<Core>>,
    supervisors: Arc<Duty<Core>>,
    futures: Arc<Duty<Waiting>>,
}

impl Default for Watchdog {
    fn default() -> Self {
        Self {
            families: Families::default(),
            abandoned_inits: AbandonedInits::default(),
            joining: Arc::default(),
            clocks: Duty::new("nccl-watchdog", |core| {
                core.keep_deadlines().then_some(TICK)
            }),
            events: Duty::new("nccl-events", |core| core.patrol().then_some(TICK)),
            supervisors: Duty::new("nccl-supervise", |core| core.supervise().then_some(TICK)),
            futures: Duty::new("nccl-wake", |waiting| waiting.poll()),
        }
    }
}

impl Watchdog {
    pub fn watch(&self, core: &Arc<Core>) -> Result<()> {
        if core.config.supervisor.is_some() {
            self.supervisors.add(core)?;
        }
        self.events.add(core)?;
        self.clocks.add(core)
    }

    /// How long the present round of querying events has taken.
    pub fn waiting_for_cuda(&self) -> Duration {
        let began = lock(&self.events.state).round_began;
        began.map_or(Duration::ZERO, |began| began.elapsed())
    }

    pub fn wake_when_done(&self, waiting: &Arc<Waiting>) -> Result<()> {
        self.futures.add(waiting).map(|()| self.futures.hurry())
    }

    /// The runtime's communicators, but for those that ended more than a tick ago.
    pub fn communicators(&self) -> Vec<Arc<Core>> {
        let state = lock(&self.clocks.state);
        state.charges.iter().filter_map(Weak::upgrade).collect()
    }
}

/// A thread that looks after its charges, and runs only while it has any.
struct Duty<T> {
    name: &'static str,
    /// Returns when to look again, if ever.
    look: fn(&Arc<T>) -> Option<Duration>,
    state: Mutex<State<T>>,
    hurried: Condvar,
}

struct State<T> {
    running: bool,
    urgent: bool,
    round_began: Option<Instant>,
    /// Only the thread removes any.
    charges: Vec<Weak<T>>,
}

impl<T: Send + Sync + 'static> Duty<T> {
    fn new(name: &'static str, look: fn(&Arc<T>) -> Option<Duration>) -> Arc<Self> {
        let state = State {
            running: false,
            urgent: false,
            round_began: None,
            charges: Vec::new(),
        };
        Arc::new(Self {
            name,
            look,
            state: Mutex::new(state),
            hurried: Condvar::new(),
        })
    }

    fn add(self: &Arc<Self>, charge: &Arc<T>) -> Result<()> {
        let mut state = lock(&self.state);
        if !state.running {
            let duty = self.clone();
            spawn(self.name, move || duty.run())?;
            state.running = true;
        }
        state.charges.push(Arc::downgrade(charge));
        Ok(())
    }

    /// Has the next round begin at once.
    fn hurry(&self) {
        lock(&self.state).urgent = true;
        self.hurried.notify_one();
    }

    fn run(&self) {
        let mut pause = TICK;
        while let Some(charges) = self.charges_after(pause) {
            let look = |charge: &Weak<T>| (self.look)(&charge.upgrade()?);
            let pauses: Vec<_> = charges.iter().map(look).collect();
            pause = pauses.iter().flatten().copied().min().unwrap_or(TICK);
            let mut goes_on = pauses.iter().map(Option::is_some);
            let mut state = lock(&self.state);
            state.round_began = None;
            state.charges.retain(|_| goes_on.next().unwrap_or(true));
        }
    }

    /// `None` if the thread is to end.
    fn charges_after(&self, pause: Duration) -> Option<Vec<Weak<T>>> {
        let (mut state, _) = (self.hurried)
            .wait_timeout_while(lock(&self.state), pause, |state| !state.urgent)
            .unwrap_or_else(PoisonError::into_inner);
        state.running = std::mem::take(&mut state.urgent) || !state.charges.is_empty();
        state.round_began = state.running.then(Instant::now);
        state.running.then(|| state.charges.clone())
    }
}
