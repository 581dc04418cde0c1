//! A resident set's name and owner, as they are written on the command line.

use anyhow::anyhow;
use npud_client::{
    Client, Error, ErrorKind, FindOptions, Name, Reason, ResidentSet, SetSummary, SharedUser,
};

use crate::cli::users::parse_uid;

/// An error names at most this many other sets.
const MOST_NAMESAKES: usize = 5;

/// Names an existing resident set.
#[derive(clap::Args)]
pub struct SetName {
    /// The set's name
    name: String,
    /// The set's namespace
    #[arg(long, default_value = "default")]
    namespace: String,
    /// The set's owner, by name or as `npud ls` shows it [default: you]
    #[arg(long, value_parser = parse_owner)]
    owner: Option<Name>,
}

const SHARED_USERS: [(SharedUser, &str); 2] =
    [(SharedUser::ContainerRoot, "container-root"), (SharedUser::PlainTcp, "plain-tcp")];

/// Returns a name in which only the owner is set.
fn parse_owner(text: &str) -> Result<Name, &'static str> {
    if let Some(name) = text.strip_prefix("cert:").filter(|name| !name.is_empty()) {
        return Ok(Name { owner_certificate: name.to_owned(), ..Name::default() });
    }
    match SHARED_USERS.iter().find(|(_, spelling)| *spelling == text) {
        Some(&(user, _)) => Ok(Name { owner_shared: user.into(), ..Name::default() }),
        None => parse_uid(text)
            .ok()
            .map(|uid| Name::default().of_user(uid))
            .ok_or("expected a user's name, a uid, cert:NAME, container-root or plain-tcp"),
    }
}

pub fn owner_of(name: &Name) -> String {
    if !name.owner_certificate.is_empty() {
        return format!("cert:{}", name.owner_certificate);
    }
    let shared = SHARED_USERS.iter().find(|(user, _)| *user == name.owner_shared());
    shared.map_or_else(
        || name.owner_uid.unwrap_or_default().to_string(),
        |(_, spelling)| (*spelling).to_owned(),
    )
}

/// Finds a set without restoring it.
pub async fn look_at(client: &Client, name: &Name) -> anyhow::Result<ResidentSet> {
    let options = FindOptions { leave_parked: true, ..FindOptions::default() };
    let outcome = match client.find_set(name.clone(), options).await {
        // An upgrade leaves the older daemon running, and that daemon parks nothing.
        Err(error) if error.kind() == ErrorKind::Unimplemented => {
            client.lookup_set(name.clone(), None).await
        }
        outcome => outcome,
    };
    or_name_others(client, name, outcome).await
}

/// If no set has the name, the error says how to name the caller's visible sets that have it under
/// another owner or in another namespace.
pub async fn or_name_others<T>(
    client: &Client,
    name: &Name,
    outcome: Result<T, Error>,
) -> anyhow::Result<T> {
    let error = match outcome {
        Err(error) if error.known_reason() == Some(Reason::UnknownName) => error,
        outcome => return Ok(outcome?),
    };
    let sets = client.sets(None).await.unwrap_or_default();
    let flags: Vec<_> =
        sets.iter().filter_map(|set| flags_for(set, name)).take(MOST_NAMESAKES).collect();
    Err(match flags.is_empty() {
        true => anyhow!("{error}. `npud ls` lists the sets that you can see"),
        false => anyhow!(
            "{error}. A set of that name exists under another owner or namespace: give {}",
            flags.join(", or ")
        ),
    })
}

fn flags_for(set: &SetSummary, wanted: &Name) -> Option<String> {
    let name = set.name.as_ref().filter(|name| name.name == wanted.name)?;
    // The daemon's name for a user may mean another uid, or none, where this command runs.
    let is_known_here =
        name.owner_uid.is_some() && parse_uid(&set.owner_name).ok() == name.owner_uid;
    let owner = if is_known_here { set.owner_name.clone() } else { owner_of(name) };
    Some(match name.namespace == wanted.namespace {
        true => format!("`--owner {owner}`"),
        false => format!("`--owner {owner} --namespace {}`", name.namespace),
    })
}

impl From<SetName> for Name {
    fn from(SetName { name, namespace, owner }: SetName) -> Self {
        Self { namespace, name, ..owner.unwrap_or_default() }
    }
}
