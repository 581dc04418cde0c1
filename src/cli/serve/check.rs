//! `npud serve --check`

use std::io::{self, Write};

use anyhow::{Context, Result, ensure};
use npud_acl::Acl;
use npud_checkpoint::Checkpoint;
use npud_text::table;
use rustix::fs::Access as Permission;
use rustix::thread::{Gid, Uid, set_thread_groups, set_thread_res_gid, set_thread_res_uid};

use crate::broker::Policy;
use crate::cli::cann;
use crate::config::{Access, Config, Preload, Stated};
use crate::names;

/// Takes the identity that a service with `User=name` has. Call this before any thread starts.
pub fn become_user(name: &str) -> Result<()> {
    let account =
        uzers::get_user_by_name(name).or_else(|| uzers::get_user_by_uid(name.parse().ok()?));
    let account = account.with_context(|| format!("--user: this host has no user {name:?}"))?;
    let (uid, gid) = (Uid::from_raw(account.uid()), Gid::from_raw(account.primary_group_id()));
    if uid == rustix::process::geteuid() {
        return Ok(());
    }
    let groups: Vec<_> = names::groups_of(&account).into_iter().map(Gid::from_raw).collect();
    set_thread_groups(&groups)
        .and_then(|()| set_thread_res_gid(gid, gid, gid))
        .and_then(|()| set_thread_res_uid(uid, uid, uid))
        .with_context(|| format!("--user: only root can check as the user {name:?}"))
}

/// Prints each setting that is not left at its default, and where it came from.
pub fn run(config: &Config, access: &Access) -> Result<()> {
    ensure!(access.accounts.unknown.is_empty(), "{}", access.accounts.warnings().join("\n"));
    let chips = check_chips(config, access)?;
    let mut output = io::stdout().lock();
    let rows = config.stated.iter().map(|(key, Stated { values, place, .. })| {
        [key.clone(), values.join(",".as_ref()).to_string_lossy().into_owned(), place.clone()]
    });
    if !config.stated.is_empty() {
        table::write(&mut output, ["SETTING", "VALUE", "FROM"], rows)?;
    }
    chips.map_or(Ok(()), |line| writeln!(output, "{}", table::printable(&line)))?;
    let Policy { rights, quotas } = &access.policy;
    if !rights.is_empty() || !quotas.is_empty() {
        writeln!(output, "Rules: {} of rights, {} of quotas.", rights.len(), quotas.len())?;
    }
    access.preloads.iter().try_for_each(|preload| report_preload(&mut output, preload))?;
    for expiry in access.tls.iter().flat_map(|tls| &tls.expiries) {
        let prefix = if expiry.is_near() { "Warning: " } else { "" };
        writeln!(output, "{prefix}{}.", expiry.describe())?;
    }
    for warning in access
        .warnings
        .iter()
        .cloned()
        .chain(closed_folders(config))
        .chain(unserved_chips(config, access))
    {
        writeln!(output, "Warning: {}", table::printable(&warning))?;
    }
    Ok(writeln!(output, "The configuration is valid.")?)
}

/// These are only warnings, because a unit may make a folder just before the daemon starts.
fn closed_folders(config: &Config) -> impl Iterator<Item = String> {
    ["socket", "lock-dir", "keeper-dir", "profile-dir"].into_iter().filter_map(|key| {
        let Stated { values, place, .. } = config.stated.get(key)?;
        let path = std::path::absolute(values.first()?).ok()?;
        let folder = path.ancestors().skip(usize::from(key == "socket")).find(|it| it.exists())?;
        let error = rustix::fs::access(folder, Permission::WRITE_OK | Permission::EXEC_OK).err()?;
        Some(format!(
            "{place}: for `{key}`, this user cannot write to {}: {error}",
            folder.display()
        ))
    })
}

fn unserved_chips(config: &Config, access: &Access) -> Vec<String> {
    let Some(served) = access.chips.stated_ids() else { return Vec::new() };
    let place = &config.stated["devices"].place;
    let preloads = access.preloads.iter().filter(|it| !served.contains(&it.options.device));
    let preloads =
        preloads.map(|it| format!("{} is preloaded on device {}", it.label(), it.options.device));
    let rules = access.policy.rights.iter().map(|rule| rule.gives.chips);
    let rules = rules.filter(|chips| !served.iter().any(|&id| chips.contains(id)));
    let rules = rules.map(|chips| format!("a rule gives rights only on the devices {chips}"));
    preloads
        .chain(rules)
        .map(|what| format!("{what}, which `devices` leaves out ({place})"))
        .collect()
}

/// Returns a line about the chips, if the configuration names any. A shell may lack the libraries
/// that the service has, so a CANN that does not start is only a warning.
fn check_chips(config: &Config, access: &Access) -> Result<Option<String>> {
    if !access.chips.is_limited() {
        return Ok(None);
    }
    let start = || {
        let functions = match config.options.sim {
            true => cann::start_private_simulator(&config.options)?,
            false => cann::load(config.options.cann_dir.as_deref())?.0,
        };
        anyhow::Ok(Acl::init(functions)?)
    };
    let acl = match start() {
        Ok(acl) => acl,
        Err(error) => {
            return Ok(Some(format!("Warning: the chips may not exist, because {error:#}")));
        }
    };
    let chips = access.chips.find(&acl);
    let _ = acl.finalize();
    Ok(Some(format!("Chips: {}.", table::list(chips?.into_iter().map(|(_, id)| id)))))
}

/// A checkpoint that cannot be read is only a warning, because the daemon serves without it.
fn report_preload(output: &mut impl Write, preload: &Preload) -> io::Result<()> {
    let (set, owner, device) = (preload.label(), preload.owner_label(), preload.options.device);
    let mut print = |line: String| writeln!(output, "{}", table::printable(&line));
    match Checkpoint::open(&preload.source) {
        Ok(checkpoint) => {
            let files = checkpoint.describe_files();
            print(format!("Preload: {set} of user {owner}, on device {device}: {files}"))?;
            checkpoint.warnings.iter().try_for_each(|it| print(format!("Warning: {set}: {it}")))
        }
        Err(error) => print(format!("Warning: {set} cannot be preloaded: {error:#}")),
    }
}
