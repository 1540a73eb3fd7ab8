//! Each call as requests and replies, with the detours that PyTorch's servers need.

use std::time::Instant;

use nccl::Result;

use super::link::{Link, garbled, left};
use crate::store::wire::{self, Blobs, MAX_FRAME, Request};

/// The most bytes in the values of one reply.
const MAX_REPLY: usize = 1 << 30;

impl Link {
    pub fn set(&mut self, key: &[u8], value: &[u8]) -> Result<()> {
        self.send(&[Request::Set(key, value), Request::CountKeys])?;
        self.acknowledged()
    }

    pub fn append(&mut self, key: &[u8], value: &[u8]) -> Result<()> {
        self.send(&[Request::Append(key, value), Request::CountKeys])?;
        self.acknowledged()
    }

    pub fn add(&mut self, key: &[u8], amount: i64) -> Result<i64> {
        if self.is_pytorch() {
            self.send(&[Request::Add(key, amount)])?;
            return self.array().map(i64::from_le_bytes);
        }
        // Any eight bytes are a sum, so only the count after it can reveal a refusal.
        self.send(&[Request::Add(key, amount), Request::CountKeys])?;
        let sum = i64::from_le_bytes(self.array()?);
        self.acknowledged().map(|()| sum)
    }

    pub fn delete(&mut self, key: &[u8]) -> Result<bool> {
        self.send(&[Request::Delete(key)])?;
        Ok(self.count(1)? == 1)
    }

    pub fn compare_set(&mut self, key: &[u8], expected: &[u8], new: &[u8]) -> Result<Vec<u8>> {
        let request = Request::CompareSet(key, expected, new);
        if !self.is_pytorch() {
            self.send(&[request])?;
            return self.blob(MAX_FRAME);
        }
        if expected.is_empty() {
            // PyTorch's older server wakes nobody when this creates the key, but does on an append.
            self.send(&[request, Request::Append(key, b""), Request::CountKeys])?;
            let value = self.blob(MAX_FRAME)?;
            return self.acknowledged().map(|()| value);
        }
        // For a missing key PyTorch answers with the expected value as if it were stored, and wakes
        // the key's waiters. So ask first, and recognise the echo if the key was deleted since.
        if !self.check(Blobs(&list_of(key)))? {
            return Ok(Vec::new());
        }
        self.send(&[request])?;
        let value = self.blob(MAX_FRAME)?;
        Ok(if value == expected && value != new {
            Vec::new()
        } else {
            value
        })
    }

    pub fn try_get(&mut self, key: &[u8]) -> Result<Option<Vec<u8>>> {
        let list = list_of(key);
        let keys = Blobs(&list);
        let values = if !self.is_pytorch() {
            self.send(&[Request::Fetch(keys), Request::CancelWait])?;
            self.cancelled(|link| link.values(keys))?
        } else if self.check(keys)? {
            self.get_existing(keys)?
        } else {
            None
        };
        Ok(values.and_then(|mut values| values.pop()))
    }

    /// Whether the keys exist by `until`.
    pub fn wait(&mut self, keys: Blobs, until: Instant) -> Result<bool> {
        while self
            .block(Request::Wait(keys), until, |_| Ok(()))?
            .is_some()
        {
            // Another client's failed compare-and-set makes PyTorch end a wait for a missing key.
            if !self.is_pytorch() || self.check(keys)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// The values of the keys, if they exist by `until`.
    pub fn fetch(&mut self, keys: Blobs, until: Instant) -> Result<Option<Vec<Vec<u8>>>> {
        if !self.is_pytorch() {
            return self.block(Request::Fetch(keys), until, |link| link.values(keys));
        }
        while self
            .block(Request::Wait(keys), until, |_| Ok(()))?
            .is_some()
        {
            let values = self.get_existing(keys)?;
            if values.is_some() || left(until).is_none() {
                return Ok(values);
            }
        }
        Ok(None)
    }

    /// Sends a request that waits, and cancels it at `until`. `rest` reads what follows `READY`.
    fn block<T>(
        &mut self,
        request: Request,
        until: Instant,
        rest: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<Option<T>> {
        self.send(&[request])?;
        if !self.answers_by(until)? {
            self.send(&[Request::CancelWait])?;
            return self.cancelled(rest);
        }
        if self.ready()? {
            rest(self).map(Some)
        } else {
            Err(garbled())
        }
    }

    /// Reads the answer to a cancellation, and before it that of a wait which had already ended.
    fn cancelled<T>(&mut self, rest: impl FnOnce(&mut Self) -> Result<T>) -> Result<Option<T>> {
        if !self.ready()? {
            return Ok(None);
        }
        let result = rest(self)?;
        if self.ready()? {
            Err(garbled())
        } else {
            Ok(Some(result))
        }
    }

    /// Reads keys that existed a moment ago. PyTorch gives an empty value for one that does not.
    fn get_existing(&mut self, keys: Blobs) -> Result<Option<Vec<Vec<u8>>>> {
        self.send(&[Request::MultiGet(keys)])?;
        let values = self.values(keys)?;
        if !values.iter().any(Vec::is_empty) {
            return Ok(Some(values));
        }
        if !self.check(keys)? {
            return Ok(None);
        }
        // The key may have been set between the two requests.
        self.send(&[Request::MultiGet(keys)])?;
        self.values(keys).map(Some)
    }

    fn values(&mut self, keys: Blobs) -> Result<Vec<Vec<u8>>> {
        let mut room = MAX_REPLY;
        keys.map(|_| {
            self.blob(room.min(MAX_FRAME))
                .inspect(|value| room -= value.len())
        })
        .collect()
    }

    fn check(&mut self, keys: Blobs) -> Result<bool> {
        self.send(&[Request::Check(keys)])?;
        self.ready()
    }

    /// Reads the answer to a `CountKeys`, which follows each request that has none of its own.
    fn acknowledged(&mut self) -> Result<()> {
        self.count(isize::MAX as usize).map(drop)
    }

    fn is_pytorch(&self) -> bool {
        self.instance.is_none()
    }
}

fn list_of(key: &[u8]) -> Vec<u8> {
    let mut list = Vec::new();
    wire::put_blob(&mut list, &[key]);
    list
}
