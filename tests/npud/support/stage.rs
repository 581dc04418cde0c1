//! What an [`Actor`](super::Actor) does, in its own process, for each order.

use std::collections::BTreeMap;
use std::str::FromStr;

use npud_acl::{Acl, Context, DeviceMemory, IpcName};
use npud_client::{
    Buffer, Client, Grant, Mapping, Name, Publication, Result, Team, TeamShape, Tensor,
};
use npud_proto::v1::{self as pb, hold_response::Event};
use tokio::io::{AsyncBufReadExt, BufReader};

use super::actor::ANSWER;
use super::{Kernels, PATIENCE, pattern, system};

#[tokio::test]
#[ignore = "the other tests run this, as their second process"]
async fn act() {
    if std::env::var_os("ACTOR").is_none() {
        return;
    }
    if let (Ok(uid), Ok(gids)) = (std::env::var("ACTOR_UID"), std::env::var("ACTOR_GIDS")) {
        system::become_user(
            uid.parse().unwrap(),
            &gids.split(',').map(|gid| gid.parse().unwrap()).collect::<Vec<_>>(),
        );
    }
    let client = Client::connect().await.unwrap();
    let mut stage = Stage { client, mappings: vec![], publication: None, team: None, kept: vec![] };
    let mut orders = BufReader::new(tokio::io::stdin()).lines();
    while let Some(order) = orders.next_line().await.unwrap() {
        let words: Vec<_> = order.split(' ').collect();
        let answer = stage.perform(&words).await.unwrap_or_else(|error| {
            eprintln!("actor: `{order}`: {error}");
            error.reason().to_owned()
        });
        println!("{ANSWER}{answer}");
    }
}

struct Stage {
    client: Client,
    /// Orders about a mapping mean the newest.
    mappings: Vec<Mapping>,
    publication: Option<Publication>,
    team: Option<Team>,
    kept: Vec<Box<dyn std::any::Any>>,
}

fn number<T: FromStr>(word: &str) -> T {
    word.parse().ok().unwrap()
}

fn ipc_name(spelled: &str) -> IpcName {
    IpcName::new(&spelled.split(',').map(number).collect::<Vec<u8>>()).unwrap()
}

fn verdict(matches: bool) -> String {
    if matches { "ok" } else { "different" }.to_owned()
}

impl Stage {
    fn mapping(&self) -> &Mapping {
        self.mappings.last().unwrap()
    }

    fn publication(&mut self) -> &mut Publication {
        self.publication.as_mut().unwrap()
    }

    async fn buffer(&self, handle: &str) -> Result<Buffer> {
        self.client.buffer(number(handle)).await
    }

