//! The settings that a client and a server are made with.

use std::time::Duration;

use super::auth::Secret;

/// Settings for a [`Store`](crate::Store) or a [`StoreServer`](crate::StoreServer).
///
/// The default is a timeout of 300 s and the secret in `NCCL_RS_SECRET`, if there is one.
#[derive(Clone, Debug)]
#[must_use]
pub struct StoreConfig {
    pub(crate) timeout: Duration,
    pub(crate) secret: Option<Secret>,
}

impl Default for StoreConfig {
    fn default() -> Self {
        let secret = std::env::var_os("NCCL_RS_SECRET");
        Self {
            timeout: Duration::from_secs(300),
            secret: secret.and_then(|text| Secret::new(text.as_encoded_bytes())),
        }
    }
}

impl StoreConfig {
    /// How long a client may take to connect, and then for each call. `Duration::MAX` is no limit.
    /// A server ignores it.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// The secret that client and server prove to each other. White space around it is ignored,
    /// and an empty one is none. PyTorch has no secret, so talking to it takes `None`.
    pub fn secret(mut self, secret: Option<&str>) -> Self {
        self.secret = secret.and_then(|text| Secret::new(text.as_bytes()));
        self
    }

    pub(crate) fn has_secret(&self) -> bool {
        self.secret.is_some()
    }
}
