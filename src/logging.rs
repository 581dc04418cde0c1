//! The daemon's log: one line on stderr for each event, whatever its fields hold.

use std::fmt::{self, Debug};
use std::io::{self, IsTerminal};
use std::time::SystemTime;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde_json::Value;
use tracing::field::{Field, Visit};
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::EnvFilter;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::registry::LookupSpan;

use crate::systemd;
use crate::text::{printable, printable_json};

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    Text,
    Json,
}

pub fn start(filter: EnvFilter, format: Format) {
    tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_ansi(io::stderr().is_terminal())
        .with_writer(io::stderr)
        // Reporting a closed stderr on stderr would panic.
        .log_internal_errors(false)
        .event_format(Lines { format, to_journal: systemd::stderr_is_the_journal() })
        .init();
}

struct Lines {
    format: Format,
    /// The journal keeps its own times, and takes a line's priority from a prefix.
    to_journal: bool,
}

impl<S, N> FormatEvent<S, N> for Lines
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(
        &self,
        _: &FmtContext<'_, S, N>,
        mut line: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        let mut fields = Fields::default();
        event.record(&mut fields);
        let level = *event.metadata().level();
        let time = humantime::format_rfc3339_micros(SystemTime::now());
        let (priority, colour) = match level {
            Level::ERROR => (3, 31),
            Level::WARN => (4, 33),
            Level::INFO => (6, 32),
            _ => (7, 34),
        };
        if self.to_journal {
            write!(line, "<{priority}>")?;
        }
        if self.format == Format::Json {
            let mut object: serde_json::Map<_, _> =
                fields.others.into_iter().map(|(name, value)| (name.to_owned(), value)).collect();
            object.insert("time".into(), time.to_string().into());
            object.insert("level".into(), level.as_str().into());
            object.insert("target".into(), event.metadata().target().into());
            object.insert("message".into(), fields.message.into());
            return writeln!(line, "{}", printable_json(&Value::Object(object).to_string()));
        }
        if line.has_ansi_escapes() {
            write!(line, "\x1b[2m{time}\x1b[0m \x1b[{colour}m{level:>5}\x1b[0m ")?;
        } else if !self.to_journal {
            write!(line, "{time} {level:>5} ")?;
        }
        line.write_str(&printable(&fields.message))?;
        for (name, value) in fields.others {
            match value {
                Value::String(word) if is_one_word(&word) => write!(line, " {name}={word}")?,
                quoted => write!(line, " {name}={}", printable_json(&quoted.to_string()))?,
            }
        }
        writeln!(line)
    }
}

/// Whether the text can be written without quotes, and cannot be mistaken for more fields.
fn is_one_word(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|it| it.is_ascii_graphic() && !"\"=\\".contains(it))
}

#[derive(Default)]
struct Fields {
    message: String,
    others: Vec<(&'static str, Value)>,
}

impl Visit for Fields {
    fn record_debug(&mut self, field: &Field, value: &dyn Debug) {
        self.record_str(field, &format!("{value:?}"));
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        match field.name() {
            "message" => value.clone_into(&mut self.message),
            name => self.others.push((name, value.into())),
        }
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        // Many readers of JSON keep only 53 bits of a number, and would corrupt a lease id or a handle.
        let value = if value >> 53 == 0 { value.into() } else { value.to_string().into() };
        self.others.push((field.name(), value));
    }

    fn record_i64(&mut self, field: &Field, value: i64) {
        self.others.push((field.name(), value.into()));
    }

    fn record_bool(&mut self, field: &Field, value: bool) {
        self.others.push((field.name(), value.into()));
    }
}

/// Keeps a warning that clients can cause from flooding the log.
pub struct Throttle(Mutex<Option<Instant>>);

impl Throttle {
    const INTERVAL: Duration = Duration::from_secs(10);

    pub const fn new() -> Self {
        Self(Mutex::new(None))
    }

    pub fn allows(&self) -> bool {
        let mut last = self.0.lock();
        let is_due = last.is_none_or(|last| last.elapsed() >= Self::INTERVAL);
        if is_due {
            *last = Some(Instant::now());
        }
        is_due
    }
}
