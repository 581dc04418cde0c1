//! `npud load`

use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use clap::builder::NonEmptyStringValueParser;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use npud_checkpoint::{Checkpoint, LoadOptions, Outcome, Source};
use npud_client::{Grant, Name, SetSummary};
use npud_text::{counted, printable, table};

use crate::cli::options::{self, DEVICE_HELP, Target};
use crate::cli::users::{parse_gid, parse_uid};

const DEFAULT_WAIT: Duration = Duration::from_secs(3600);

#[derive(clap::Args)]
pub struct Args {
    /// A .safetensors file, an .index.json, a model's folder, or the id of a model in the local Hugging Face cache
    file: PathBuf,
    /// The new set's name
    #[arg(long)]
    name: String,
    #[arg(long, help = DEVICE_HELP)]
    device: u32,
    /// The new set's namespace
    #[arg(long, default_value = "default")]
    namespace: String,
    /// Let this user attach it too, by uid or by its name on this host; may be repeated
    #[arg(long, value_name = "USER", value_parser = parse_uid)]
    grant_user: Vec<u32>,
    /// Let this group attach it too, by gid or by its name on this host; may be repeated
    #[arg(long, value_name = "GROUP", value_parser = parse_gid)]
    grant_group: Vec<u32>,
    /// If a set has this name, do nothing if it is up to date, and otherwise replace it in one step
    #[arg(long)]
    replace: bool,
    /// The set's fingerprint [default: one that names the files, and changes when they do]
    #[arg(long, value_name = "TEXT", value_parser = NonEmptyStringValueParser::new())]
    fingerprint: Option<String>,
    /// How long to wait while another process loads a set of this name [default: 1h with --replace, and otherwise no wait]
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    wait: Option<Duration>,
    /// Take the folder's files of this variant, such as fp16
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    variant: Option<String>,
    /// The branch, tag or commit of a cached model [default: main]
    #[arg(long)]
    revision: Option<String>,
    /// The folder of the weights below the model's folder, such as unet
    #[arg(long, value_name = "DIR")]
    subfolder: Option<PathBuf>,
    /// Load the model even if its index names tensors that no shard holds
    #[arg(long)]
    allow_missing: bool,
    /// Leave out this metadata key, or all keys with '*'; may be repeated
    #[arg(long, value_name = "KEY")]
    skip_metadata: Vec<String>,
    #[command(flatten)]
    daemon: Target,
}

pub async fn run(args: Args) -> Result<()> {
    let started = Instant::now();
    let Args { variant, revision, subfolder, allow_missing, skip_metadata, .. } = args;
    let source = Source {
        variant,
        revision,
        subfolder,
        allow_missing,
        skip_metadata,
        ..Source::new(args.file)
    };
    let checkpoint = Arc::new(Checkpoint::open(&source)?);
    checkpoint.warnings.iter().for_each(|warning| note(&format!("Warning: {warning}.")));
    let client = args.daemon.connect().await?;
    let device = options::device(&client, args.device).await?.id();
    let users = args.grant_user.into_iter().map(Grant::attach_by_user);
    let options = LoadOptions {
        name: Name::new(&args.namespace, &args.name),
        device,
        fingerprint: args.fingerprint,
        replace: args.replace,
        wait: args.wait.or(args.replace.then_some(DEFAULT_WAIT)),
        grants: users.chain(args.grant_group.into_iter().map(Grant::attach_by_group)).collect(),
    };
    let style = ProgressStyle::with_template(
        "{wide_bar} {binary_bytes}/{binary_total_bytes} {binary_bytes_per_sec} {eta}",
    )?;
    let progress = ProgressBar::new(checkpoint.tensor_bytes())
        .with_style(style)
        .with_finish(ProgressFinish::AndClear);
    let outcome =
        npud_checkpoint::load(&client, &checkpoint, &options, |bytes| progress.inc(bytes)).await?;
    progress.finish_and_clear();
    // A set that is up to date needs no chip, so nothing else would find a wrong number.
    if !matches!(outcome, Outcome::Loaded { .. }) {
        client.physical_device(device).info().await?;
    }

    let name = &args.name;
    let unchanged = |set: SetSummary, reason| {
        let place = format!(
            "{} device {}",
            if set.parked { "parked from" } else { "on" },
            table::list(set.devices.iter().copied())
        );
        if set.devices != [device] {
            let first = if set.parked { "" } else { "`npud park`, and then " };
            note(&format!(
                "Warning: {name} is not on device {device}. To move it, run {first}`npud restore --device`."
            ));
        }
        (
            format!("Nothing to do: {name} is already loaded, {place}, with {reason}."),
            Some(set.fingerprint),
        )
    };
    let (result, fingerprint) = match outcome {
        Outcome::Loaded { size_bytes, fingerprint } => {
            let (tensors, size) =
                (counted(checkpoint.tensors.len(), "tensor"), table::size(size_bytes));
            let elapsed = started.elapsed();
            (
                format!("Loaded {name}: {tensors}, {size}, on device {device}, in {elapsed:.1?}."),
                fingerprint,
            )
        }
        Outcome::SameFingerprint(set) => unchanged(set, "the same fingerprint"),
        Outcome::SameContents(set) => unchanged(set, "the same contents as these newer files"),
    };
    note(&format!("Files: {}", checkpoint.describe_files()));
    note(&format!(
        "Fingerprint: {}",
        fingerprint.as_deref().unwrap_or("none, because the running daemon is too old")
    ));
    Ok(writeln!(io::stdout(), "{}", printable(&result))?)
}

/// Standard output has only the result's line, which scripts read.
fn note(text: &str) {
    let _ = writeln!(io::stderr(), "{}", printable(text));
}
