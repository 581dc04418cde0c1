//! The file's `[[rights]]` and `[[quotas]]` tables.

use bytesize::ByteSize;

use super::accounts::Accounts;
use super::file::{Node, suggestion};
use crate::broker::{Allowed, Chips, Policy, Right, Rule, Selector, Unknown, User};
use crate::quota::{PerResource, Resource};

pub const TABLES: [&str; 2] = ["rights", "quotas"];
const WHOM_KEYS: [&str; 4] = ["users", "groups", "certificates", "others"];
const IF_UNKNOWN: &str = "Until that is fixed, the account gains nothing from this rule. The rule's limits still apply to it.";

/// The hint for a key that belongs in a rule, but was written outside any rule.
pub fn misplaced_key_hint(key: &str) -> Option<String> {
    let is_rules = WHOM_KEYS.contains(&key)
        || key == "allow"
        || Resource::ALL.map(Resource::name).contains(&key);
    is_rules.then(|| "it belongs below a [[rights]] or [[quotas]] line".to_owned())
}

/// The hint for a setting that was written inside a table.
pub fn misplaced_setting_hint(key: &str, settings: &[&str]) -> Option<String> {
    settings.contains(&key).then(|| "it belongs above the first [[table]] line".to_owned())
}

/// `settings` are the keys that belong at the top of the file.
pub fn policy(
    entries: &[Node<'_>],
    settings: &[&str],
    accounts: &mut Accounts,
) -> anyhow::Result<Policy> {
    let rules = |name| entries.iter().filter(move |it| it.key == name).flat_map(|it| it.items());
    let rights = rules("rights").map(|it| rights(it, settings, accounts));
    let rights = rights.collect::<anyhow::Result<_>>()?;
    let quotas = rules("quotas").map(|it| quotas(it, settings, accounts));
    Ok(Policy { rights, quotas: quotas.collect::<anyhow::Result<_>>()? })
}

/// Returns the users that a rule applies to, and the entries whose key is in `own_keys`.
fn split_rule<'a>(
    rule: Node<'a>,
    own_keys: &[&str],
    settings: &[&str],
    accounts: &mut Accounts,
) -> anyhow::Result<(Selector, Vec<Node<'a>>)> {
    let hint = |key: &str| misplaced_setting_hint(key, settings);
    let (mut selector, mut rest) = (Selector::default(), Vec::new());
    let entries = rule.entries(&[&WHOM_KEYS, own_keys].concat(), hint)?;
    if !entries.iter().any(|entry| WHOM_KEYS.contains(&entry.key)) {
        return Err(rule.error("say whom it is for: users, groups, certificates or others = true"));
    }
    for entry in entries {
        match entry.key {
            "users" => {
                for item in entry.items() {
                    match accounts.user(item, IF_UNKNOWN)? {
                        Some(user) => selector.users.push(user),
                        None => selector.unknown_users.push(unknown(item)?),
                    }
                }
            }
            "certificates" => selector.users.extend(each(entry, User::certificate)?),
            "groups" => {
                for item in entry.items() {
                    match accounts.group(item, IF_UNKNOWN)? {
                        Some(gid) => selector.gids.push(gid),
                        None => selector.unknown_groups.push(unknown(item)?),
                    }
                }
            }
            "others" => {
                selector.others =
                    entry.text()?.parse().map_err(|_| entry.error("expected true or false"))?
            }
            _ => rest.push(entry),
        }
    }
    Ok((selector, rest))
}

fn unknown(item: Node<'_>) -> anyhow::Result<Unknown> {
    Ok(Unknown { name: item.text()?.to_owned(), last_id: None })
}

pub fn each<T>(entry: Node<'_>, parse: fn(&str) -> Result<T, String>) -> anyhow::Result<Vec<T>> {
    entry.items().into_iter().map(|item| item.parse(parse)).collect()
}

fn rights(
    rule: Node<'_>,
    settings: &[&str],
    accounts: &mut Accounts,
) -> anyhow::Result<Rule<Allowed>> {
    let (selector, entries) = split_rule(rule, &["allow", "devices"], settings, accounts)?;
    let find = |key| entries.iter().copied().find(|entry| entry.key == key);
    let allow = find("allow").ok_or_else(|| rule.error("`allow` is missing; [] allows nothing"))?;
    let rights = each(allow, right)?;
    let never_admin = [User::PlainTcp, User::ContainerRoot];
    if rights.contains(&Right::Admin)
        && let Some(user) = selector.users.iter().find(|user| never_admin.contains(user))
    {
        return Err(allow.error(format_args!("{user} could be anyone, so it cannot be an admin")));
    }
    let chips = match find("devices") {
        Some(devices) => Chips(each(devices, chip)?.iter().fold(0, |all, one| all | one.0)),
        None => Chips::ALL,
    };
    Ok(Rule { selector, gives: Allowed { rights, chips } })
}

fn quotas(
    rule: Node<'_>,
    settings: &[&str],
    accounts: &mut Accounts,
) -> anyhow::Result<Rule<PerResource<Option<u64>>>> {
    let (selector, entries) =
        split_rule(rule, &Resource::ALL.map(Resource::name), settings, accounts)?;
    let mut gives = PerResource::default();
    for resource in Resource::ALL {
        let Some(entry) = entries.iter().find(|it| it.key == resource.name()) else { continue };
        let limit = limit(resource, entry.text()?).map_err(|problem| entry.error(problem))?;
        gives[resource as usize] = Some(limit);
    }
    Ok(Rule { selector, gives })
}

fn limit(resource: Resource, text: &str) -> Result<u64, String> {
    let (limit, example) = match text.trim() {
        "unlimited" => return Ok(u64::MAX),
        size if resource.is_bytes() => {
            (size.parse().ok().map(|ByteSize(bytes)| bytes), "a size such as \"16 GiB\"")
        }
        count => (count.parse().ok(), "a whole number"),
    };
    limit.ok_or_else(|| format!("{text:?} is not {example}, or \"unlimited\""))
}

fn right(text: &str) -> Result<Right, String> {
    Right::ALL.into_iter().find(|right| right.name() == text).ok_or_else(|| {
        format!("{text:?} is no right; {}", suggestion(text, &Right::ALL.map(Right::name)))
    })
}

fn chip(text: &str) -> Result<Chips, String> {
    let chip = text.parse().ok().and_then(Chips::one);
    chip.ok_or_else(|| format!("{text:?} is not a physical id from 0 to 63, as in [0, 1]"))
}
