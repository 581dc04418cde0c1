//! The table, and its JSON.

use std::io::{self, StdoutLock, Write};

use npud_text::table;
use serde_json::json;

use crate::rig::Rig;
use crate::row::{Figures, Outcome, Row};

type Outcomes = [(&'static Row, Outcome)];

fn is_met(rig: &Rig, row: &Row, figures: &Figures) -> Option<bool> {
    row.target.filter(|_| rig.shrink == 1).map(|target| target.is_met_by(figures))
}

pub fn write_json(output: &mut StdoutLock, rig: &Rig, outcomes: &Outcomes) -> io::Result<()> {
    let describe = |(row, outcome): &(&Row, Outcome)| {
        let (figures, skipped, error) = match outcome {
            Outcome::Measured(figures) => (Some(figures), None, None),
            Outcome::Skipped(reason) => (None, Some(reason), None),
            Outcome::Failed(error) => (None, None, Some(error)),
        };
        json!({
            "name": row.name,
            "what": row.what,
            "unit": row.unit,
            "value": figures.map(|it| it.value.value),
            "p50": figures.map(|it| it.value.p50),
            "p99": figures.map(|it| it.value.p99),
            "floor": figures.map(|it| it.floor.value),
            "floor_is": row.floor,
            "floor_p50": figures.map(|it| it.floor.p50),
            "floor_p99": figures.map(|it| it.floor.p99),
            "ratio": figures.map(Figures::ratio),
            "target": row.target.map(|target| target.to_string()),
            "met": figures.and_then(|it| is_met(rig, row, it)),
            "pinned": figures.map(|it| it.is_pinned),
            "note": figures.and_then(|it| it.note.as_ref()),
            "skipped": skipped,
            "error": error,
            "simulated": rig.direct.is_simulated(),
            "shrink": rig.shrink,
        })
    };
    writeln!(output, "{:#}", outcomes.iter().map(describe).collect::<serde_json::Value>())
}

pub fn write_table(output: &mut StdoutLock, rig: &Rig, outcomes: &Outcomes) -> io::Result<()> {
    write_heading(output, rig)?;
    let mut notes = Vec::new();
    let cells = |(row, outcome): &(&Row, Outcome)| {
        let (figures, verdict, note) = match outcome {
            Outcome::Measured(figures) => {
                let verdict = is_met(rig, row, figures).map(|met| if met { "yes" } else { "NO" });
                (Some(figures), verdict.unwrap_or_default(), figures.note.as_deref())
            }
            Outcome::Skipped(reason) => (None, "skipped", Some(*reason)),
            Outcome::Failed(error) => (None, "FAILED", Some(error.as_str())),
        };
        notes.extend(note.map(|note| format!("{}: {note}", row.name)));
        let [value, p50, p99, floor, ratio] = figures.map_or_else(Default::default, |it| {
            [it.value.value, it.value.p50, it.value.p99, it.floor.value, it.ratio()].map(number)
        });
        let target = row.target.map(|target| target.to_string()).unwrap_or_default();
        let [name, unit, verdict, floor_is] =
            [row.name, row.unit, verdict, row.floor].map(str::to_owned);
        [name, unit, value, p50, p99, floor, ratio, target, verdict, floor_is]
    };
    let header =
        ["ROW", "UNIT", "VALUE", "P50", "P99", "FLOOR", "RATIO", "TARGET", "MET", "FLOOR IS"];
    table::write(output, header, outcomes.iter().map(cells))?;
    writeln!(output)?;
    let pinned = outcomes.iter().filter_map(|(row, outcome)| {
        matches!(outcome, Outcome::Measured(figures) if figures.is_pinned).then_some(row.name)
    });
    notes.push(match pinned.collect::<Vec<_>>().join(", ") {
        names if names.is_empty() => "No thread was pinned.".to_owned(),
        names => format!("Threads were pinned to two cores for: {names}."),
    });
    for note in notes {
        writeln!(output, "{}", table::printable(&note))?;
    }
    writeln!(output, "`npud bench --help` says what each row measures.")
}

fn write_heading(output: &mut StdoutLock, rig: &Rig) -> io::Result<()> {
    let (chip, soc) = (rig.direct.physical_id, table::printable(&rig.direct.soc_name()));
    if rig.direct.is_simulated() {
        writeln!(
            output,
            "The broker's overhead on a simulated {soc}. This is not an NPU's speed."
        )?;
    } else {
        writeln!(output, "npud on chip {chip}, an {soc}.")?;
    }
    let cores = std::thread::available_parallelism()?;
    writeln!(output, "Medians of turns taken with each floor, on {cores} cores.")?;
    if cfg!(debug_assertions) {
        writeln!(output, "This is a debug build, which is many times slower.")?;
    }
    if rig.shrink > 1 {
        writeln!(output, "Counts and sizes are divided by {}.", rig.shrink)?;
    }
    writeln!(output)
}

fn number(value: f64) -> String {
    let decimals = [100.0, 10.0, 2.0].iter().filter(|&&step| value.abs() < step).count();
    format!("{value:.decimals$}")
}
