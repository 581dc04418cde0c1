//! The orders that use CANN and the API as a program with no client library would.

use npud_acl::{Acl, Context, DeviceMemory, IpcName};
use npud_client::{Grant, Result};
use npud_proto::v1::{self as pb, hold_response::Event};

use super::{ActorState, number};
use crate::support::bare::{hold, under};

pub fn ipc_name(word: &str) -> IpcName {
    IpcName::new(&word.split(',').map(number).collect::<Vec<u8>>()).unwrap()
}

impl ActorState {
    /// Opens CANN directly, as a program without the client crate would.
    fn own_context(&self) -> std::sync::Arc<Context> {
        let functions = match std::env::var_os("NPUD_CANN_DIR") {
            #[allow(unsafe_code)]
            // SAFETY: the folder holds the simulator, which has the functions of CANN.
            Some(folder) => unsafe { npud_acl::load(Some(folder.as_ref())) }.unwrap().0,
            None => {
                let dir = String::from_utf8(self.client.identity().simulator_dir.to_vec()).unwrap();
                npud_sim::install(npud_sim::Config { dir: Some(dir.into()), ..Default::default() })
                    .unwrap();
                npud_sim::functions()
            }
        };
        let acl = Acl::init(functions).unwrap();
        Context::new(&npud_acl::Device::open(&acl, acl.devices().unwrap()[0]).unwrap()).unwrap()
    }

    /// Opens a name, given as comma-separated bytes. Answers with CANN's code, or else with how
    /// many of the first `size` bytes are not zero.
    pub(super) fn open_without_client(&self, name: &str, size: usize) -> String {
        let name = ipc_name(name);
        let mut data = vec![0; size];
        match DeviceMemory::import(&self.own_context(), &name, size as u64)
            .and_then(|memory| memory.read(0, &mut data))
        {
            Ok(()) => format!("{} set", data.iter().filter(|&&byte| byte != 0).count()),
            Err(error) => format!("code {}", error.code().unwrap()),
        }
    }

    /// Adds 1 to the first word behind a name, on the device, as a SHMEM kernel would.
    pub(super) fn reduce_without_client(&self, name: &str, count: u32) {
        let context = self.own_context();
        let word = DeviceMemory::import(&context, &ipc_name(name), 4).unwrap();
        let one = DeviceMemory::allocate(&context, 4, npud_acl::Pages::Any).unwrap();
        one.write(0, &1_i32.to_le_bytes()).unwrap();
        let mut stream = npud_acl::Stream::new(&context, Default::default()).unwrap();
        for _ in 0..count {
            stream.add_i32(word.range(0, 4).unwrap(), one.range(0, 4).unwrap()).unwrap();
        }
        stream.synchronize().unwrap();
    }

    /// Publishes through the bare API, stating a size that the name does not cover.
    pub(super) async fn publish_without_client(
        &mut self,
        size: u64,
        offset: u64,
        stated: u64,
    ) -> Result<String> {
        let memory =
            DeviceMemory::allocate(&self.own_context(), size, npud_acl::Pages::Whole).unwrap();
        let export = npud_acl::Export::new(&memory.into()).unwrap();
        self.publish_name(export.name().clone(), Some(export), offset, stated).await
    }

    /// Without `export`, the name belongs to another process, and the actor only pretends to whitelist.
    pub(super) async fn publish_name(
        &mut self,
        name: IpcName,
        export: Option<npud_acl::Export>,
        offset: u64,
        stated: u64,
    ) -> Result<String> {
        let socket = format!("unix://{}", std::env::var("NPUD_SOCKET").unwrap());
        let channel =
            tonic::transport::Endpoint::from_shared(socket).unwrap().connect().await.unwrap();
        let (lease, mut hold) = hold(&channel).await;
        let mut shares = pb::share_service_client::ShareServiceClient::new(channel);
        let request = pb::PublishRequest {
            device: Some(0),
            ipc_name: name.as_bytes().to_vec().into(),
            size_bytes: stated,
            name: None,
            grants: vec![Grant::attach_by_user(self.client.identity().uid.unwrap())],
        };
        let mut answering = shares.clone();
        let answer = async {
            let Some(Event::Whitelist(order)) = hold.message().await.unwrap().unwrap().event else {
                panic!("no order")
            };
            export.iter().for_each(|export| export.allow(order.bare_tgid).unwrap());
            let answer = pb::AnswerWhitelistRequest { order: order.order, error: String::new() };
            answering.answer_whitelist(under(lease, answer)).await.unwrap();
            std::future::pending().await
        };
        let publish = async {
            if offset == 0 {
                return shares.publish(under(lease, request)).await.map(|it| it.get_ref().buffer);
            }
            let pb::PublishRequest { device, ipc_name, size_bytes, name, grants } = request;
            let request = pb::PublishRangeRequest {
                device,
                ipc_name,
                size_bytes,
                name,
                grants,
                offset_bytes: offset,
            };
            shares.publish_range(under(lease, request)).await.map(|it| it.get_ref().buffer)
        };
        let published =
            tokio::select! { published = publish => published, never = answer => never };
        self.kept.extend([Box::new(export) as Box<dyn std::any::Any>, Box::new(hold)]);
        Ok(published?.to_string())
    }
}
