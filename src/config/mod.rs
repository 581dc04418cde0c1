//! The daemon's configuration. A flag overrides a variable, which overrides the file.
//!
//! All three sources use the parser of [`Options`], so a new setting is just a new field there.

mod accounts;
mod chips;
mod file;
mod options;
mod preload;
mod rules;

use std::any::TypeId;
use std::collections::BTreeMap;
use std::error::Error;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

pub use accounts::{Accounts, key as account_key};
use anyhow::{Context, anyhow, bail, ensure};
pub use chips::ChipSelection;
use clap::builder::{BoolishValueParser, ValueParser};
use clap::parser::ValueSource;
use clap::{Arg, ArgMatches, Args, Command, FromArgMatches};
use file::{File, Node};
pub use options::Options;
pub use preload::Preload;

use crate::broker::Policy;
use crate::rpc::Tls;

/// The settings that a reload applies, in addition to the rules.
const TLS_FILES: [&str; 4] = ["server-cert", "server-key", "client-ca", "client-crl"];

/// A failure that only a change of the configuration can end, so starting again would not help.
#[derive(Debug, thiserror::Error)]
#[error("{0:#}")]
pub struct Misconfigured(pub anyhow::Error);

/// The settings that the command line gave.
#[derive(Clone)]
pub struct Flags(ArgMatches);

impl Flags {
    pub fn parse(words: &[OsString]) -> anyhow::Result<Self> {
        Ok(Self(parser().try_get_matches_from(words)?))
    }
}

impl FromArgMatches for Flags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        Ok(Self(matches.clone()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        self.0 = matches.clone();
        Ok(())
    }
}

impl Args for Flags {
    fn augment_args(command: Command) -> Command {
        Options::augment_args(command)
    }

    fn augment_args_for_update(command: Command) -> Command {
        Options::augment_args_for_update(command)
    }
}

pub struct Config {
    pub options: Options,
    /// The settings that were given, by key. A setting that has its default is absent.
    pub stated: BTreeMap<String, Stated>,
}

/// What only the daemon reads. A reload replaces all of it but the chips.
pub struct Access {
    pub chips: ChipSelection,
    pub policy: Policy,
    pub tls: Option<Tls>,
    pub preloads: Vec<Preload>,
    /// Likely mistakes that do not stop the daemon.
    pub warnings: Vec<String>,
    /// The users and groups that the file names. A start does not fail for an unknown one.
    pub accounts: Accounts,
}

impl Access {
    /// Returns the warnings that it has logged.
    pub fn log_warnings(&self) -> Vec<String> {
        let warnings = [&self.accounts.warnings()[..], &self.warnings].concat();
        warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        warnings
    }
}

pub struct Stated {
    pub values: Vec<OsString>,
    /// The flag, the variable, or the file and the line.
    pub place: String,
    source: Source,
}

#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Source {
    File,
    Variable,
    Flag,
}

impl Config {
    pub fn load(path: Option<&Path>, flags: &Flags) -> anyhow::Result<(Self, Access)> {
        let mut accounts = Accounts::default();
        let read_tables = |entries: &[Node<'_>], settings: &[&str]| {
            let policy = rules::policy(entries, settings, &mut accounts)?;
            Ok((policy, preload::read(entries, settings, &mut accounts)?))
        };
        let (config, (policy, preloads)) = Self::read(path, flags, read_tables)?;
        let (chips, mut warnings) = (ChipSelection::of(&config)?, misspelled_variables());
        let tls = config.load_tls(&mut warnings)?;
        Ok((config, Access { chips, policy, tls, preloads, warnings, accounts }))
    }

    /// Reads no rule and no certificate, because a keeper must start whatever is wrong with those.
    pub fn load_settings(path: Option<&Path>, flags: &Flags) -> anyhow::Result<Self> {
        Self::read(path, flags, |_, _| Ok(())).map(|(config, ())| config)
    }

