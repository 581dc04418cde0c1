//! The results: for a terminal, as JSON, and as a file for a bug report.

use std::fmt::{self, Display};
use std::io::{self, Write};
use std::time::SystemTime;

use npud_text::printable;
use serde::{Deserialize, Serialize};

use crate::checks::Check;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Verdict {
    Pass,
    Fail,
    /// This chip or this CANN lacks the feature, and the daemon works without it.
    Unsupported,
    Skipped,
    Interrupted,
    /// The selftest was interrupted before this check.
    NotRun,
}

/// Pairs of a name and a value, such as versions.
pub type Facts = Vec<(String, String)>;

#[derive(Serialize, Deserialize)]
pub struct Outcome {
    pub verdict: Verdict,
    pub detail: String,
    pub facts: Facts,
}

impl Outcome {
    pub fn new(verdict: Verdict, detail: impl ToString) -> Self {
        Self { verdict, detail: detail.to_string(), facts: Facts::new() }
    }
}

#[derive(Serialize)]
pub struct Entry {
    name: &'static str,
    claim: &'static str,
    result: Verdict,
    pub detail: String,
}

impl Display for Entry {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let result = match self.result {
            Verdict::Pass => "pass",
            Verdict::Fail => "FAIL",
            Verdict::Unsupported => "unsupported",
            Verdict::Skipped => "skipped",
            Verdict::Interrupted => "INTERRUPTED",
            Verdict::NotRun => "not run",
        };
        write!(formatter, "{result:<12}{:<20}{}", self.name, self.claim)?;
        match self.detail.as_str() {
            "" => Ok(()),
            detail => write!(formatter, "\n{:32}- {}", "", printable(detail)),
        }
    }
}

#[derive(Serialize)]
pub struct Report {
    #[serde(serialize_with = "as_map")]
    facts: Facts,
    checks: Vec<Entry>,
}

fn as_map<S: serde::Serializer>(facts: &Facts, output: S) -> Result<S::Ok, S::Error> {
    output.collect_map(facts.iter().map(|(name, value)| (name, value)))
}

impl Default for Report {
    fn default() -> Self {
        let system = rustix::system::uname();
        let (release, machine) = (system.release(), system.machine());
        let facts = [
            ("npud", env!("CARGO_PKG_VERSION").to_owned()),
            ("time", humantime::format_rfc3339_seconds(SystemTime::now()).to_string()),
            ("linux", format!("{} {}", release.to_string_lossy(), machine.to_string_lossy())),
            ("page_bytes", rustix::param::page_size().to_string()),
        ];
        Self { facts: facts.map(|(name, value)| (name.to_owned(), value)).into(), checks: vec![] }
    }
}

impl Report {
    pub fn add(&mut self, check: &Check, Outcome { verdict, detail, facts }: Outcome) -> &Entry {
        self.facts.extend(facts);
        self.checks.push(Entry { name: check.name, claim: check.claim, result: verdict, detail });
        &self.checks[self.checks.len() - 1]
    }

    pub fn with(&self, verdict: Verdict) -> impl Iterator<Item = &'static str> {
        self.checks.iter().filter(move |entry| entry.result == verdict).map(|entry| entry.name)
    }

    pub fn summary(&self) -> String {
        let [passed, failed, unsupported, skipped] =
            [Verdict::Pass, Verdict::Fail, Verdict::Unsupported, Verdict::Skipped]
                .map(|verdict| self.with(verdict).count());
        let unfinished =
            match [Verdict::Interrupted, Verdict::NotRun].map(|it| self.with(it).count()) {
                [0, 0] => String::new(),
                [interrupted, not_run] => format!(", {interrupted} interrupted, {not_run} not run"),
            };
        format!(
            "{passed} passed, {failed} failed, {unsupported} unsupported, {skipped} skipped{unfinished}."
        )
    }

    pub fn write_bug_report(&self, output: &mut impl Write) -> io::Result<()> {
        for (name, value) in &self.facts {
            writeln!(output, "{name}: {}", printable(value))?;
        }
        writeln!(output)?;
        self.checks.iter().try_for_each(|entry| writeln!(output, "{entry}"))?;
        writeln!(output, "\n{}", self.summary())
    }
}
