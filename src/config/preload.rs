//! The file's `[[preload]]` tables.

use std::collections::HashSet;

use npud_checkpoint::{LoadOptions, Source};
use npud_client::{Grant, Name};

use super::accounts::Accounts;
use super::file::Node;
use super::rules::{self, each};
use crate::broker::User;
use crate::{limits, names};

pub const TABLE: &str = "preload";
const KEYS: [&str; 13] = [
    "path",
    "revision",
    "subfolder",
    "variant",
    "allow-missing",
    "skip-metadata",
    "name",
    "namespace",
    "device",
    "fingerprint",
    "owner",
    "grant-users",
    "grant-groups",
];

/// A checkpoint that the daemon loads by itself.
#[derive(Clone)]
pub struct Preload {
    pub source: Source,
    pub options: LoadOptions,
    pub owner: User,
}

impl Preload {
    /// The owner, for messages. This may block.
    pub fn owner_label(&self) -> String {
        match self.owner.account().and_then(names::look_up) {
            Some(name) => format!("{} ({name})", self.owner),
            None => self.owner.to_string(),
        }
    }

    /// The set's name, for messages.
    pub fn label(&self) -> String {
        format!("{}/{}", self.options.name.namespace, self.options.name.name)
    }
}

/// `settings` are the keys that belong at the top of the file.
pub fn read(
    entries: &[Node<'_>],
    settings: &[&str],
    accounts: &mut Accounts,
) -> anyhow::Result<Vec<Preload>> {
    let (mut preloads, mut names) = (Vec::new(), HashSet::new());
    for table in entries.iter().filter(|it| it.key == TABLE).flat_map(|it| it.items()) {
        limits::SETS.check(preloads.len() + 1).map_err(|error| table.error(error))?;
        let Some(preload) = read_table(table, settings, accounts)? else { continue };
        let Name { namespace, name, .. } = preload.options.name.clone();
        if !names.insert((preload.owner, namespace, name)) {
            return Err(
                table.error(format_args!("an earlier table also loads {}", preload.label()))
            );
        }
        preloads.push(preload);
    }
    Ok(preloads)
}

/// Returns `None` if the host does not know the owner.
fn read_table(
    table: Node<'_>,
    settings: &[&str],
    accounts: &mut Accounts,
) -> anyhow::Result<Option<Preload>> {
    let hint = |key: &str| match key {
        "users" | "groups" => Some(format!("did you mean `grant-{key}`?")),
        "model" | "id" | "checkpoint" => Some("give a path or a model's id as `path`".to_owned()),
        _ => rules::misplaced_setting_hint(key, settings),
    };
    let entries = table.entries(&KEYS, hint)?;
    let find = |key: &str| entries.iter().copied().find(|entry| entry.key == key);
    let required = |key| find(key).ok_or_else(|| table.error(format_args!("`{key}` is missing")));
    let text = |key| find(key).map(|entry| entry.parse(nonempty)).transpose();
    let items = |key| find(key).map(Node::items).unwrap_or_default();

    let path = required("path")?;
    let source = Source {
        path: path.parse(nonempty)?.into(),
        base: path.folder(),
        revision: text("revision")?,
        subfolder: text("subfolder")?.map(Into::into),
        variant: text("variant")?,
        allow_missing: find("allow-missing").map_or(Ok(false), |it| it.parse(switch))?,
        skip_metadata: find("skip-metadata").map_or(Ok(Vec::new()), |it| each(it, nonempty))?,
    };
    let namespace = find("namespace").map(|it| it.parse(name)).transpose()?;
    let options = LoadOptions {
        name: Name::new(namespace.as_deref().unwrap_or("default"), &required("name")?.parse(name)?),
        device: required("device")?.parse(device)?,
        fingerprint: find("fingerprint").map(|it| it.parse(fingerprint)).transpose()?,
        replace: true,
        wait: None,
        grants: grants(items("grant-users"), items("grant-groups"), accounts)?,
    };
    limits::GRANTS.check(options.grants.len()).map_err(|error| table.error(error))?;
    let daemons_user = User::Uid(rustix::process::geteuid().as_raw());
    let owner = find("owner").map_or(Ok(Some(daemons_user)), |it| owner(it, accounts))?;
    Ok(owner.map(|owner| Preload { source, options, owner }))
}

fn nonempty(text: &str) -> Result<String, String> {
    Some(text.to_owned()).filter(|it| !it.is_empty()).ok_or_else(|| "the value is empty".to_owned())
}

fn switch(text: &str) -> Result<bool, String> {
    text.parse().map_err(|_| "expected true or false".to_owned())
}

fn name(text: &str) -> Result<String, String> {
    limits::NAME_BYTES.check(text.len()).map_err(|error| error.to_string())?;
    match text.contains(char::is_control) {
        true => Err(format!("{text:?} has a control character")),
        false => nonempty(text),
    }
}

fn fingerprint(text: &str) -> Result<String, String> {
    limits::FINGERPRINT_BYTES.check(text.len()).map_err(|error| error.to_string())?;
    nonempty(text)
}

fn device(text: &str) -> Result<u32, String> {
    let id = text.parse().ok().filter(|&id| id < u64::BITS);
    id.ok_or_else(|| format!("{text:?} is not a physical id from 0 to 63"))
}

fn owner(entry: Node<'_>, accounts: &mut Accounts) -> anyhow::Result<Option<User>> {
    match entry.text()?.strip_prefix("cert:") {
        Some(name) => User::certificate(name).map(Some).map_err(|problem| entry.error(problem)),
        None => accounts.user(entry, "Until that is fixed, this table is not loaded."),
    }
}

fn grants(
    users: Vec<Node<'_>>,
    groups: Vec<Node<'_>>,
    accounts: &mut Accounts,
) -> anyhow::Result<Vec<Grant>> {
    const IF_UNKNOWN: &str = "Until that is fixed, this grant is left out.";
    let mut grants = Vec::new();
    for item in users {
        match accounts.user(item, IF_UNKNOWN)? {
            Some(User::Uid(uid)) => grants.push(Grant::attach_by_user(uid)),
            Some(other) => {
                let advice = "make it the `owner`, or grant to a group";
                return Err(item.error(format_args!("{other} cannot get a grant; {advice}")));
            }
            None => {}
        }
    }
    for item in groups {
        grants.extend(accounts.group(item, IF_UNKNOWN)?.map(Grant::attach_by_group));
    }
    Ok(grants)
}