    async fn perform(&mut self, order: &[&str]) -> Result<String> {
        let (client, device) = (self.client.clone(), self.client.physical_device(0));
        match *order {
            ["lease"] => return Ok(client.identity().lease.to_string()),
            ["tgid"] => return Ok(client.identity().bare_tgid.unwrap_or(0).to_string()),
            ["is-admin"] => return Ok(client.identity().admin.to_string()),
            ["getpid"] => return Ok(std::process::id().to_string()),
            ["device", index] => return Ok(client.device(number(index)).await?.id().to_string()),
            ["fork"] => return Ok(system::fork_sleeper().to_string()),
            ["allocate", size] => self.kept.push(Box::new(device.allocate(number(size)).await?)),
            ["load"] => drop(device.load_module(npud_sim::kernel_object(), None).await?),
            ["hang", size] => {
                let (buffer, stream) =
                    (device.allocate(number(size)).await?, device.create_stream().await?);
                let hang = Kernels::load(&device).await.plain("hang").arg(&buffer);
                stream.launch(hang.clone()).await?;
                tokio::spawn(async move { client.launch(hang).await });
                self.kept.push(Box::new((stream, buffer.download(0, buffer.size()).await?)));
            }
            ["flood"] => {
                let (buffer, stream) =
                    (device.allocate(1 << 20).await?, device.create_stream().await?);
                self.kept.push(Box::new(device.allocate_host(4096).await?));
                let data = bytes::Bytes::from(pattern(1, buffer.size()));
                stream.write(&buffer, data.clone()).await?;
                tokio::spawn(
                    async move { while stream.write(&buffer, data.clone()).await.is_ok() {} },
                );
            }
            ["read", buffer] => drop(self.buffer(buffer).await?.read(0, 1).await?),
            ["attach", buffer] => self.mappings.push(self.buffer(buffer).await?.attach().await?),
            ["attach-named", namespace, name] => {
                let buffer = client.lookup(Name::new(namespace, name), Some(PATIENCE)).await?;
                self.mappings.push(buffer.attach().await?);
            }
            ["address"] => return Ok(self.mapping().address().to_string()),
            ["holds", seed] => {
                let size = self.mapping().size();
                return Ok(verdict(
                    self.mapping().read(0, size).await? == pattern(number(seed), size),
                ));
            }
            ["put", seed] => {
                self.mapping().write(0, pattern(number(seed), self.mapping().size())).await?
            }
            ["put-word", offset, value] => {
                self.mapping()
                    .write(number(offset), number::<i32>(value).to_le_bytes().to_vec())
                    .await?
            }
            ["lost"] => return Err(self.mapping().lost().await),
            ["detach"] => self.mappings.pop().unwrap().detach().await?,
            ["drop-on-a-thread"] => {
                let mapping = self.mappings.pop();
                std::thread::spawn(move || drop(mapping)).join().unwrap();
            }
            ["attach-and-disconnect", buffer] => {
                let socket = format!("unix://{}", std::env::var("NPUD_SOCKET").unwrap());
                let attached = pb::share_service_client::ShareServiceClient::connect(socket)
                    .await
                    .unwrap()
                    .attach(pb::AttachRequest { buffer: number(buffer), ..Default::default() })
                    .await?
                    .into_inner();
                let pb::attach_response::Name::IpcName(name) = attached.name.unwrap();
                return Ok(super::spelled(&name));
            }
            ["open", name, size] => return Ok(self.open_by_hand(name, number(size))),
            ["publish", namespace, name, size, seed] => {
                let memory = device.allocate_local(number(size)).await?;
                memory.write(0, pattern(number(seed), memory.size())).await?;
                let grants = vec![Grant::attach_by_user(client.identity().uid.unwrap())];
                self.publication =
                    Some(device.publish(memory, Some(Name::new(namespace, name)), grants).await?);
            }
            ["publication-holds", seed] => {
                let memory = self.publication().memory();
                return Ok(verdict(
                    memory.read(0, memory.size()).await? == pattern(number(seed), memory.size()),
                ));
            }
            ["revoke"] => {
                self.publication()
                    .revoke(npud_client::Grantee::Uid(client.identity().uid.unwrap()))
                    .await?
            }
            ["withdraw", milliseconds] => {
                self.publication().withdraw(Some(super::millis(number(milliseconds)))).await?
            }
            ["drop-publication"] => self.publication = None,
            ["name"] => {
                let export = self
                    .kept
                    .iter()
                    .find_map(|kept| kept.downcast_ref::<Option<npud_acl::Export>>()?.as_ref());
                return Ok(super::spelled(export.unwrap().name().as_bytes()));
            }
            ["lose-lease"] => drop(self.kept.pop()),
            ["publish-name", name] => return self.publish_name(ipc_name(name), None, 4096).await,
            ["overstate", size, stated] => {
                return self.publish_by_hand(number(size), number(stated)).await;
            }
            ["draft", name] => self.kept.push(Box::new(sample_draft(&client, name).await?)),
            ["create-set", name] => {
                let metadata = BTreeMap::from([("step".to_owned(), "7".to_owned())]);
                sample_draft(&client, name).await?.commit(metadata, vec![]).await?;
            }
            ["attach-set", name, owner] => {
                let set = client
                    .lookup_set(Name::from(name).of_user(number(owner)), None)
                    .await?
                    .attach()
                    .await?;
                let mut matches = set.tensors == sample_tensors();
                for (seed, tensor) in (0..).zip(&set.tensors) {
                    matches &= set.read(tensor).await? == pattern(seed, tensor.size_bytes);
                }
                self.mappings.extend(set.mappings);
                return Ok(verdict(matches));
            }
            ["evict", name, owner] => {
                client
                    .evict_set(
                        Name::from(name).of_user(number(owner)),
                        npud_client::Eviction::Force,
                    )
                    .await?
            }
            ["join", name, pe, pe_count, chip, heap_bytes] => {
                let shape =
                    TeamShape { pe_count: number(pe_count), heap_bytes: number(heap_bytes) };
                self.team = Some(
                    client
                        .physical_device(number(chip))
                        .join_team(name, number(pe), shape, PATIENCE)
                        .await?,
                );
            }
            ["play", scenario] => {
                crate::scenarios::play(scenario, &client, self.team.as_ref().unwrap()).await?
            }
            ["finalize"] => self.team.take().unwrap().finalize().await?,
            ["reduce", name, count] => self.reduce_by_hand(name, number(count)),
            ["kill", lease] => client.end_lease(number(lease)).await?,
            ["count-sets"] => return Ok(client.sets(None).await?.len().to_string()),
            _ => panic!("unknown order {order:?}"),
        }
        Ok("ok".to_owned())
    }

