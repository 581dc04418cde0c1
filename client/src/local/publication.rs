//! This process's own memory, offered to others through the daemon.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use bytes::Bytes;
use npud_acl::Export;
use npud_proto::v1 as pb;
use parking_lot::Mutex;

use super::memory::{LocalMemory, export};
use super::runtime::{self, OnCannThread};
use crate::command::encode_duration;
use crate::connection::room::Class;
use crate::{Buffer, Client, Device, Error, ErrorKind, Grant, Grantee, Name, Reason, Result};

type SharedExport = Arc<OnCannThread<Mutex<Export>>>;

/// A client's published names. The client refuses to whitelist a process for any other name.
#[derive(Default)]
pub struct Exports(Mutex<HashMap<Bytes, Weak<OnCannThread<Mutex<Export>>>>>);

/// Memory of this process that others can use and attach. The client automatically whitelists each
/// importer that the daemon approves.
///
/// Dropping the publication withdraws it in the background. The name and the memory are released
/// after the last importer detaches.
pub struct Publication {
    buffer: Buffer,
    /// `None` once the publication has been withdrawn.
    export: Option<SharedExport>,
    memory: Arc<LocalMemory>,
}

impl Device {
    /// Publishes all of `memory`, which is on this chip. With a `name`, grantees can
    /// [look it up](Client::lookup). The memory must start on a page. Importers can read and
    /// write all of its last page.
    pub async fn publish(
        &self,
        memory: impl Into<Arc<LocalMemory>>,
        name: Option<Name>,
        grants: Vec<Grant>,
    ) -> Result<Publication> {
        self.publish_with(memory.into(), name, grants, false).await
    }

    /// Like [`publish`](Self::publish), for memory that may start anywhere in a page of 4 KiB or
    /// 2 MiB. **Importers can read and write all of the pages that the memory touches**, including
    /// whatever this process keeps there, now or later.
    pub async fn publish_exposing_pages(
        &self,
        memory: impl Into<Arc<LocalMemory>>,
        name: Option<Name>,
        grants: Vec<Grant>,
    ) -> Result<Publication> {
        self.publish_with(memory.into(), name, grants, true).await
    }

    async fn publish_with(
        &self,
        memory: Arc<LocalMemory>,
        name: Option<Name>,
        grants: Vec<Grant>,
        may_expose_pages: bool,
    ) -> Result<Publication> {
        let (device, size_bytes) = (self.id(), memory.size());
        if memory.device() != device {
            let message = format!("the memory is on device {}, not {device}", memory.device());
            return Err(Error::new(Reason::WrongDevice, message));
        }
        let publish = async move |client: Client| {
            let exported = memory.memory.clone();
            let (export, offset_bytes) = runtime::run(move |runtime| {
                runtime.exports.retain(|_, export| export.strong_count() > 0);
                let is_named = |extent| {
                    let other = runtime.exports.get(&extent).and_then(Weak::upgrade);
                    other.is_some_and(|other| other.lock().extent().is_some())
                };
                let (export, offset) = export(&exported, may_expose_pages, is_named)?;
                let extent = export.extent();
                let export = Arc::new(OnCannThread::new(Mutex::new(export)));
                runtime.exports.extend(extent.map(|extent| (extent, Arc::downgrade(&export))));
                Ok((export, offset))
            })
            .await?;
            let ipc_name = Bytes::copy_from_slice(export.lock().name().as_bytes());
            {
                let mut exports = client.0.exports.0.lock();
                exports.retain(|_, export| export.strong_count() > 0);
                exports.insert(ipc_name.clone(), Arc::downgrade(&export));
            }
            let (mut shares, on) = (client.share_service(), Some(device));
            // An older daemon has only `Publish`.
            let buffer = if offset_bytes == 0 {
                let request = pb::PublishRequest { device: on, ipc_name, size_bytes, name, grants };
                shares.publish(request).await?.into_inner().buffer
            } else {
                let request = pb::PublishRangeRequest {
                    device: on,
                    ipc_name,
                    size_bytes,
                    name,
                    grants,
                    offset_bytes,
                };
                shares.publish_range(request).await?.into_inner().buffer
            };
            let info = pb::BufferInfo { buffer, device, size_bytes, shareable: true };
            Ok(Publication { buffer: Buffer::borrowed(client, info), export: Some(export), memory })
        };
        self.client.create(Class::Control, publish).await
    }
}

/// Whitelists the process that the daemon names, and reports back.
pub async fn whitelist_importer(client: Client, order: pb::WhitelistOrder) {
    let export = client.0.exports.0.lock().get(&order.ipc_name).and_then(Weak::upgrade);
    let outcome = runtime::run(move |_| {
        let export =
            export.ok_or_else(|| Error::unexpected("an order for a name that is not published"))?;
        Ok(match order.sdid {
            Some(sdid) => export.lock().allow_in_super_pod(sdid, order.bare_tgid),
            None => export.lock().allow(order.bare_tgid),
        }?)
    });
    let error = outcome.await.err().map(|error| error.to_string()).unwrap_or_default();
    // The daemon may have stopped waiting for this answer.
    let answer = pb::AnswerWhitelistRequest { order: order.order, error };
    let _ = client.share_service().answer_whitelist(answer).await;
}

