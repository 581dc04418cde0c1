//! A chip, and the objects that can be created on it.

use npud_proto::v1 as pb;
use npud_ring::calls::{Action, Reply};

use crate::connection::calls::rpc;
use crate::connection::room::Class;
use crate::rings::calls::{Sent, reply_to};
use crate::{
    Buffer, Client, ComputeGroup, DeviceInfo, DeviceMemory, Error, MemoryKind, Reason, Result,
};

/// The variable by which CANN renumbers a process's chips.
pub const VISIBLE_DEVICES: &str = "ASCEND_RT_VISIBLE_DEVICES";

#[derive(Clone)]
pub struct Device {
    pub(crate) client: Client,
    id: u32,
}

impl Client {
    /// All the chips that the daemon serves.
    pub async fn devices(&self) -> Result<Vec<DeviceInfo>> {
        let request = pb::ListDevicesRequest {};
        Ok(self
            .call(Class::Control, rpc!(self.device_service(), list_devices(request)))
            .await?
            .devices)
    }

    /// The chips that the daemon serves, numbered by `ASCEND_RT_VISIBLE_DEVICES` alone, for a process
    /// that has no CANN of its own. As in CANN, the list ends at the first id that is absent.
    pub async fn visible_devices(&self) -> Result<Vec<DeviceInfo>> {
        let devices = self.devices().await?;
        let Ok(listed) = std::env::var(VISIBLE_DEVICES) else { return Ok(devices) };
        let find = |id| devices.iter().find(|it| it.logical_id.unwrap_or(it.id) == id).cloned();
        Ok(visible_logical_ids(&listed).into_iter().map_while(find).collect())
    }

    /// A chip by its physical id, which means the same to every process.
    pub fn physical_device(&self, id: u32) -> Device {
        Device { client: self.clone(), id }
    }

    /// A chip by its visible device id: with `ASCEND_RT_VISIBLE_DEVICES=4,5`, device 0 is chip 4.
    ///
    /// Only this process's CANN knows how a container renumbers chips. So with the feature
    /// `attach`, this asks CANN if it is installed.
    pub async fn device(&self, index: u32) -> Result<Device> {
        let devices = self.devices().await?;
        #[cfg(feature = "attach")]
        let own_numbering = crate::local::physical_ids(self).await;
        #[cfg(not(feature = "attach"))]
        let own_numbering: Option<Vec<u32>> = None;
        let listed = std::env::var(VISIBLE_DEVICES).ok();
        let served =
            |matches: &dyn Fn(&DeviceInfo) -> bool| devices.iter().find(|device| matches(device));
        let device = match (own_numbering, &listed) {
            (Some(physical), _) => {
                physical.get(index as usize).and_then(|&id| served(&|device| device.id == id))
            }
            (None, Some(listed)) => visible_logical_ids(listed)
                .get(index as usize)
                .and_then(|&id| served(&|device| device.logical_id.unwrap_or(device.id) == id)),
            (None, None) => devices.get(index as usize),
        };
        device.map(|device| self.physical_device(device.id)).ok_or_else(|| {
            let served: Vec<_> = devices.iter().map(|device| device.id).collect();
            let listed = listed.map(|listed| format!(", and {VISIBLE_DEVICES} is {listed:?}"));
            let message = format!(
                "this process has no device {index} that the daemon serves; it serves {served:?}{}",
                listed.unwrap_or_default()
            );
            Error::new(Reason::UnknownDevice, message)
        })
    }
}

/// Parses the list as CANN does: up to the first bad item, and only if the ids ascend.
fn visible_logical_ids(listed: &str) -> Vec<u32> {
    let before_space = listed.split(' ').next().unwrap_or_default();
    let ids: Vec<u32> = before_space.split(',').map_while(|item| item.parse().ok()).collect();
    if ids.is_sorted_by(|earlier, later| earlier < later) { ids } else { Vec::new() }
}

impl Device {
    /// The physical id.
    pub fn id(&self) -> u32 {
        self.id
    }

    pub async fn info(&self) -> Result<DeviceInfo> {
        let found = self.client.devices().await?.into_iter().find(|device| device.id == self.id);
        found.ok_or_else(|| {
            Error::new(Reason::UnknownDevice, format!("there is no device {}", self.id))
        })
    }

