//! What a program under `npud exec` asks of a chip's CANN.

use std::ffi::CString;
use std::sync::Arc;

use npud_proto::v1::{self as pb, CannQuestion};

use super::open::OpenChip;
use super::state::Chip;
use crate::device::turns::WorkOwner;
use crate::error::{Because, Error, Reason, Result};

fn numbers<T: Into<i64>>(numbers: impl IntoIterator<Item = T>) -> pb::AskCannResponse {
    let numbers = numbers.into_iter().map(Into::into).collect();
    pb::AskCannResponse { numbers, text: String::new() }
}

impl Chip {
    pub async fn ask(
        self: &Arc<Self>,
        owner: &Arc<WorkOwner>,
        request: pb::AskCannRequest,
    ) -> Result<pb::AskCannResponse> {
        if request.question() == CannQuestion::SyncAddress {
            let chip = self.open(owner).await?;
            let address = chip.on_side_thread(|chip| Ok(chip.root().sync_address()?)).await?;
            return Ok(numbers([address.cast_signed()]));
        }
        // A stuck chip's side thread would never answer.
        self.health.check()?;
        let chip = self.clone();
        self.side.run(owner, move || chip.answer(&request)).await
    }

    fn answer(&self, request: &pb::AskCannRequest) -> Result<pb::AskCannResponse> {
        let (acl, device, key) = (&self.acl, self.visible_id, request.key);
        let name = CString::new(&*request.name).unwrap_or_default();
        Ok(match request.question() {
            CannQuestion::InterfaceVersion => numbers(acl.interface_version()?),
            CannQuestion::PackageNumber => numbers([acl.package_number(&name)?]),
            CannQuestion::PackageText => {
                pb::AskCannResponse { text: acl.package_text(&name)?, numbers: Vec::new() }
            }
            CannQuestion::Attributes => numbers(acl.cann_attributes()?),
            CannQuestion::Attribute => numbers([acl.cann_attribute(key)?]),
            CannQuestion::Compatibility => numbers([acl.compatibility(&name)?]),
            CannQuestion::DeviceAttribute => {
                numbers([acl.device_attribute(device, key.cast_unsigned())?])
            }
            CannQuestion::DeviceFeature => {
                numbers([acl.device_feature(device, key.cast_unsigned())?])
            }
            CannQuestion::DeviceCapability => {
                numbers([acl.device_capability(device, key.cast_unsigned())?])
            }
            CannQuestion::DriverInfo => numbers([acl.driver_info(device, request.module, key)?]),
            CannQuestion::Utilization => numbers(acl.utilization(device)?),
            CannQuestion::LastError => numbers(acl.last_error(device)?),
            CannQuestion::Unspecified | CannQuestion::SyncAddress => {
                return Err(Error::not_one_of("question", request.question, "a CannQuestion"));
            }
        })
    }
}

impl OpenChip {
    /// Enables peer access in both directions, unless that has been tried already.
    pub async fn link_to(self: &Arc<Self>, other: Arc<Self>) -> Result<()> {
        let link = self.on_side_thread(move |one| {
            one.shared.links.link((one.id, other.id), one.root(), other.root());
            Ok(())
        });
        link.await
    }

    /// Fails unless the kernels of the two chips can then reach each other's memory.
    pub async fn enable_peer_access(self: &Arc<Self>, other: Arc<Self>) -> Result<()> {
        let (one, peer) = (self.id, other.id);
        self.link_to(other).await?;
        let message = || format!("there is no path from device {one} to device {peer}");
        let is_direct = self.shared.links.is_direct(one, peer) == Some(true);
        is_direct.then_some(()).ok_or_else(|| Reason::Unsupported.because(message()))
    }
}
