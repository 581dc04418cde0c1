//! The id that each name in the file last had, so that a deleted or renamed account stays under its rules.
//!
//! The ids are kept in a file beside the socket. On a usual host that file ends at a reboot, as the
//! account's processes do.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

use crate::broker::Unknown;
use crate::config::{Access, account_key};

pub struct KnownAccounts {
    path: PathBuf,
    ids: BTreeMap<String, u32>,
    /// The unknown names of the file that is in force.
    unknown: BTreeSet<String>,
}

fn read(path: &Path) -> Option<BTreeMap<String, u32>> {
    // The socket's folder may be open to other users.
    let is_own =
        |it: std::fs::Metadata| it.is_file() && it.uid() == rustix::process::geteuid().as_raw();
    let file = path.symlink_metadata().is_ok_and(is_own).then(|| File::open(path).ok())??;
    serde_json::from_reader(io::BufReader::new(file)).ok()
}

impl KnownAccounts {
    pub fn beside(socket: &Path) -> Self {
        let path = socket.with_added_extension("accounts");
        Self { ids: read(&path).unwrap_or_default(), path, unknown: BTreeSet::new() }
    }

    /// An unknown name that is new to the file is a typing mistake, which could lift a restriction.
    pub fn check_new_names(&self, access: &Access) -> Result<()> {
        let is_new = |key| !self.ids.contains_key(key) && !self.unknown.contains(key);
        match access.accounts.unknown.iter().find(|(key, ..)| is_new(key)) {
            Some((_, problem, _)) => bail!("{problem}"),
            None => Ok(()),
        }
    }

    /// Gives each rule the last ids of its unknown names, and remembers the file's names.
    pub fn adopt(&mut self, access: &mut Access) {
        let (policy, accounts) = (&mut access.policy, &access.accounts);
        let rights = policy.rights.iter_mut().map(|rule| &mut rule.selector);
        for selector in rights.chain(policy.quotas.iter_mut().map(|rule| &mut rule.selector)) {
            for (kind, names) in
                [("user", &mut selector.unknown_users), ("group", &mut selector.unknown_groups)]
            {
                for Unknown { name, last_id } in names {
                    *last_id = self.ids.get(&account_key(kind, name)).copied();
                }
            }
        }
        self.unknown = accounts.unknown.iter().map(|(key, ..)| key.clone()).collect();
        let mut ids = accounts.ids.clone();
        ids.extend(self.unknown.iter().filter_map(|key| Some((key.clone(), *self.ids.get(key)?))));
        if std::mem::replace(&mut self.ids, ids) != self.ids
            && let Err(error) = self.save()
        {
            let path = self.path.display();
            tracing::warn!(%error, "could not write {path}; after a restart, a deleted account would escape its rules");
        }
    }

    fn save(&self) -> io::Result<()> {
        let folder = std::path::absolute(&self.path)?.with_file_name("");
        let file = tempfile::NamedTempFile::new_in(folder)?;
        serde_json::to_writer(&file, &self.ids)?;
        Ok(file.persist(&self.path).map(drop)?)
    }
}
