//! Listings, as text for a terminal or as JSON.

use std::io::{self, BufWriter, Write};
use std::time::{Duration, SystemTime};

use console::{Alignment, measure_text_width, pad_str};
use serde::Serialize;

pub use crate::printable;
use crate::printable_json;

pub fn size(bytes: u64) -> String {
    bytesize::ByteSize(bytes).display().iec().to_string()
}

/// For a column that is mostly zeros.
pub fn size_or_dash(bytes: u64) -> String {
    if bytes == 0 { "-".to_owned() } else { size(bytes) }
}

pub fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or_else(|| "-".to_owned(), |value| value.to_string())
}

pub fn list(numbers: impl IntoIterator<Item = u32>) -> String {
    let numbers: Vec<_> = numbers.into_iter().map(|number| number.to_string()).collect();
    or_dash((!numbers.is_empty()).then(|| numbers.join(",")))
}

/// Formats an age in its two largest units.
pub fn age(age: Duration) -> String {
    match age.as_secs() {
        seconds @ ..60 => format!("{seconds}s"),
        seconds @ ..3600 => format!("{}m{:02}s", seconds / 60, seconds % 60),
        seconds @ ..86_400 => format!("{}h{:02}m", seconds / 3600, seconds / 60 % 60),
        seconds => format!("{}d{:02}h", seconds / 86_400, seconds / 3600 % 24),
    }
}

/// A time in RFC 3339, and how long ago it was.
pub fn time_and_age(time: Option<prost_types::Timestamp>) -> Option<(String, Duration)> {
    let time = SystemTime::try_from(time?).ok()?;
    Some((humantime::format_rfc3339_seconds(time).to_string(), time.elapsed().unwrap_or_default()))
}

/// An absent time counts as 0.
pub fn seconds(time: Option<prost_types::Duration>) -> f64 {
    time.and_then(|time| Duration::try_from(time).ok()).unwrap_or_default().as_secs_f64()
}

/// Prints `value` as JSON if `json` is set, or else what `text` writes.
pub fn print<T: Serialize>(
    json: bool,
    value: T,
    text: impl FnOnce(&mut BufWriter<io::Stdout>, T) -> io::Result<()>,
) -> anyhow::Result<()> {
    let mut output = BufWriter::new(io::stdout());
    if json {
        writeln!(output, "{}", printable_json(&serde_json::to_string_pretty(&value)?))?;
    } else {
        text(&mut output, value)?;
    }
    Ok(output.flush()?)
}

/// Writes rows as aligned columns.
pub fn write<const COLUMNS: usize>(
    output: &mut impl Write,
    header: [&str; COLUMNS],
    rows: impl Iterator<Item = [String; COLUMNS]>,
) -> io::Result<()> {
    /// One long cell should not widen every row.
    const WIDEST_COLUMN: usize = 80;
    let rows: Vec<_> = std::iter::once(header.map(str::to_owned))
        .chain(rows.map(|row| row.map(|cell| printable(&cell))))
        .collect();
    let widths: [usize; COLUMNS] = std::array::from_fn(|column| {
        let widest = rows.iter().map(|row| measure_text_width(&row[column])).max();
        widest.unwrap_or(0).min(WIDEST_COLUMN)
    });
    for row in rows {
        let padded = |(cell, width)| pad_str(cell, width, Alignment::Left, None);
        let cells: Vec<_> = row.iter().map(String::as_str).zip(widths).map(padded).collect();
        writeln!(output, "{}", cells.join("  ").trim_end())?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wide_characters_keep_the_columns_aligned() {
        let mut output = Vec::new();
        let rows = [["模型", "1"], ["a\nb", "2"]].map(|row| row.map(String::from));
        write(&mut output, ["N", "X"], rows.into_iter()).unwrap();
        assert_eq!(String::from_utf8(output).unwrap(), "N     X\n模型  1\na\\nb  2\n");
    }

    #[test]
    fn an_age_has_two_units() {
        let ages = [59, 61, 3660, 90_000].map(|seconds| age(Duration::from_secs(seconds)));
        assert_eq!(ages, ["59s", "1m01s", "1h01m", "1d01h"]);
    }
}
