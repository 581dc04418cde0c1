//! What an [`Actor`](super::Actor) does, in its own process, for each order.

mod sample_set;
mod scenarios;
mod watching;
mod without_client;

use std::collections::BTreeMap;
use std::str::FromStr;

use futures_util::StreamExt;
use npud_client::{
    AttachOptions, Buffer, Client, Grant, Mapping, Name, Publication, Result, Team, TeamShape,
};
use npud_proto::v1 as pb;
use tokio::io::{AsyncBufReadExt, BufReader};

use self::sample_set::sample_draft;
pub use self::sample_set::sample_tensors;
use self::watching::Watch;
use self::without_client::ipc_name;
use super::actor::ANSWER;
use super::{Kernels, TIMEOUT, pattern, system};

#[tokio::test]
#[ignore = "the other tests run this, as their second process"]
async fn act() {
    if is_actor() {
        serve_orders().await;
    }
}

/// Whether a test has started this process as an actor.
pub fn is_actor() -> bool {
    std::env::var_os("ACTOR").is_some()
}

pub async fn serve_orders() {
    npud_client::use_simulator(npud_sim::join);
    if let (Ok(uid), Ok(gids)) = (std::env::var("ACTOR_UID"), std::env::var("ACTOR_GIDS")) {
        system::become_user(
            uid.parse().unwrap(),
            &gids.split(',').map(|gid| gid.parse().unwrap()).collect::<Vec<_>>(),
        );
    }
    let client = Client::connect().await.unwrap();
    let mut state =
        ActorState { client, mappings: vec![], publication: None, team: None, kept: vec![] };
    let mut orders = BufReader::new(tokio::io::stdin()).lines();
    let mut last_error = String::new();
    while let Some(order) = orders.next_line().await.unwrap() {
        let words: Vec<_> = order.split(' ').collect();
        if order == "why" {
            println!("{ANSWER}{last_error}");
            continue;
        }
        let answer = state.perform(&words).await.unwrap_or_else(|error| {
            eprintln!("actor: `{order}`: {error}");
            last_error = error.to_string();
            error.reason().to_owned()
        });
        println!("{ANSWER}{answer}");
    }
}

struct ActorState {
    client: Client,
    /// An order about a mapping applies to the newest mapping.
    mappings: Vec<Mapping>,
    publication: Option<Publication>,
    team: Option<Team>,
    kept: Vec<Box<dyn std::any::Any>>,
}

fn number<T: FromStr>(word: &str) -> T {
    word.parse().ok().unwrap()
}

fn verdict(matches: bool) -> String {
    if matches { "ok" } else { "different" }.to_owned()
}

impl ActorState {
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
            ["watch", seed] => {
                self.kept.push(Box::new(Watch::start(self.mappings.pop().unwrap(), number(seed))))
            }
            ["end-watch"] => {
                let reads = self.kept.pop().unwrap().downcast::<Watch>().unwrap().end().await?;
                return Ok(reads.map_or(verdict(false), |reads| reads.to_string()));
            }
            ["map-set", name, owner] => {
                let set = client.lookup_set(Name::from(name).of_user(number(owner)), None).await?;
                for buffer in &set.buffers {
                    self.mappings.push(buffer.attach().await?);
                }
            }
            ["map-changed-set", name] => {
                let options = AttachOptions { accept_changed: true, ..AttachOptions::default() };
                self.mappings.extend(client.attach_set(name, options).await?.1.mappings);
            }
            ["attach-whole-versions", name, count] => {
                for _ in 0..number(count) {
                    let (found, set) = client.attach_set(name, AttachOptions::default()).await?;
                    for tensor in &set.tensors {
                        let seed = number(&found.summary.fingerprint);
                        assert!(set.read(tensor).await? == pattern(seed, tensor.size_bytes));
                    }
                    set.detach().await?;
                }
            }
            ["superseded"] => self.mapping().superseded().await?,
            ["count-notices"] => {
                let notices = client.notices().take_until(tokio::time::sleep(super::millis(20)));
                return Ok(notices.count().await.to_string());
            }
            [verb @ ("park" | "move" | "verify" | "accept"), name, owner] => {
                let name = Name::from(name).of_user(number(owner));
                match verb {
                    "park" => drop(client.park_set(name).await?),
                    "move" => drop(client.restore_set(name, &[1]).await?),
                    "verify" => drop(client.verify_set(name).await?),
                    _ => drop(client.accept_set_changes(name).await?),
                }
            }
            ["readable"] => {
                let mut count = 0;
                for mapping in &self.mappings {
                    count += usize::from(mapping.read(0, 1).await.is_ok());
                }
                return Ok(count.to_string());
            }
            ["read", buffer] => drop(self.buffer(buffer).await?.read(0, 1).await?),
            ["attach", buffer] => self.mappings.push(self.buffer(buffer).await?.attach().await?),
            ["attach-named", namespace, name] => {
                let buffer = client.lookup(Name::new(namespace, name), Some(TIMEOUT)).await?;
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
            ["lost-within", milliseconds] => {
                let limit = super::millis(number(milliseconds));
                if let Ok(cause) = tokio::time::timeout(limit, self.mapping().lost()).await {
                    return Err(cause);
                }
            }
            ["reconnect"] => self.client = client.reconnect(TIMEOUT).await?,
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
                return Ok(super::name_as_word(&name));
            }
            ["open", name, size] => return Ok(self.open_without_client(name, number(size))),
            ["publish", namespace, name, size, seed] => {
                let memory = device.allocate_local(number(size)).await?;
                memory.write(0, pattern(number(seed), memory.size())).await?;
                let grants = vec![Grant::attach_by_user(client.identity().uid.unwrap())];
                self.publication =
                    Some(device.publish(memory, Some(Name::new(namespace, name)), grants).await?);
            }
            ["publish-part", name, offset, size] => {
                let (offset, size): (u64, u64) = (number(offset), number(size));
                let whole = device.allocate_local(offset + size).await?;
                let address = whole.address() + offset;
                self.kept.push(Box::new(whole));
                #[allow(unsafe_code)]
                // SAFETY: the actor keeps the memory until it ends.
                let part = unsafe { device.borrow_local(address, size) }.await?;
                part.write(0, pattern(1, part.size())).await?;
                let grants = vec![Grant::attach_by_user(client.identity().uid.unwrap())];
                let publish = device.publish_exposing_pages(part, Some(name.into()), grants);
                return Ok(self.publication.insert(publish.await?).buffer().handle().to_string());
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
                return Ok(super::name_as_word(export.unwrap().name().as_bytes()));
            }
            ["lose-lease"] => drop(self.kept.pop()),
            ["publish-name", name] => {
                return self.publish_name(ipc_name(name), None, 0, 4096).await;
            }
            ["overstate", size, stated] => {
                return self.publish_without_client(number(size), 0, number(stated)).await;
            }
            ["overstate", size, offset, stated] => {
                return self
                    .publish_without_client(number(size), number(offset), number(stated))
                    .await;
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
                        .join_team(name, number(pe), shape, TIMEOUT)
                        .await?,
                );
            }
            ["play", scenario] => {
                scenarios::play(scenario, &client, self.team.as_ref().unwrap()).await?
            }
            ["finalize"] => self.team.take().unwrap().finalize().await?,
            ["reduce", name, count] => self.reduce_without_client(name, number(count)),
            ["kill", lease] => client.end_lease(number(lease)).await?,
            ["count-sets"] => return Ok(client.sets(None).await?.len().to_string()),
            _ => panic!("unknown order {order:?}"),
        }
        Ok("ok".to_owned())
    }
}
