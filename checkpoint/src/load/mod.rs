//! Loads a checkpoint into a resident set.

mod copy;
mod plan;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use npud_client::{
    Client, DraftOptions, DraftSet, ErrorKind, FindOptions, Grant, Name, Reason, ResidentSet,
    SetSummary,
};
use tokio::task::spawn_blocking;

use self::plan::Plan;
use crate::{Checkpoint, fingerprint};

#[derive(Clone, Debug)]
pub struct LoadOptions {
    pub name: Name,
    /// The chip's physical id.
    pub device: u32,
    /// The set gets this fingerprint in place of the checkpoint's.
    pub fingerprint: Option<String>,
    /// If a set has the name, it stays if it is up to date, and is replaced otherwise.
    pub replace: bool,
    /// How long to wait while another loader's draft has the name.
    pub wait: Option<Duration>,
    /// These are added to a set that stays, too.
    pub grants: Vec<Grant>,
}

impl LoadOptions {
    pub fn new(name: impl Into<Name>, device: u32) -> Self {
        Self {
            name: name.into(),
            device,
            fingerprint: None,
            replace: false,
            wait: None,
            grants: Vec::new(),
        }
    }
}

#[derive(Debug)]
pub enum Outcome {
    Loaded {
        size_bytes: u64,
        /// This is `None` if the daemon is too old to keep one.
        fingerprint: Option<String>,
    },
    /// The set already has the fingerprint.
    SameFingerprint(SetSummary),
    /// The files have been copied or touched, but each tensor has the hash that the set has for it.
    /// The set keeps its fingerprint.
    SameContents(SetSummary),
}

/// Calls `progress` with the size of each piece that has been copied. After an error, or if the
/// future is dropped, the draft is released, and an earlier set of that name stays as it was.
pub async fn load(
    client: &Client,
    checkpoint: &Arc<Checkpoint>,
    options: &LoadOptions,
    progress: impl Fn(u64),
) -> Result<Outcome> {
    let LoadOptions { name, replace, wait, .. } = options;
    let fingerprint = options.fingerprint.as_ref().unwrap_or(&checkpoint.fingerprint);
    let (draft, fingerprint) = loop {
        let wanted =
            DraftOptions { fingerprint: fingerprint.clone(), replace: *replace, wait: *wait };
        match client.begin_set(name.clone(), wanted).await {
            Ok(Some(draft)) => break (draft, Some(fingerprint.clone())),
            // The set may be evicted or replaced before this look-up.
            Ok(None) => {
                if let Some(set) =
                    look_at(client, name).await?.filter(|it| it.summary.fingerprint == *fingerprint)
                {
                    return keep(set, options).await.map(Outcome::SameFingerprint);
                }
            }
            // An upgrade leaves the older daemon running.
            Err(error) if error.kind() == ErrorKind::Unimplemented => {
                ensure!(
                    !replace && options.fingerprint.is_none(),
                    "the running daemon is too old for --replace and --fingerprint; restart it"
                );
                break (client.create_set(name.clone(), *wait).await?, None);
            }
            Err(error) if error.reason() == Reason::NameTaken.as_str() && !replace => {
                bail!("{error}; to load a new version of that set, use --replace")
            }
            Err(error) => return Err(error.into()),
        }
    };
    let recent_write = checkpoint.shards.iter().map(|it| it.stamp.time_until_reliable()).max();
    if let Some(time) = recent_write.filter(|it| !it.is_zero()) {
        tokio::time::sleep(time).await;
    }
    let plan = Plan::new(checkpoint.clone());
    if *replace
        && options.fingerprint.is_none()
        && let Some(set) = equal_set(client, name, &plan).await?
    {
        let summary = keep(set, options).await?;
        draft.discard().await?;
        return Ok(Outcome::SameContents(summary));
    }
    let takes_hashes = fingerprint.is_some();
    if let Err(error) = fill_and_commit(client, draft, &plan, options, takes_hashes, progress).await
    {
        let kind = error.downcast_ref().map(npud_client::Error::kind);
        let lacks_room = *replace && kind == Some(ErrorKind::ResourceExhausted);
        if lacks_room && matches!(look_at(client, name).await, Ok(Some(_))) {
            return Err(
                error.context("the new version does not fit beside the old one, which stays")
            );
        }
        return Err(error);
    }
    Ok(Outcome::Loaded { size_bytes: plan.layout.buffer_sizes.iter().sum(), fingerprint })
}

async fn look_at(client: &Client, name: &Name) -> Result<Option<ResidentSet>> {
    let options = FindOptions { leave_parked: true, ..FindOptions::default() };
    match client.find_set(name.clone(), options).await {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        outcome => Ok(Some(outcome?)),
    }
}

async fn keep(set: ResidentSet, options: &LoadOptions) -> Result<SetSummary> {
    for grant in &options.grants {
        set.grant(*grant).await?;
    }
    Ok(set.summary)
}

/// Returns the committed set if the files are only a new copy of its source, as in a new container.
async fn equal_set(client: &Client, name: &Name, plan: &Arc<Plan>) -> Result<Option<ResidentSet>> {
    let may_stay = |set: &ResidentSet| {
        let SetSummary { fingerprint, changed_tensors, evicting, .. } = &set.summary;
        *changed_tensors == 0
            && !evicting
            && fingerprint::may_be_copies(fingerprint, &plan.checkpoint.fingerprint)
    };
    let Some(set) = look_at(client, name).await?.filter(may_stay) else { return Ok(None) };
    let Ok((_, hashes)) = set.manifest_and_hashes().await else { return Ok(None) };
    if !copy::has_hashes(plan, &hashes).await? {
        return Ok(None);
    }
    // The comparison may have taken minutes.
    Ok(look_at(client, name).await?.filter(may_stay))
}

async fn fill_and_commit(
    client: &Client,
    mut draft: DraftSet,
    plan: &Arc<Plan>,
    options: &LoadOptions,
    takes_hashes: bool,
    progress: impl Fn(u64),
) -> Result<()> {
    let (device, mut buffers) = (client.physical_device(options.device), Vec::new());
    for &size in &plan.layout.buffer_sizes {
        let buffer = device.allocate_shareable(size).await?;
        draft.add_buffer(&buffer).await?;
        buffers.push(buffer);
    }
    draft.add_tensors(plan.manifest()).await?;
    let (hashes, checked) = (copy::upload(plan, &device, &buffers, progress).await?, plan.clone());
    spawn_blocking(move || checked.check_files_unchanged()).await??;
    if takes_hashes {
        draft.add_hashes(&hashes).await?;
    }
    Ok(draft.commit(plan.checkpoint.metadata.clone(), options.grants.clone()).await?)
}
