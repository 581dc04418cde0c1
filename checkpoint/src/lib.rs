//! Finds and reads safetensors checkpoints, and loads them into resident sets, as `npud load` does.
//!
//! ```no_run
//! use npud_checkpoint::{Checkpoint, LoadOptions, Source};
//!
//! # async fn example(client: npud_client::Client) -> anyhow::Result<()> {
//! let checkpoint = Checkpoint::open(&Source::new("Qwen/Qwen3-8B"))?;
//! checkpoint.warnings.iter().for_each(|warning| eprintln!("{warning}"));
//! let options = LoadOptions { replace: true, ..LoadOptions::new("qwen", 0) };
//! npud_checkpoint::load(&client, &checkpoint.into(), &options, |_bytes| {}).await?;
//! # Ok(()) }
//! ```
//!
//! `find` chooses the files, `read` reads their headers, and `load` copies their tensors.

mod checkpoint;
mod files;
mod find;
mod fingerprint;
mod load;
mod read;
mod source;

pub use checkpoint::{Checkpoint, Shard, StoredTensor};
pub use load::{LoadOptions, Outcome, load};
pub use source::Source;

/// Lists the first few items, so that a message about thousands of files stays short.
fn listed(items: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    const SHOWN: usize = 12;
    let mut items = items.into_iter();
    let first: Vec<_> = items.by_ref().take(SHOWN).map(|it| it.as_ref().to_owned()).collect();
    match items.count() {
        0 => first.join(", "),
        more => format!("{} and {more} more", first.join(", ")),
    }
}
