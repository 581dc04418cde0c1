//! The fingerprint of a checkpoint: `LOCATION headers=DIGEST files=DIGEST`.
//!
//! The first digest covers the tensors' descriptions and the metadata. The second covers the files'
//! inodes and times, so it changes at each write, and no weights need to be read for it.

use std::collections::BTreeMap;
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, SystemTime};

use sha2::{Digest, Sha256};

use crate::files::{folder_of, name_of};
use crate::find::hub::InSnapshot;
use crate::{Shard, StoredTensor};

const FILES_FIELD: &str = " files=";

/// What the file system says about one version of a file.
#[derive(Clone, Copy)]
pub struct Stamp {
    /// This may differ after a new mount, so a fingerprint leaves it out.
    device: u64,
    inode: u64,
    size: u64,
    modified: [i64; 2],
    /// A program can set the time of modification back, but not this time.
    changed: [i64; 2],
}

impl Stamp {
    pub fn of(file: &Metadata) -> Self {
        let (modified, changed) =
            ([file.mtime(), file.mtime_nsec()], [file.ctime(), file.ctime_nsec()]);
        Self { device: file.dev(), inode: file.ino(), size: file.len(), modified, changed }
    }

    /// Another file under the same path counts as a write. A new owner or mode does not.
    pub fn was_written_since(&self, earlier: &Self) -> bool {
        let [now, then] = [self, earlier].map(|it| (it.device, it.inode, it.size, it.modified));
        now != then
    }

    /// Two writes within one tick of the file system's clock get the same time. This returns how
    /// long it takes until each further write changes the stamp.
    pub fn time_until_reliable(&self) -> Duration {
        let [seconds, nanoseconds] = self.changed.map(|it| u64::try_from(it).unwrap_or(0));
        let tick = Duration::from_millis(if nanoseconds == 0 { 2000 } else { 20 });
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let changed =
            Duration::from_secs(seconds).saturating_add(Duration::from_nanos(nanoseconds));
        changed.saturating_add(tick).saturating_sub(now).min(tick)
    }
}

/// Names a file in the same way for each spelling of its path.
fn location(file: &Path) -> String {
    match InSnapshot::of(folder_of(file)) {
        Some(snapshot) => snapshot.location_of(&name_of(file)),
        None => file.canonicalize().unwrap_or_else(|_| file.to_owned()).display().to_string(),
    }
}

#[derive(Default)]
struct Summary(Sha256);

impl Summary {
    fn numbers(&mut self, numbers: &[u64]) {
        [numbers.len() as u64].iter().chain(numbers).for_each(|it| self.0.update(it.to_le_bytes()));
    }

    fn text(&mut self, text: &str) {
        self.0.update((text.len() as u64).to_le_bytes());
        self.0.update(text);
    }

    fn finish(self) -> String {
        hex::encode(&self.0.finalize()[..8])
    }
}

pub fn compute(
    first_file: &Path,
    shards: &[Shard],
    tensors: &[StoredTensor],
    metadata: &BTreeMap<String, String>,
) -> String {
    let (mut headers, mut files) = (Summary::default(), Summary::default());
    headers.numbers(&[tensors.len() as u64]);
    for tensor in tensors {
        headers.text(&tensor.name);
        headers.text(&tensor.dtype);
        headers.numbers(&tensor.shape);
        files.numbers(&[tensor.shard as u64, tensor.position]);
    }
    metadata.iter().flat_map(|(key, value)| [key, value]).for_each(|text| headers.text(text));
    for Stamp { inode, size, modified, changed, .. } in shards.iter().map(|it| it.stamp) {
        files.numbers(&[inode, size]);
        files.numbers(&Vec::from_iter(modified.into_iter().chain(changed).map(i64::cast_unsigned)));
    }
    format!("{} headers={}{FILES_FIELD}{}", location(first_file), headers.finish(), files.finish())
}

/// Whether two fingerprints have the same location and headers, so that only the weights can differ.
pub fn may_be_copies(one: &str, other: &str) -> bool {
    let [one, other] = [one, other].map(|it| it.rsplit_once(FILES_FIELD).map(|(start, _)| start));
    one.is_some() && one == other
}
