//! A resident set, mapped into this process.

use std::time::{Duration, Instant};

use futures_util::future::{select_all, try_join_all};

use super::Mapping;
use crate::{Client, Error, FindOptions, Name, Reason, ResidentSet, Result, Tensor};

/// An attach fails with these if the set was replaced, parked or evicted after its look-up.
const SET_HAS_MOVED: [Reason; 3] = [Reason::UnknownHandle, Reason::Evicting, Reason::Evicted];
const ATTEMPTS: usize = 8;

#[derive(Clone, Debug, Default)]
pub struct AttachOptions {
    /// See [`FindOptions::wait`].
    pub wait: Option<Duration>,
    /// See [`FindOptions::fingerprint`].
    pub fingerprint: Option<String>,
    /// Attaches the set even if [`Client::verify_set`] has found changes in it.
    pub accept_changed: bool,
}

impl Client {
    /// Finds a set and attaches it. If the set is replaced or parked in between, this starts again.
    pub async fn attach_set(
        &self,
        name: impl Into<Name>,
        AttachOptions { wait, fingerprint, accept_changed }: AttachOptions,
    ) -> Result<(ResidentSet, AttachedSet)> {
        let (name, start, mut attempts) = (name.into(), Instant::now(), 1..ATTEMPTS);
        let mut options = FindOptions { wait, fingerprint, leave_parked: false };
        loop {
            let set = self.find_set(name.clone(), options.clone()).await?;
            match set.attach_with_consent(accept_changed).await {
                Err(error) if set.summary.evicting || attempts.next().is_none() => {
                    return Err(error);
                }
                Err(error) if SET_HAS_MOVED.iter().any(|&reason| error.is(reason)) => {}
                outcome => return outcome.map(|attached| (set, attached)),
            }
            options.wait = wait.map(|wait| wait.saturating_sub(start.elapsed()));
        }
    }
}

/// A resident set in this process's address space.
#[non_exhaustive]
pub struct AttachedSet {
    pub tensors: Vec<Tensor>,
    /// [`Tensor::buffer_index`] is an index into this list.
    pub mappings: Vec<Mapping>,
}

impl ResidentSet {
    /// Maps all of the set's buffers, and fetches its manifest. No tensor is copied.
    pub async fn attach(&self) -> Result<AttachedSet> {
        self.attach_with_consent(false).await
    }

    /// Like [`attach`](Self::attach). With `accept_changed`, a set that is marked is attached too.
    pub async fn attach_with_consent(&self, accept_changed: bool) -> Result<AttachedSet> {
        if self.summary.parked {
            return Err(Error::new(
                Reason::Evicted,
                "the set is parked; look it up again to restore it",
            ));
        }
        let mappings =
            try_join_all(self.buffers.iter().map(|it| it.attach_with_consent(accept_changed)));
        let (mappings, tensors) = tokio::try_join!(mappings, self.manifest())?;
        Ok(AttachedSet { tensors, mappings })
    }
}

impl AttachedSet {
    /// The mapping that holds `tensor`, which must belong to this set.
    pub fn mapping_of(&self, tensor: &Tensor) -> &Mapping {
        &self.mappings[tensor.buffer_index as usize]
    }

    /// The tensor's device address, for this process's own CANN calls.
    pub fn address_of(&self, tensor: &Tensor) -> u64 {
        self.mapping_of(tensor).address() + tensor.offset_bytes
    }

    pub async fn read(&self, tensor: &Tensor) -> Result<Vec<u8>> {
        self.mapping_of(tensor).read(tensor.offset_bytes, tensor.size_bytes).await
    }

    /// Waits until any of the set's mappings is [lost](Mapping::lost).
    pub async fn lost(&self) -> Error {
        select_all(self.mappings.iter().map(|mapping| Box::pin(mapping.lost()))).await.0
    }

    /// Waits until a newer version has taken the set's name. See [`Mapping::superseded`].
    pub async fn superseded(&self) -> Result<()> {
        select_all(self.mappings.iter().map(|mapping| Box::pin(mapping.superseded()))).await.0
    }

    /// Like dropping the set, but waits for the daemon.
    pub async fn detach(self) -> Result<()> {
        try_join_all(self.mappings.into_iter().map(Mapping::detach)).await.map(drop)
    }
}
