//! A resident set's name and owner, as they are written on the command line.

use npud_client::{Client, ErrorKind, FindOptions, Name, ResidentSet, SharedUser};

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
        None => text
            .parse()
            .ok()
            .or_else(|| uzers::get_user_by_name(text).map(|user| user.uid()))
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
pub async fn look_at(client: &Client, name: Name) -> npud_client::Result<ResidentSet> {
    let options = FindOptions { leave_parked: true, ..FindOptions::default() };
    match client.find_set(name.clone(), options).await {
        // An upgrade leaves the older daemon running, and that daemon parks nothing.
        Err(error) if error.kind() == ErrorKind::Unimplemented => {
            client.lookup_set(name, None).await
        }
        outcome => outcome,
    }
}

impl From<SetName> for Name {
    fn from(SetName { name, namespace, owner }: SetName) -> Self {
        Self { namespace, name, ..owner.unwrap_or_default() }
    }
}
