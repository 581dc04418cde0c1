//! The file's `[[preload]]` tables.

use std::collections::HashSet;

use npud_checkpoint::{LoadOptions, Source};
use npud_client::{Grant, Name};

use super::file::Node;
use super::rules::{self, each};
use crate::broker::User;
use crate::limits;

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
    /// The set's name, for messages.
    pub fn label(&self) -> String {
        format!("{}/{}", self.options.name.namespace, self.options.name.name)
    }
}

/// `settings` are the keys that belong at the top of the file.
pub fn read(entries: &[Node<'_>], settings: &[&str]) -> anyhow::Result<Vec<Preload>> {
    let (mut preloads, mut names) = (Vec::new(), HashSet::new());
    for table in entries.iter().filter(|it| it.key == TABLE).flat_map(|it| it.items()) {
        limits::SETS.check(preloads.len() + 1).map_err(|error| table.error(error))?;
        let preload = read_table(table, settings)?;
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

fn read_table(table: Node<'_>, settings: &[&str]) -> anyhow::Result<Preload> {
    let hint = |key: &str| match key {
        "users" | "groups" => Some(format!("did you mean `grant-{key}`?")),
        "model" | "id" | "checkpoint" => Some("give a path or a model's id as `path`".to_owned()),
        _ => rules::misplaced_setting_hint(key, settings),
    };
    let entries = table.entries(&KEYS, hint)?;
    let find = |key: &str| entries.iter().copied().find(|entry| entry.key == key);
    let required = |key| find(key).ok_or_else(|| table.error(format_args!("`{key}` is missing")));
    let text = |key| find(key).map(|entry| entry.parse(nonempty)).transpose();
    let grants = |key, parse| find(key).map_or(Ok(Vec::new()), |entry| each(entry, parse));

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
        grants: [grants("grant-users", user_grant)?, grants("grant-groups", group_grant)?].concat(),
    };
    limits::GRANTS.check(options.grants.len()).map_err(|error| table.error(error))?;
    let daemons_user = User::Uid(rustix::process::geteuid().as_raw());
    let owner = find("owner").map_or(Ok(daemons_user), |it| it.parse(owner))?;
    Ok(Preload { source, options, owner })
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

fn owner(text: &str) -> Result<User, String> {
    text.strip_prefix("cert:").map_or_else(|| rules::user(text), User::certificate)
}

fn user_grant(text: &str) -> Result<Grant, String> {
    match rules::user(text)? {
        User::Uid(uid) => Ok(Grant::attach_by_user(uid)),
        other => {
            Err(format!("{other} cannot get a grant; make it the `owner`, or grant to a group"))
        }
    }
}

fn group_grant(text: &str) -> Result<Grant, String> {
    rules::group(text).map(Grant::attach_by_group)
}
