//! What `npud exec` needs to serve a program that was written for CANN. All of it needs the
//! `launch` right.

use std::sync::Arc;
use std::time::Duration;

use npud_proto::v1 as pb;

use crate::command::Command;
use crate::connection::calls::rpc;
use crate::connection::room::Class;
use crate::{
    Address, AskCannRequest, AskCannResponse, Buffer, Device, Error, Event, HostBuffer, Pending,
    Reason, Result, Stream,
};

impl Buffer {
    /// The address by which kernels reach the buffer, which must not be shareable. A launch does not
    /// hold a buffer that it knows only by this address, so keep the buffer until the launch has ended.
    pub async fn reveal_address(&self) -> Result<u64> {
        let (client, request) = (self.client(), pb::RevealAddressRequest { buffer: self.handle() });
        let call = rpc!(client.program_service(), reveal_address(request));
        Ok(client.call(Class::Control, call).await?.device_address)
    }
}

impl Device {
    /// Lets the kernels of both chips reach each other's memory, until one of the chips closes.
    pub async fn enable_peer_access(&self, peer: &Self) -> Result<()> {
        let request =
            pb::EnablePeerAccessRequest { device: Some(self.id()), peer: Some(peer.id()) };
        let call = rpc!(self.client.program_service(), enable_peer_access(request));
        self.client.call(Class::Control, call).await.map(drop)
    }

    /// Passes a question about this chip to the daemon's CANN.
    pub async fn ask_cann(&self, question: AskCannRequest) -> Result<AskCannResponse> {
        let request = AskCannRequest { device: Some(self.id()), ..question };
        self.client
            .call(Class::Control, rpc!(self.client.program_service(), ask_cann(request)))
            .await
    }
}

impl Stream {
    /// Makes an idle stream continue after a kernel's fault, or stop again. `None` changes nothing.
    /// This also returns and clears the latest fault that the stream has passed.
    pub async fn set_fault_mode(
        &self,
        continue_after_faults: Option<bool>,
    ) -> Result<Option<Error>> {
        let (client, stream) = (&self.handle.client, self.handle());
        let request = pb::SetFaultModeRequest { stream, continue_after_faults };
        let call = rpc!(client.program_service(), set_fault_mode(request));
        Ok(client.call(Class::Control, call).await?.passed_fault.map(Into::into))
    }

    /// Queues a command that ends when everything before it has. Its result says whether the stream
    /// has passed a fault.
    pub async fn queue_fault_check(&self) -> Result<Pending<bool>> {
        let kind = pb::command::Kind::Synchronize(pb::SynchronizeRequest::default());
        self.queue_for(Command { kind, uses: Vec::new() }, |code| Ok(code.is_some())).await
    }

    /// Queues a copy to or from shared host memory, and nothing that waits for it.
    pub async fn copy_shared(
        &self,
        device: Address<'_>,
        host: HostBuffer,
        to_host: bool,
    ) -> Result<()> {
        let private =
            || Error::new(Reason::NoSharedMemory, "the daemon does not share this buffer");
        self.queue(host.copy_command(device, to_host).ok_or_else(private)?).await
    }

    /// Keeps `value` until the commands that are queued now have ended or failed. This never waits.
    pub fn keep_until_done(&self, value: Arc<dyn Send + Sync>) {
        self.submission.keep_until_done(value);
    }
}

impl Event {
    /// The time of the latest recording on its chip's clock. That recording must have completed.
    pub async fn time(&self) -> Result<Duration> {
        let (client, request) =
            (&self.handle.client, pb::GetEventTimeRequest { event: self.handle.id });
        let call = rpc!(client.program_service(), get_event_time(request));
        let time = client.call(Class::Control, call).await?.time;
        time.and_then(|time| time.try_into().ok()).ok_or_else(|| Error::unexpected("no time"))
    }
}