impl Publication {
    /// The memory as a buffer of the daemon, for commands. Change its grants through the
    /// `Publication`, which destroys the name when necessary.
    pub fn buffer(&self) -> &Buffer {
        &self.buffer
    }

    pub fn memory(&self) -> &LocalMemory {
        &self.memory
    }

    pub async fn grant(&self, grant: Grant) -> Result<()> {
        self.change_grants(async move |buffer: Buffer| buffer.try_grant(grant).await).await
    }

    /// If any process was whitelisted under the grant, this ends the publication for everyone. The
    /// name is destroyed and the importers are notified. The publication can then only be
    /// withdrawn.
    pub async fn revoke(&self, grantee: Grantee) -> Result<()> {
        self.change_grants(async move |buffer: Buffer| buffer.try_revoke(Some(grantee)).await).await
    }

    /// Ends the publication for everyone in the same way, regardless of its grants.
    pub async fn destroy_name(&self) -> Result<()> {
        self.change_grants(async move |buffer: Buffer| buffer.try_revoke(None).await).await
    }

    async fn change_grants<F>(&self, change: impl FnOnce(Buffer) -> F) -> Result<()>
    where
        F: Future<Output = Result<bool>> + Send + 'static,
    {
        let (ended, export) = (change(self.buffer.clone()), self.export.clone());
        let destroy_if_ended = async move {
            match (ended.await?, export) {
                (true, Some(export)) => destroy(export).await,
                _ => Ok(()),
            }
        };
        self.buffer.client().uncancellable(None, destroy_if_ended).await
    }

    /// Refuses new importers, waits for the last importer and the last queued command, and destroys
    /// the name. After a timeout, this can be called again.
    pub async fn withdraw(&mut self, timeout: Option<Duration>) -> Result<()> {
        self.wait_until_unused(timeout).await?;
        let Some(export) = self.export.take() else { return Ok(()) };
        destroy(export).await
    }

    /// Refuses new importers and waits, as [`withdraw`](Self::withdraw) does, but keeps the name.
    /// Several tasks may call this at once.
    pub async fn wait_until_unused(&self, timeout: Option<Duration>) -> Result<()> {
        if self.export.is_none() {
            return Ok(());
        }
        let buffer = self.buffer.clone();
        let wait = async move |client: crate::Client, permit| {
            client.cancellable(permit, wait_for_importers(&buffer, timeout)).await
        };
        self.buffer.client().in_turn(Class::Wait, wait).await
    }

    /// Like dropping the publication, but keeps `owner` until the last importer has detached. Use
    /// this if `owner` keeps [borrowed](Device::borrow_local) memory allocated.
    pub fn withdraw_in_background(mut self, owner: impl Send + 'static) {
        self.begin_withdrawal(owner);
    }

    fn begin_withdrawal(&mut self, owner: impl Send + 'static) {
        let Some(export) = self.export.take() else { return };
        let (buffer, release) = (self.buffer.clone(), self.buffer.client().0.dropped.begin());
        self.buffer.client().0.runtime.spawn(async move {
            let room = &buffer.client().0.room;
            // Later calls wait only for the first call, which frees the name and refuses importers.
            let permit = room.take(Class::Release).await;
            let is_unused = wait_for_importers(&buffer, Some(Duration::ZERO)).await.is_ok();
            drop(permit);
            if is_unused {
                let _ = destroy(export).await;
                drop(release);
            } else {
                drop(release);
                let _permit = room.take(Class::Wait).await;
                let _ = wait_for_importers(&buffer, None).await;
                let _ = destroy(export).await;
            }
            drop(owner);
        });
    }

    /// Returns the memory, if the publication has been withdrawn and nothing else holds the memory.
    pub fn into_memory(self) -> Option<LocalMemory> {
        let memory = self.export.is_none().then(|| self.memory.clone());
        drop(self);
        Arc::into_inner(memory?)
    }
}

async fn destroy(export: SharedExport) -> Result<()> {
    runtime::run(move |_| Ok(export.lock().destroy()?)).await
}

async fn wait_for_importers(buffer: &Buffer, timeout: Option<Duration>) -> Result<()> {
    let request =
        pb::WithdrawRequest { buffer: buffer.handle(), timeout: encode_duration(timeout) };
    match buffer.client().share_service().withdraw(request).await.map_err(Error::from) {
        // A cancelled call already withdrew it, or the lease ended and the importers were notified.
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        outcome => outcome.map(drop),
    }
}

impl Drop for Publication {
    fn drop(&mut self) {
        self.begin_withdrawal(());
    }
}