    fn read<Rules>(
        path: Option<&Path>,
        flags: &Flags,
        read_rules: impl FnOnce(&[Node<'_>], &[&str]) -> anyhow::Result<Rules>,
    ) -> anyhow::Result<(Self, Rules)> {
        let parser = parser();
        let file = path.map(File::read).transpose()?;
        let table = file.as_ref().map(File::parse).transpose()?;
        let keys: Vec<_> = parser.get_arguments().map(key).collect();
        let entries = match (&file, &table) {
            (Some(file), Some(table)) => file.entries(
                table,
                &[&keys[..], &rules::TABLES, &[preload::TABLE]].concat(),
                rules::misplaced_key_hint,
            )?,
            _ => Vec::new(),
        };

        let mut stated = BTreeMap::new();
        for arg in parser.get_arguments() {
            let entry = entries.iter().find(|entry| entry.key == key(arg));
            let in_file = entry.map(|&entry| from_file(arg, entry)).transpose()?;
            let setting = match from_flag(arg, flags) {
                None => from_variable(arg)?.or(in_file),
                flag => flag,
            };
            stated.extend(setting.map(|setting| (key(arg).to_owned(), setting)));
        }
        let rules = read_rules(&entries, &keys)?;
        resolve_conflicts(&parser, &mut stated)?;
        let config = Self { options: parse(parser, &stated)?, stated };
        config.check().map(|()| (config, rules))
    }

    fn load_tls(&self, warnings: &mut Vec<String>) -> anyhow::Result<Option<Tls>> {
        let Options { listen, server_cert, server_key, client_ca, client_crl, .. } = &self.options;
        let Some(address) = listen else { return Ok(None) };
        let (Some(cert), Some(key), Some(ca)) = (server_cert, server_key, client_ca) else {
            let lacking = TLS_FILES[..3].iter().filter(|&&key| !self.stated.contains_key(key));
            let lacking = lacking.map(|key| format!("`{key}`")).collect::<Vec<_>>().join(", ");
            bail!(
                "{}: listening on {address} takes mutual TLS; set {lacking}",
                self.stated["listen"].place
            );
        };
        Tls::load(cert, key, ca, client_crl.as_deref(), warnings).map(Some)
    }

    /// Checks the rules that involve more than one setting.
    fn check(&self) -> anyhow::Result<()> {
        for key in ["sim-devices", "sim-twins"] {
            // The simulator's library reads the same variables, when `cann-dir` loads it.
            if let Some(setting) = self.stated.get(key).filter(|it| it.source != Source::Variable) {
                ensure!(self.options.sim, "{}: `{key}` needs --sim", setting.place);
            }
        }
        Ok(())
    }

    /// The keys that have changed since `earlier`, and that a reload cannot apply.
    pub fn needing_restart<'a>(&'a self, earlier: &'a Self) -> Vec<String> {
        let values = |config: &'a Self, key| config.stated.get(key).map(|it| &it.values);
        let mut keys: Vec<_> = self.stated.keys().chain(earlier.stated.keys()).collect();
        keys.sort();
        keys.dedup();
        keys.into_iter()
            .filter(|&key| values(self, key) != values(earlier, key))
            .filter(|key| !TLS_FILES.contains(&key.as_str()))
            .cloned()
            .collect()
    }
}

/// The names of all the variables that configure the daemon.
pub fn variables() -> Vec<String> {
    parser().get_arguments().map(variable).chain(["NPUD_CONFIG".to_owned()]).collect()
}

fn misspelled_variables() -> Vec<String> {
    const PREFIX: &str = "NPUD_";
    // These belong to clients, to child processes, or to the simulator, which checks its own.
    const OTHERS: [&str; 4] = ["ADDRESS", "TLS_", "SIM_", "PARENT_PID"];
    let known = variables();
    // With the prefix, any two names would look similar.
    let known: Vec<_> = known.iter().filter_map(|name| name.strip_prefix(PREFIX)).collect();
    let warning = |(name, _): (OsString, _)| {
        let rest = name.to_str()?.strip_prefix(PREFIX)?;
        if known.contains(&rest) || OTHERS.iter().any(|start| rest.starts_with(start)) {
            return None;
        }
        let meant = file::near_match(rest, &known)?;
        Some(format!("the variable {name:?} is ignored; did you mean `{PREFIX}{meant}`?"))
    };
    std::env::vars_os().filter_map(warning).collect()
}

fn parser() -> Command {
    Options::augment_args(Command::new("serve").no_binary_name(true))
}

fn key(arg: &Arg) -> &str {
    arg.get_long().unwrap_or_default()
}

fn variable(arg: &Arg) -> String {
    format!("NPUD_{}", key(arg).to_uppercase().replace('-', "_"))
}

fn is_switch(arg: &Arg) -> bool {
    !arg.get_action().takes_values()
}

fn is_list(arg: &Arg) -> bool {
    matches!(arg.get_action(), clap::ArgAction::Append)
}

fn from_flag(arg: &Arg, Flags(matches): &Flags) -> Option<Stated> {
    let id = arg.get_id().as_str();
    (matches.value_source(id)? == ValueSource::CommandLine).then(|| Stated {
        values: matches.get_raw(id).into_iter().flatten().map(OsStr::to_owned).collect(),
        place: format!("--{}", key(arg)),
        source: Source::Flag,
    })
}

fn from_variable(arg: &Arg) -> anyhow::Result<Option<Stated>> {
    let place = variable(arg);
    let Some(value) = std::env::var_os(&place).filter(|value| !value.is_empty()) else {
        return Ok(None);
    };
    let values = checked(arg, &value).context(place.clone())?;
    Ok(Some(Stated { values, place, source: Source::Variable }))
}

fn from_file(arg: &Arg, entry: Node<'_>) -> anyhow::Result<Stated> {
    let is_path = arg.get_value_parser().type_id() == TypeId::of::<PathBuf>();
    let mut values = Vec::new();
    for item in if is_list(arg) { entry.items() } else { vec![entry] } {
        let value = if is_path { item.path()?.into_os_string() } else { item.text()?.into() };
        values.extend(checked(arg, &value).map_err(|problem| item.error(problem))?);
    }
    Ok(Stated { values, place: entry.place(), source: Source::File })
}

/// Parses a single value, so that an error can name its source. The value of a switch is returned
/// as `true` or `false`.
fn checked(arg: &Arg, value: &OsStr) -> anyhow::Result<Vec<OsString>> {
    let parser = match is_switch(arg) {
        true => ValueParser::new(BoolishValueParser::new()),
        false => arg.get_value_parser().clone(),
    };
    let alone = Arg::new("value")
        .value_parser(parser)
        .action(clap::ArgAction::Append)
        .value_delimiter(arg.get_value_delimiter());
    let command = Command::new("serve").no_binary_name(true).arg(alone);
    let matches = command.try_get_matches_from([OsStr::new("--"), value]).map_err(|error| {
        let choices = arg.get_possible_values();
        let choices: Vec<_> = choices.iter().map(|choice| choice.get_name()).collect();
        let why = match error.source() {
            _ if is_switch(arg) => "expected true or false".to_owned(),
            _ if !choices.is_empty() => file::suggestion(&value.to_string_lossy(), &choices),
            Some(cause) => cause.to_string(),
            None => error.kind().to_string(),
        };
        anyhow!("{value:?} is not valid: {why}")
    })?;
    Ok(match is_switch(arg) {
        true => vec![(matches.get_one("value") == Some(&true)).to_string().into()],
        false => matches.get_raw("value").into_iter().flatten().map(OsStr::to_owned).collect(),
    })
}

impl Stated {
    fn is_off(&self, arg: &Arg) -> bool {
        is_switch(arg) && self.values == ["false"]
    }
}

/// When two settings conflict, keeps the setting whose source has the higher priority.
fn resolve_conflicts(
    parser: &Command,
    stated: &mut BTreeMap<String, Stated>,
) -> anyhow::Result<()> {
    for one in parser.get_arguments() {
        for other in parser.get_arg_conflicts_with(one) {
            let active = |arg| stated.get(key(arg)).filter(|setting| !setting.is_off(arg));
            let (Some(first), Some(second)) = (active(one), active(other)) else { continue };
            if first.source == second.source {
                let (one, other) = (key(one), key(other));
                bail!("{}: `{one}` cannot be used with `{other}` ({})", first.place, second.place);
            }
            let weaker = if first.source < second.source { one } else { other };
            stated.remove(key(weaker));
        }
    }
    Ok(())
}

fn parse(parser: Command, stated: &BTreeMap<String, Stated>) -> anyhow::Result<Options> {
    let mut words = Vec::new();
    for arg in parser.get_arguments() {
        let Some(setting) = stated.get(key(arg)).filter(|it| !it.is_off(arg)) else { continue };
        for value in &setting.values {
            let mut word = OsString::from(format!("--{}", key(arg)));
            if !is_switch(arg) {
                word.extend([OsStr::new("="), value]);
            }
            words.push(word);
        }
    }
    Ok(Options::from_arg_matches(&parser.try_get_matches_from(words)?)?)
}