    /// The chip's free and total memory of one kind, over all processes.
    pub async fn memory(&self, kind: MemoryKind) -> Result<DeviceMemory> {
        let request = pb::GetMemoryInfoRequest { device: Some(self.id), kind: kind.into() };
        let response = self
            .client
            .call(Class::Control, rpc!(self.client.device_service(), get_memory_info(request)))
            .await?;
        Ok(response.memory.unwrap_or_default())
    }

    /// Only a 310P has compute groups. Other chips return [`Unimplemented`](crate::ErrorKind).
    pub async fn compute_groups(&self) -> Result<Vec<ComputeGroup>> {
        let request = pb::ListGroupsRequest { device: Some(self.id) };
        Ok(self
            .client
            .call(Class::Control, rpc!(self.client.device_service(), list_groups(request)))
            .await?
            .groups)
    }

    /// The selection applies to the whole chip, so only an admin may make it.
    pub async fn select_compute_group(&self, group: u32) -> Result<()> {
        let request = pb::SelectGroupRequest { device: Some(self.id), group: Some(group) };
        self.client
            .call(Class::Control, rpc!(self.client.device_service(), select_group(request)))
            .await
            .map(drop)
    }

    /// Allocates a buffer of zeros.
    pub async fn allocate(&self, size: u64) -> Result<Buffer> {
        match Box::pin(self.allocate_on_ring(size)).await {
            Some(outcome) => outcome,
            None => Box::pin(self.allocate_as(size, false)).await,
        }
    }

    /// Returns `None` if the call must use gRPC.
    async fn allocate_on_ring(&self, size_bytes: u64) -> Option<Result<Buffer>> {
        let (client, device) = (&self.client, self.id);
        client.0.leftovers.finished().await;
        client.0.dropped.finished().await;
        let request = pb::AllocateRequest { device: Some(device), size_bytes, shareable: false };
        let sent = client.send_on_ring(device, || Action::Allocate(request))?;
        let into_buffer = move |client: &Client, Reply { error, buffer, .. }| {
            let info = pb::BufferInfo { buffer, device, size_bytes, shareable: false };
            error.map_or_else(|| Ok(Buffer::owned(client.clone(), info)), |it| Err(it.into()))
        };
        // A buffer that nobody waits for is dropped, and so freed.
        let leave = |mut sent: Sent| {
            let owner = client.clone();
            client.0.leftovers.spawn(async move { into_buffer(&owner, sent.reply().await?) });
        };
        match reply_to(sent, leave).await {
            Ok(reply) => Some(into_buffer(client, reply)),
            // The lease may survive, with a buffer that this call has made.
            Err(error) if client.may_survive(&error) => Some(Err(error)),
            Err(_) => None,
        }
    }

    /// Allocates a buffer of zeros on its own pages, so that other processes can attach it.
    pub async fn allocate_shareable(&self, size: u64) -> Result<Buffer> {
        self.allocate_as(size, true).await
    }

    async fn allocate_as(&self, size_bytes: u64, shareable: bool) -> Result<Buffer> {
        let device = self.id;
        let allocate = async move |client: Client| {
            let request = pb::AllocateRequest { device: Some(device), size_bytes, shareable };
            let buffer = client.memory_service().allocate(request).await?.into_inner().buffer;
            Ok(Buffer::owned(client, pb::BufferInfo { buffer, device, size_bytes, shareable }))
        };
        self.client.create(Class::Control, allocate).await
    }
}

#[cfg(test)]
mod tests {
    use super::visible_logical_ids;

    #[test]
    fn the_visible_list_reads_as_cann_reads_it() {
        assert_eq!(visible_logical_ids("4,5"), [4, 5]);
        assert_eq!(visible_logical_ids("1,3,x,5"), [1, 3]);
        assert_eq!(visible_logical_ids("1, 2"), [1]);
        assert_eq!(visible_logical_ids("5,4"), [0_u32; 0]);
        assert_eq!(visible_logical_ids(""), [0_u32; 0]);
    }
}
