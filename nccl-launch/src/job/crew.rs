//! The ranks of a job as one process sees them, and how they agree on something.

use std::panic::Location;
use std::sync::{Arc, Mutex};

use nccl::{Error, Result};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::leave::Presence;
use super::membership::{Membership, Who};
use super::news::News;
use super::record::{Fault, Record, Text, decode, encode};
use super::round::{Channel, Patience};
use super::session::Session;
use super::settings::Settings;
use super::{invalid, join, lock, ranks, remote};
use crate::launcher::{self, Meeting, Placement};
use crate::random::fresh_token;
use crate::store::{Store, StoreConfig};

/// The part of a run's store that is the user's.
const USER_PREFIX: &str = "user";

pub(super) struct Crew {
    pub company: Company,
    pub membership: Arc<Membership>,
    pub host: Text,
    pub settings: Settings,
    channel: Mutex<Channel>,
}

pub(super) enum Company {
    /// A job of one meets nobody until it is asked for its store.
    Alone {
        placement: Box<Placement>,
        meeting: Mutex<Option<Box<(Store, Meeting)>>>,
    },
    Others(Presence),
}

/// One rank's call. All kinds share one sequence of rounds, so that a mix-up is found.
#[derive(Serialize, Deserialize)]
struct Call {
    name: Text,
    site: Text,
    body: Result<ByteBuf, Fault>,
}

impl Crew {
    pub fn new(
        company: Company,
        membership: Arc<Membership>,
        host: Text,
        settings: Settings,
    ) -> Self {
        Self {
            company,
            channel: channel_of(&membership),
            membership,
            host,
            settings,
        }
    }

    pub fn session(&self) -> Option<&Arc<Session>> {
        match &self.company {
            Company::Alone { .. } => None,
            Company::Others(presence) => Some(&presence.0),
        }
    }

    pub fn user_store(&self) -> Result<Store> {
        let timeout = self.settings.timeout;
        let of_run = match &self.company {
            Company::Others(presence) => presence.0.store.clone(),
            Company::Alone { placement, meeting } => match &mut *lock(meeting) {
                Some(met) => met.0.clone(),
                unmet => {
                    let meeting =
                        launcher::meet(placement, &StoreConfig::default().timeout(timeout))?;
                    let store = join::of_run(&meeting.store, fresh_token()?);
                    unmet.insert(Box::new((store, meeting))).0.clone()
                }
            },
        };
        Ok(of_run.with_prefix(USER_PREFIX).with_timeout(timeout))
    }

    pub fn adopt(&mut self, membership: Membership) {
        self.channel = channel_of(&membership);
        self.membership = Arc::new(membership);
        if let Some(session) = self.session() {
            *lock(&session.membership) = self.membership.clone();
        }
    }

    /// Whether the last call that failed here may have succeeded on the other ranks.
    pub fn is_in_doubt(&self) -> bool {
        lock(&self.channel).in_doubt
    }

    /// Fails once a member is lost or a step has failed.
    pub fn check(&self) -> Result<()> {
        match self.session() {
            Some(session) => session.check(&self.membership),
            None => self.membership.check_steps(),
        }
    }

    /// This rank, as others should name it.
    pub fn name(&self) -> String {
        let launched = self.membership.members[self.membership.rank];
        self.membership.name(&Who {
            launched,
            host: self.host.clone(),
        })
    }

    /// Ends this membership, so that no rank goes on waiting in it.
    pub fn fail_step(&self, cause: &Error) {
        if self.check().is_err() {
            return;
        }
        // A refusal would leave a communicator looking usable.
        let cause = if cause.is_fatal() {
            cause.clone()
        } else {
            remote(cause)
        };
        let _ = self.membership.failed_step.set(cause.clone());
        if let Some(session) = self.session() {
            let news = News::StepFailed {
                generation: self.membership.generation,
                fault: cause.into(),
            };
            // Without the store, the others fail at their next call to it.
            let _ = session.post(&session.hasty_store(), news);
            session.fail_comms();
        }
    }

    /// Fails the next round on every rank. Returns the reason that all get.
    pub fn veto(&self, reason: Error) -> Error {
        let reason = self.check().err().unwrap_or(reason);
        let Some(session) = self.session() else {
            return reason;
        };
        if session.is_forked() {
            return reason;
        }
        lock(&self.channel).veto(&self.patience(session, &|| Ok(None)), reason)
    }

    fn patience<'a>(
        &'a self,
        session: &'a Session,
        obstacle: &'a dyn Fn() -> Result<Option<Error>>,
    ) -> Patience<'a> {
        Patience {
            session,
            membership: &self.membership,
            timeout: self.settings.timeout,
            obstacle,
        }
    }

    /// Gives every rank what `decide` makes of all ranks' values, or else the same error.
    #[track_caller]
    pub fn agree<T: Record, R: Record>(
        &self,
        name: &str,
        own: Result<T>,
        decide: impl FnOnce(Vec<T>) -> Result<R>,
    ) -> Result<R> {
        let site = site();
        let agreed = self.agree_at(name, &site, own, decide);
        agreed.map_err(|error| error.during(format!("{name} at {site}")))
    }

    pub fn agree_at<T: Record, R: Record>(
        &self,
        name: &str,
        site: &str,
        own: Result<T>,
        decide: impl FnOnce(Vec<T>) -> Result<R>,
    ) -> Result<R> {
        let Some(session) = self.session() else {
            self.check()?;
            return decide(vec![own?]);
        };
        if let Err(failure) = session.check(&self.membership) {
            return Err(self.veto(failure));
        }
        let own = own.map_err(|error| error.during(self.name()));
        let call = Call {
            name: Text::of(name),
            site: Text::of(site),
            body: own.map(|value| encode(&value).into()).map_err(Fault::from),
        };
        let decide = |calls: Vec<Call>| {
            check_alike(&calls)?;
            decide(
                calls
                    .into_iter()
                    .map(|call| decode(&call.body?))
                    .collect::<Result<_>>()?,
            )
        };
        let departure = || session.departure(&self.membership);
        let (patience, mut channel) = (self.patience(session, &departure), lock(&self.channel));
        channel.arrive(&patience, call, decide)?;
        channel.finish(&patience)
    }
}

fn channel_of(membership: &Membership) -> Mutex<Channel> {
    Mutex::new(Channel::new(
        membership.key("round"),
        membership.rank,
        membership.members.len(),
    ))
}

/// Where the user's program made the call.
#[track_caller]
pub(super) fn site() -> String {
    let caller = Location::caller();
    format!("{}:{}", caller.file(), caller.line())
}

fn check_alike(calls: &[Call]) -> Result<()> {
    if calls.iter().all(|call| call.name == calls[0].name) {
        return Ok(());
    }
    let groups = ranks::groups(
        calls
            .iter()
            .map(|call| (&call.name, &call.site))
            .enumerate(),
    );
    Err(invalid(ranks::list(groups.iter().map(
        |(who, (name, site))| {
            format!(
                "{} {} at {name} ({site})",
                ranks::name(who),
                ranks::number(who, "is", "are")
            )
        },
    ))))
}
