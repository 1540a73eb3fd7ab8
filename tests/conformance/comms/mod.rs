//! Making, changing and asking communicators.
