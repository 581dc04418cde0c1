//! Objects and checks that tests of several topics use.

use npud_client::{
    Buffer, Client, DraftOptions, DraftSet, ErrorKind, FindOptions, Grant, SetSummary, Tensor,
};
use serde_json::Value;

use super::{Actor, Daemon, Setup, TIMEOUT, assert_same, own_uid, pattern, refusal};

/// Makes a buffer of `pattern(1, size)` that any process of this user may attach.
pub async fn shared(client: &Client, size: u64) -> Buffer {
    let buffer = client.physical_device(0).allocate_shareable(size).await.unwrap();
    buffer.write(0, pattern(1, size)).await.unwrap();
    buffer.grant(Grant::attach_by_user(client.identity().uid.unwrap())).await.unwrap();
    buffer
}

pub async fn attach(actor: &mut Actor, buffer: &Buffer) {
    actor.must(format!("attach {}", buffer.handle())).await;
    actor.must("holds 1").await;
}

/// One process creates the set `model` and is killed. Returns a second process that has attached the set.
pub async fn resident_and_reader(daemon: &Daemon) -> Actor {
    let mut creator = Actor::start(daemon).await;
    creator.must("create-set model").await;
    creator.kill().await;
    let mut reader = Actor::start(daemon).await;
    reader.must(format!("attach-set model {}", own_uid())).await;
    reader
}

#[track_caller]
pub fn over_quota<T>(outcome: npud_client::Result<T>, quota: &str) {
    let error = refusal(outcome, ErrorKind::ResourceExhausted, "OVER_QUOTA");
    assert_eq!(error.metadata()["quota"], quota, "{error}");
}

pub async fn listing(daemon: &Daemon, args: &[&str]) -> Value {
    serde_json::from_str(&daemon.output(&[args, &["--json"]].concat()).await).unwrap()
}

/// Returns the faults that make the next attempts to open a chip fail with these codes. The first
/// call that needs a healthy chip makes three attempts.
pub fn failed_opens(codes: &[u32]) -> String {
    let faults =
        (1..).zip(codes).map(|(call, code): (u32, _)| format!("aclrtSetDevice:{call}:fail={code}"));
    faults.collect::<Vec<_>>().join(",")
}

/// Starts a daemon with this text as its configuration file.
pub async fn configured(setup: Setup, text: &str) -> Daemon {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    setup.args(&["--config", file.path().to_str().unwrap()]).start().await
}

pub const WEIGHTS_BYTES: u64 = 70_000;

/// Commits a set with one buffer of `pattern(1)` and one tensor on each of `chips`.
pub async fn commit_weights(client: &Client, name: &str, chips: &[u32]) -> npud_client::Result<()> {
    let draft = client.create_set(name, None).await?;
    fill_draft(client, draft, chips, 1, WEIGHTS_BYTES)
        .await?
        .commit(Default::default(), vec![])
        .await
}

/// Begins to replace a set with one whose fingerprint is `seed`.
pub async fn begin_version(
    client: &Client,
    name: &str,
    seed: u64,
) -> npud_client::Result<Option<DraftSet>> {
    let options =
        DraftOptions { fingerprint: seed.to_string(), replace: true, wait: Some(TIMEOUT) };
    client.begin_set(name, options).await
}

/// Like [`commit_weights`] with `pattern(seed)`, but replaces the set. Returns whether it had to.
pub async fn commit_version(
    client: &Client,
    name: &str,
    chips: &[u32],
    seed: u64,
) -> npud_client::Result<bool> {
    let Some(draft) = begin_version(client, name, seed).await? else { return Ok(false) };
    let draft = fill_draft(client, draft, chips, seed, WEIGHTS_BYTES).await?;
    draft.commit(Default::default(), vec![]).await.map(|()| true)
}

/// Checks that a set is one whole version, and returns that version's seed. This restores the set.
pub async fn whole_version(client: &Client, name: &str) -> u64 {
    let set = client.lookup_set(name, None).await.unwrap();
    let seed = set.summary.fingerprint.parse().unwrap();
    assert_eq!(set.buffers.len(), set.manifest().await.unwrap().len());
    for buffer in &set.buffers {
        assert_same(
            &buffer.read(0, buffer.size()).await.unwrap(),
            &pattern(seed, buffer.size()),
            name,
        );
    }
    assert_eq!(client.verify_set(name).await.unwrap().changed_count, 0);
    seed
}

/// This does not restore a parked set.
pub async fn summary_of(client: &Client, name: &str) -> SetSummary {
    let options = FindOptions { leave_parked: true, ..FindOptions::default() };
    client.find_set(name, options).await.unwrap().summary
}

pub async fn fill_draft(
    client: &Client,
    mut draft: DraftSet,
    chips: &[u32],
    seed: u64,
    size: u64,
) -> npud_client::Result<DraftSet> {
    for &chip in chips {
        let buffer = client.physical_device(chip).allocate_shareable(size).await?;
        buffer.write(0, pattern(seed, size)).await?;
        let (buffer_index, name) = (draft.add_buffer(&buffer).await?, format!("part {chip}"));
        let (dtype, shape, size_bytes) = ("U8".to_owned(), vec![size], size);
        draft
            .add_tensors([Tensor {
                name,
                buffer_index,
                dtype,
                shape,
                size_bytes,
                ..Default::default()
            }])
            .await?;
    }
    Ok(draft)
}

/// Checks all of a set that [`commit_weights`] has made, through the daemon.
pub async fn assert_weights(client: &Client, name: &str, chips: &[u32]) {
    let set = client.lookup_set(name, None).await.unwrap();
    let names: Vec<_> = set.manifest().await.unwrap().into_iter().map(|it| it.name).collect();
    assert_eq!(names, Vec::from_iter(chips.iter().map(|chip| format!("part {chip}"))));
    assert_eq!(Vec::from_iter(set.buffers.iter().map(Buffer::device)), chips);
    for buffer in &set.buffers {
        assert_same(
            &buffer.read(0, WEIGHTS_BYTES).await.unwrap(),
            &pattern(1, WEIGHTS_BYTES),
            name,
        );
    }
}

/// Starts a process that has attached all the buffers of one of this user's sets.
pub async fn reader_of(daemon: &Daemon, set: &str) -> Actor {
    let mut reader = Actor::start(daemon).await;
    reader.must(format!("map-set {set} {}", own_uid())).await;
    reader.must("holds 1").await;
    reader
}
