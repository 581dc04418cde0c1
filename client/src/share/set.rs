//! Resident sets: named tensors that stay on the device after their creator exits.

use std::collections::BTreeMap;
use std::time::Duration;

use npud_proto::v1 as pb;

use crate::command::encode_duration;
use crate::connection::calls::rpc;
use crate::connection::room::Class;
use crate::{Buffer, Client, Grant, Grantee, Name, Result, SetSummary, Tensor};

pub(super) const PAGE_BYTES: usize = 1 << 20;

/// A committed set, as it was when it was looked up.
#[non_exhaustive]
pub struct ResidentSet {
    pub summary: SetSummary,
    /// [`Tensor::buffer_index`] is an index into this list. A parked set has no buffers.
    pub buffers: Vec<Buffer>,
    pub metadata: BTreeMap<String, String>,
    client: Client,
}

#[derive(Clone, Debug, Default)]
pub struct FindOptions {
    /// How long to wait for the set to appear, for an eviction to end, or for a draft that may
    /// replace a set with another fingerprint.
    pub wait: Option<Duration>,
    /// A set with another fingerprint gives [`FingerprintMismatch`](crate::Reason::FingerprintMismatch).
    pub fingerprint: Option<String>,
    /// Does not restore a parked set, and does not count as a use of the set.
    pub leave_parked: bool,
}

/// What [`Client::verify_set`] has found.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Verification {
    /// The number of tensors that have changed since the commit.
    pub changed_count: u64,
    /// The names of those tensors, as many as fit in 1 MiB.
    pub changed_names: Vec<String>,
    pub summary: SetSummary,
}

/// What to do about the processes that have a set attached.
#[derive(Clone, Copy, Debug)]
pub enum Eviction {
    /// Wait for them to detach, up to this timeout. After a timeout the set stays.
    Wait(Option<Duration>),
    /// Unmap the memory while they still use it, and notify them.
    Force,
}

impl Client {
    /// Finds a committed set, waiting up to `wait` for it to appear. This restores a parked set.
    pub async fn lookup_set(
        &self,
        name: impl Into<Name>,
        wait: Option<Duration>,
    ) -> Result<ResidentSet> {
        let request = pb::LookupSetRequest { name: Some(name.into()), wait: encode_duration(wait) };
        let pb::LookupSetResponse { summary, buffers, metadata } =
            self.call(Class::waiting(wait), rpc!(self.set_service(), lookup_set(request))).await?;
        Ok(self.resident_set(pb::FindSetResponse { summary, buffers, metadata }))
    }

    /// Like [`lookup_set`](Self::lookup_set), with options.
    pub async fn find_set(
        &self,
        name: impl Into<Name>,
        options: FindOptions,
    ) -> Result<ResidentSet> {
        let (class, wait) = (Class::waiting(options.wait), encode_duration(options.wait));
        let request = match options {
            // An older daemon has only this call.
            FindOptions { wait, fingerprint: None, leave_parked: false } => {
                return self.lookup_set(name, wait).await;
            }
            FindOptions { fingerprint, leave_parked, .. } => {
                pb::FindSetRequest { name: Some(name.into()), wait, fingerprint, leave_parked }
            }
        };
        Ok(self.resident_set(self.call(class, rpc!(self.set_service(), find_set(request))).await?))
    }

    fn resident_set(&self, found: pb::FindSetResponse) -> ResidentSet {
        let pb::FindSetResponse { summary, buffers, metadata } = found;
        let buffers =
            buffers.into_iter().map(|info| Buffer::borrowed(self.clone(), info)).collect();
        ResidentSet {
            summary: summary.unwrap_or_default(),
            buffers,
            metadata,
            client: self.clone(),
        }
    }

    /// Hashes each tensor again. If any has changed, the set is marked, and attaching it then needs
    /// consent. If none has changed, the mark is removed.
    pub async fn verify_set(&self, name: impl Into<Name>) -> Result<Verification> {
        self.verify(pb::VerifySetRequest { name: Some(name.into()), accept: false }).await
    }

