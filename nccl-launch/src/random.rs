//! Values that cannot be guessed, from the operating system.

use nccl::Result;

use crate::error::unavailable;

pub(crate) fn bytes<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes)
        .map_err(|error| unavailable(format!("the system gives no random numbers: {error}")))?;
    Ok(bytes)
}

/// A number that no other run has.
pub(crate) fn fresh_token() -> Result<u128> {
    bytes().map(u128::from_le_bytes)
}

/// 128 random bits, in hexadecimal.
///
/// # Errors
///
/// `Unavailable` if the system has no source of them.
pub fn fresh_secret() -> Result<String> {
    Ok(format!("{:032x}", fresh_token()?))
}
