//! The form of the log: one line for each event, whatever its fields hold.

use std::fmt::Debug;
use std::time::SystemTime;

use serde_json::Value;
use tracing::Level;
use tracing::field::{Field, Visit};

use crate::text::{printable, printable_json};

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    Text,
    Json,
}

#[derive(Clone, Copy)]
pub struct Lines {
    pub format: Format,
    /// The journal keeps its own times, and takes a line's priority from a prefix.
    pub to_journal: bool,
    pub coloured: bool,
}

impl Lines {
    pub fn format(self, level: Level, target: &str, fields: Fields) -> String {
        let time = humantime::format_rfc3339_micros(SystemTime::now());
        let (priority, colour) = match level {
            Level::ERROR => (3, 31),
            Level::WARN => (4, 33),
            Level::INFO => (6, 32),
            _ => (7, 34),
        };
        let mut line = if self.to_journal { format!("<{priority}>") } else { String::new() };
        if self.format == Format::Json {
            let mut object: serde_json::Map<_, _> =
                fields.others.into_iter().map(|(name, value)| (name.to_owned(), value)).collect();
            object.insert("time".into(), time.to_string().into());
            object.insert("level".into(), level.as_str().into());
            object.insert("target".into(), target.into());
            object.insert("message".into(), fields.message.into());
            return format!("{line}{}\n", printable_json(&Value::Object(object).to_string()));
        }
        if self.coloured {
            line += &format!("\x1b[2m{time}\x1b[0m \x1b[{colour}m{level:>5}\x1b[0m ");
        } else if !self.to_journal {
            line += &format!("{time} {level:>5} ");
        }
        line.push_str(&printable(&fields.message));
        for (name, value) in fields.others {
            line += &match value {
                Value::String(word) if is_one_word(&word) => format!(" {name}={word}"),
                quoted => format!(" {name}={}", printable_json(&quoted.to_string())),
            };
        }
        line + "\n"
    }
}

/// Whether the text can be written without quotes, and cannot be mistaken for more fields.
fn is_one_word(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|it| it.is_ascii_graphic() && !"\"=\\".contains(it))
}

#[derive(Default)]
pub struct Fields {
    message: String,
    pub others: Vec<(&'static str, Value)>,
}

impl Fields {
    pub fn of(message: impl Into<String>) -> Self {
        Self { message: message.into(), others: Vec::new() }
    }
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
