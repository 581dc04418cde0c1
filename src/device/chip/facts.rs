//! The properties of a chip that never change. Reading them does not open the chip.

use npud_acl::{Acl, DeviceAttribute, VisibleDeviceId};
use npud_proto::v1 as pb;

use crate::error::Result;

/// The driver reports these ids if the chip is in no server or no super pod.
const NO_SERVER: [u32; 2] = [0x3FF, 0xFFFF];
const NO_SUPER_POD: u32 = u32::MAX;

pub fn read_facts(
    acl: &Acl,
    device: VisibleDeviceId,
    all: &[VisibleDeviceId],
) -> Result<pb::Device> {
    let attribute = |attribute| {
        acl.attribute(device, attribute).ok().and_then(|value| u32::try_from(value).ok())
    };
    let mut peers = Vec::new();
    for &peer in all {
        if peer != device && acl.can_access_peer(device, peer).unwrap_or(false) {
            peers.push(acl.physical_id(peer)?);
        }
    }
    let super_pod_id = attribute(DeviceAttribute::SuperPodId).filter(|&id| id != NO_SUPER_POD);
    Ok(pb::Device {
        id: acl.physical_id(device)?,
        soc_name: acl.soc_name().unwrap_or_default(),
        simulated: acl.is_simulated(),
        user_id: device.index(),
        logical_id: acl.logical_id(device).ok(),
        ai_cores: attribute(DeviceAttribute::AiCores),
        vector_cores: attribute(DeviceAttribute::VectorCores),
        sdid: attribute(DeviceAttribute::Sdid).filter(|&id| id != u32::MAX),
        server_id: attribute(DeviceAttribute::ServerId).filter(|id| !NO_SERVER.contains(id)),
        super_pod_id,
        peers,
        ..Default::default()
    })
}
