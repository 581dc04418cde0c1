//! Sets, their manifests and their names.

use std::collections::BTreeMap;

use npud_client::{Client, DraftSet};
use npud_proto::v1::set_service_client::SetServiceClient;
use prost::Message;

use super::*;

fn scalar(name: String) -> pb::Tensor {
    pb::Tensor { name, size_bytes: 1, dtype: "U8".to_owned(), ..Default::default() }
}

async fn draft_with_buffer(client: &Client) -> DraftSet {
    let mut draft = client.create_set("set", None).await.unwrap();
    let buffer = client.physical_device(0).allocate_shareable(1).await.unwrap();
    draft.add_buffer(&buffer).await.unwrap();
    draft
}

#[tokio::test]
async fn names_shapes_buffers_and_metadata() {
    let (daemon, channel) = start(Setup::default()).await;
    let mut sets = SetServiceClient::new(channel.clone());
    let mut create = async |name| {
        let request = pb::CreateSetRequest { name: Some(name), wait: None };
        sets.create_set(request).await.map(|reply| reply.into_inner().set)
    };
    edge(255, async |size| create(pb::Name::new(text(size), "set")).await).await;
    let set = edge(255, async |size| create(pb::Name::new("", text(size))).await).await;

    let buffers = stream::iter(0..=1024).map(|_| allocate(&channel, 1)).buffered(32);
    let buffers: Vec<_> = buffers.collect().await;
    let mut extend = async |buffers, tensors| {
        sets.extend_set(pb::ExtendSetRequest { set, buffers, tensors }).await
    };
    edge(1024, async |count| extend(buffers[..count].into(), vec![]).await).await;
    edge(1024, async |size| extend(vec![], vec![scalar(text(size))]).await).await;
    let of_rank = |rank| pb::Tensor { shape: vec![1; rank], ..scalar(text(1)) };
    edge(32, async |rank| extend(vec![], vec![of_rank(rank)]).await).await;

    // An entry counts as 8 bytes more than its key and value.
    edge(1 << 20, async |size| {
        let metadata = BTreeMap::from([(text(1), text(size - 9))]);
        sets.commit_set(pb::CommitSetRequest { set, metadata, grants: vec![] }).await
    })
    .await;
    let lookup = pb::LookupSetRequest { name: Some(pb::Name::new("", text(255))), wait: None };
    assert_eq!(sets.lookup_set(lookup).await.unwrap().into_inner().buffers.len(), 1024);
    stop(daemon).await;
}

#[tokio::test]
#[ignore = "slow"]
async fn sets_with_the_longest_names_can_all_be_listed() {
    let (daemon, _) = start(Setup::default()).await;
    let client = daemon.client().await;
    fill(4096, async |index| {
        let name = pb::Name::new(text(255), format!("{index:255}"));
        let mut draft = client.create_set(name, None).await?;
        draft.add_buffer(&client.physical_device(0).allocate_shareable(1).await?).await?;
        draft.commit(BTreeMap::new(), vec![]).await
    })
    .await;
    assert_eq!(client.sets(None).await.unwrap().len(), 4096);
    stop(daemon).await;
}

/// Fills a set with `tensors`, sees that one more is refused, and reads them all back.
async fn check_full_manifest(limit: usize, value: usize, tensors: Vec<pb::Tensor>) {
    let (daemon, _) = start(Setup::default()).await;
    let client = daemon.client().await;
    let mut draft = draft_with_buffer(&client).await;
    draft.add_tensors(tensors.clone()).await.unwrap();
    over(limit, value, draft.add_tensors([scalar(text(1))])).await;
    draft.commit(BTreeMap::new(), vec![]).await.unwrap();
    assert!(client.lookup_set("set", None).await.unwrap().manifest().await.unwrap() == tensors);
    stop(daemon).await;
}

#[tokio::test]
#[ignore = "slow"]
async fn tensors_in_a_set() {
    const MOST: usize = 1 << 20;
    let tensors = (0..MOST).map(|index| scalar(index.to_string())).collect();
    check_full_manifest(MOST, MOST + 1, tensors).await;
}

#[tokio::test]
#[ignore = "slow"]
async fn bytes_in_a_manifest() {
    const MOST: usize = 128 << 20;
    let tensors: Vec<_> = (0..MOST / 1024).map(|index| scalar(format!("{index:1015}"))).collect();
    assert_eq!(tensors[0].encoded_len(), 1024);
    check_full_manifest(MOST, MOST + scalar(text(1)).encoded_len(), tensors).await;
}
