//! Reads the TOML file. Each value keeps its line number, for error messages.

use std::fmt::Display;
use std::fs::File as OsFile;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, ensure};
use toml::Spanned;
use toml::de::{DeTable, DeValue};

const MOST_BYTES: u64 = 4 << 20;

pub struct File {
    path: PathBuf,
    text: String,
}

/// A value, with its key for messages.
#[derive(Clone, Copy)]
pub struct Node<'a> {
    file: &'a File,
    pub key: &'a str,
    value: &'a Spanned<DeValue<'a>>,
}

impl File {
    pub fn read(path: &Path) -> anyhow::Result<Self> {
        let mut bytes = Vec::new();
        OsFile::open(path)
            .and_then(|file| file.take(MOST_BYTES + 1).read_to_end(&mut bytes))
            .with_context(|| format!("could not read {}", path.display()))?;
        ensure!(bytes.len() as u64 <= MOST_BYTES, "{} is over 4 MiB", path.display());
        let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
        let file = Self { path: path.to_owned(), text: text.into_owned() };
        match file.text.find(char::REPLACEMENT_CHARACTER).filter(|_| malformed) {
            Some(offset) => Err(file.error(offset, "this is not UTF-8; save the file as UTF-8")),
            None => Ok(file),
        }
    }

    pub fn parse(&self) -> anyhow::Result<DeTable<'_>> {
        DeTable::parse(&self.text).map(Spanned::into_inner).map_err(|error| {
            let offset = error.span().map_or(0, |span| span.start);
            let line = self.text.lines().nth(self.line(offset) - 1).unwrap_or_default().trim();
            let start: String = line.chars().take(80).collect();
            self.error(offset, format_args!("{}, in `{start}`", error.message()))
        })
    }

    /// The entries of `table` in the file's order. Each key must be one of `known`.
    pub fn entries<'a>(
        &'a self,
        table: &'a DeTable<'a>,
        known: &[&str],
        hint: impl Fn(&str) -> Option<String>,
    ) -> anyhow::Result<Vec<Node<'a>>> {
        let mut entries: Vec<_> = table.iter().collect();
        entries.sort_by_key(|(key, _)| key.span().start);
        let node = |(key, value): (&'a Spanned<_>, _)| {
            let name: &str = AsRef::as_ref(key.get_ref());
            if known.contains(&name) {
                return Ok(Node { file: self, key: name, value });
            }
            let advice = hint(name).unwrap_or_else(|| suggestion(name, known));
            Err(self.error(key.span().start, format_args!("unknown key `{name}`; {advice}")))
        };
        entries.into_iter().map(node).collect()
    }

    fn line(&self, offset: usize) -> usize {
        1 + self.text.bytes().take(offset).filter(|&byte| byte == b'\n').count()
    }

    fn place(&self, offset: usize) -> String {
        format!("{}, line {}", self.path.display(), self.line(offset))
    }

    fn error(&self, offset: usize, problem: impl Display) -> anyhow::Error {
        anyhow!("{}: {problem}", self.place(offset))
    }
}

pub fn near_match<'a>(word: &str, known: &[&'a str]) -> Option<&'a str> {
    let word: String = word.chars().take(64).flat_map(char::to_lowercase).collect();
    let similarity = |other: &str| strsim::jaro_winkler(&word, &other.to_lowercase());
    let nearest = known.iter().max_by(|one, other| similarity(one).total_cmp(&similarity(other)));
    nearest.copied().filter(|nearest| similarity(nearest) > 0.8)
}

/// Suggests the closest match for a misspelled word, or else lists all the choices.
pub fn suggestion(word: &str, known: &[&str]) -> String {
    match near_match(word, known) {
        Some(nearest) => format!("did you mean `{nearest}`?"),
        None => format!("expected one of {}", known.join(", ")),
    }
}

impl<'a> Node<'a> {
    pub fn place(self) -> String {
        self.file.place(self.value.span().start)
    }

    pub fn error(self, problem: impl Display) -> anyhow::Error {
        self.file.error(self.value.span().start, format_args!("`{}`: {problem}", self.key))
    }

    /// A string, or a number or a boolean as it was written.
    pub fn text(self) -> anyhow::Result<&'a str> {
        match self.value.get_ref() {
            DeValue::String(text) => Ok(text),
            DeValue::Integer(number) if number.radix() == 10 => Ok(number.as_str()),
            DeValue::Array(_) | DeValue::Table(_) => {
                Err(self.error("expected one value, not a list or a table"))
            }
            _ => Ok(&self.file.text[self.value.span()]),
        }
    }

    pub fn parse<T>(self, parse: fn(&str) -> Result<T, String>) -> anyhow::Result<T> {
        parse(self.text()?).map_err(|problem| self.error(problem))
    }

    /// The folder of the file.
    pub fn folder(self) -> PathBuf {
        self.file.path.with_file_name("")
    }

    /// A relative path is relative to the folder of the file.
    pub fn path(self) -> anyhow::Result<PathBuf> {
        match self.text()? {
            "" => Err(self.error("the path is empty")),
            path => Ok(self.folder().join(path)),
        }
    }

    /// A table's entries, as [`File::entries`] gives them.
    pub fn entries(
        self,
        known: &[&str],
        hint: impl Fn(&str) -> Option<String>,
    ) -> anyhow::Result<Vec<Self>> {
        match self.value.get_ref() {
            DeValue::Table(table) => self.file.entries(table, known, hint),
            _ => {
                Err(self.error(format_args!("expected a table that starts with [[{}]]", self.key)))
            }
        }
    }

    /// A list's items. One value counts as a list of one.
    pub fn items(self) -> Vec<Self> {
        match self.value.get_ref() {
            DeValue::Array(items) => items.iter().map(|value| Self { value, ..self }).collect(),
            _ => vec![self],
        }
    }
}