    /// Like [`verify_set`](Self::verify_set), but takes the present bytes as the set's contents.
    pub async fn accept_set_changes(&self, name: impl Into<Name>) -> Result<Verification> {
        self.verify(pb::VerifySetRequest { name: Some(name.into()), accept: true }).await
    }

    async fn verify(&self, request: pb::VerifySetRequest) -> Result<Verification> {
        let pb::VerifySetResponse { changed_count, changed_names, summary } =
            self.call(Class::Wait, rpc!(self.set_service(), verify_set(request))).await?;
        Ok(Verification { changed_count, changed_names, summary: summary.unwrap_or_default() })
    }

    /// Moves a set that no process has attached into host memory. Its buffers' handles end.
    pub async fn park_set(&self, name: impl Into<Name>) -> Result<SetSummary> {
        let request = pb::ParkSetRequest { name: Some(name.into()) };
        let reply = self.call(Class::Wait, rpc!(self.set_service(), park_set(request))).await?;
        Ok(reply.summary.unwrap_or_default())
    }

    /// Moves a parked set to one chip, or to one chip for each of [`SetSummary::devices`]. These
    /// are physical ids. With none, the set returns to the chips that it was on.
    pub async fn restore_set(&self, name: impl Into<Name>, devices: &[u32]) -> Result<SetSummary> {
        let request = pb::RestoreSetRequest { name: Some(name.into()), devices: devices.into() };
        let reply = self.call(Class::Wait, rpc!(self.set_service(), restore_set(request))).await?;
        Ok(reply.summary.unwrap_or_default())
    }

    /// The committed sets that this client may access, in one namespace or in all.
    pub async fn sets(&self, namespace: Option<&str>) -> Result<Vec<SetSummary>> {
        let request = pb::ListSetsRequest { namespace: namespace.unwrap_or_default().to_owned() };
        Ok(self.call(Class::Control, rpc!(self.set_service(), list_sets(request))).await?.sets)
    }

    pub async fn evict_set(&self, name: impl Into<Name>, eviction: Eviction) -> Result<()> {
        let (force, timeout) = match eviction {
            Eviction::Wait(timeout) => (false, encode_duration(timeout)),
            Eviction::Force => (true, None),
        };
        let request = pb::EvictSetRequest { name: Some(name.into()), force, timeout };
        self.call(Class::Wait, rpc!(self.set_service(), evict_set(request))).await.map(drop)
    }
}

impl ResidentSet {
    /// All of the set's tensors, in the order they were added.
    pub async fn manifest(&self) -> Result<Vec<Tensor>> {
        Ok(self.manifest_and_hashes().await?.0)
    }

    /// Like [`manifest`](Self::manifest), with the CRC-32 that each tensor should have.
    pub async fn manifest_and_hashes(&self) -> Result<(Vec<Tensor>, Vec<u32>)> {
        let (mut tensors, mut hashes, mut page_token) = (Vec::new(), Vec::new(), String::new());
        loop {
            let request =
                pb::ReadManifestRequest { set: self.summary.set, page_token, page_size: 0 };
            let page = self
                .client
                .call(
                    Class::Data(PAGE_BYTES),
                    rpc!(self.client.set_service(), read_manifest(request)),
                )
                .await?;
            tensors.extend(page.tensors);
            hashes.extend(page.hashes);
            page_token = page.next_page_token;
            if page_token.is_empty() {
                return Ok((tensors, hashes));
            }
        }
    }

    pub async fn grant(&self, grant: Grant) -> Result<()> {
        let target = Some(pb::grant_request::Target::Set(self.summary.set));
        self.client
            .call(
                Class::Control,
                rpc!(
                    self.client.share_service(),
                    grant(pb::GrantRequest { target, grant: Some(grant) })
                ),
            )
            .await?;
        Ok(())
    }

    pub async fn revoke(&self, grantee: Grantee) -> Result<()> {
        let target = Some(pb::revoke_request::Target::Set(self.summary.set));
        let grantee = Some(pb::Grantee { who: Some(grantee) });
        let request = pb::RevokeRequest { target, grantee, destroy_name: false };
        self.client
            .call(Class::Control, rpc!(self.client.share_service(), revoke(request)))
            .await
            .map(drop)
    }
}
