//! The kinds of error that this crate makes.

use std::fmt::Display;

use nccl::{Error, ErrorKind};

pub(crate) fn invalid(message: impl Display) -> Error {
    Error::new(ErrorKind::InvalidArgument, message)
}

pub(crate) fn remote(message: impl Display) -> Error {
    Error::new(ErrorKind::Remote, message)
}

pub(crate) fn timeout(message: impl Display) -> Error {
    Error::new(ErrorKind::Timeout, message)
}

pub(crate) fn unavailable(message: impl Display) -> Error {
    Error::new(ErrorKind::Unavailable, message)
}
