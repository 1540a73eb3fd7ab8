use std::fmt;

/// Why a [`Machine`](crate::Machine) could not be built, or a fault not injected.
///
/// It displays as one sentence that names the setting or argument at fault.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error(pub(crate) String);

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Error {}