    /// CANN as a program would use it without the client crate.
    fn own_context(&self) -> std::sync::Arc<Context> {
        let functions = match std::env::var_os("NPUD_CANN_DIR") {
            Some(folder) => npud_acl::load(Some(folder.as_ref())).unwrap().0,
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
    fn open_by_hand(&self, name: &str, size: usize) -> String {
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
    fn reduce_by_hand(&self, name: &str, count: u32) {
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
    async fn publish_by_hand(&mut self, size: u64, stated: u64) -> Result<String> {
        let memory =
            DeviceMemory::allocate(&self.own_context(), size, npud_acl::Pages::Whole).unwrap();
        let export = npud_acl::Export::new(&memory.into()).unwrap();
        self.publish_name(export.name().clone(), Some(export), stated).await
    }

    /// With no `export` the name is not this process's, and it only pretends to whitelist.
    async fn publish_name(
        &mut self,
        name: IpcName,
        export: Option<npud_acl::Export>,
        stated: u64,
    ) -> Result<String> {
        let socket = format!("unix://{}", std::env::var("NPUD_SOCKET").unwrap());
        let channel =
            tonic::transport::Endpoint::from_shared(socket).unwrap().connect().await.unwrap();
        let mut hold = pb::lease_service_client::LeaseServiceClient::new(channel.clone())
            .hold(pb::HoldRequest::default())
            .await?
            .into_inner();
        let Some(Event::Lease(lease)) = hold.message().await?.unwrap().event else {
            panic!("no lease")
        };
        let mut shares = pb::share_service_client::ShareServiceClient::with_interceptor(
            channel,
            move |mut request: tonic::Request<()>| {
                request.metadata_mut().insert(npud_proto::LEASE_KEY, lease.into());
                Ok(request)
            },
        );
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
            answering
                .answer_whitelist(pb::AnswerWhitelistRequest {
                    order: order.order,
                    error: String::new(),
                })
                .await
                .unwrap();
            std::future::pending().await
        };
        let published = tokio::select! { published = shares.publish(request) => published, never = answer => never };
        self.kept.extend([Box::new(export) as Box<dyn std::any::Any>, Box::new(hold)]);
        Ok(published?.into_inner().buffer.to_string())
    }
}

/// Mixed types and layouts over two buffers, with a scalar and an empty tensor.
fn sample_tensors() -> Vec<Tensor> {
    let tensor =
        |name: &str, dtype: &str, shape: &[u64], buffer_index, offset_bytes, size_bytes| Tensor {
            name: name.to_owned(),
            dtype: dtype.to_owned(),
            shape: shape.to_vec(),
            buffer_index,
            offset_bytes,
            size_bytes,
            ..Default::default()
        };
    vec![
        tensor("embedding", "BF16", &[300, 700], 0, 0, 420_000),
        tensor("step", "I64", &[], 0, 420_352, 8),
        tensor("unused", "F32", &[0, 8], 0, 420_864, 0),
        Tensor { stride: vec![1, 3], ..tensor("transposed", "F8_E4M3", &[3, 5], 1, 0, 15) },
        Tensor { npu_format: Some(29), ..tensor("fractal", "F16", &[17, 17], 1, 512, 2048) },
    ]
}

async fn sample_draft(client: &Client, name: &str) -> Result<npud_client::DraftSet> {
    let mut draft = client.create_set(name, None).await?;
    let mut buffers = Vec::new();
    for device in [0, 1] {
        buffers.push(client.physical_device(device).allocate_shareable(420_864).await?);
        draft.add_buffer(&buffers[device as usize]).await?;
    }
    for (seed, tensor) in (0..).zip(sample_tensors()) {
        buffers[tensor.buffer_index as usize]
            .write(tensor.offset_bytes, pattern(seed, tensor.size_bytes))
            .await?;
    }
    draft.add_tensors(sample_tensors()).await?;
    Ok(draft)
}
