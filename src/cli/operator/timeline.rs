//! Trace records as Chrome's trace JSON, which Perfetto opens.
//!
//! Each chip is a process with a track for each stream, and the clients are one more. Slices on a
//! track must not overlap, so work that may is spread over as many tracks as it needs.

use std::collections::{HashMap, HashSet};
use std::io::{self, Write};

use npud_client::{MarkKind, RecordKind as Kind, TraceBatch, TraceRecord};
use serde_json::{Value, json};

const CLIENTS: u32 = 1;

/// A moment on a track.
#[derive(Clone, Copy)]
struct Spot {
    pid: u32,
    tid: usize,
    time: u64,
}

struct Track {
    tid: usize,
    busy_until: u64,
}

pub struct Timeline<W> {
    output: W,
    /// JSON's numbers could not hold nanoseconds since 1970.
    epoch: Option<u64>,
    processes: HashSet<u32>,
    tracks: HashMap<(u32, String), Vec<Track>>,
    track_count: usize,
    flow_count: u64,
    /// By word. A wait's record can come before its signal's, so these are joined at the end.
    signals: HashMap<u64, Vec<Spot>>,
    waits: Vec<(Vec<u64>, Spot, u64)>,
}

impl<W: Write> Timeline<W> {
    pub fn new(mut output: W) -> io::Result<Self> {
        let first =
            json!({"ph": "M", "name": "process_name", "pid": CLIENTS, "args": {"name": "Clients"}});
        write!(output, "{{\"displayTimeUnit\":\"ns\",\"traceEvents\":[\n{first}")?;
        let processes = HashSet::from([CLIENTS]);
        let (tracks, signals, waits) = Default::default();
        Ok(Self {
            output,
            epoch: None,
            processes,
            tracks,
            track_count: 0,
            flow_count: 0,
            signals,
            waits,
        })
    }

    pub fn add(&mut self, batch: TraceBatch) -> io::Result<()> {
        if let Some(first) = batch.records.first().filter(|_| batch.dropped > 0) {
            let spot =
                self.place(CLIENTS, "losses".to_owned(), first.completed_ns, first.completed_ns)?;
            self.emit(
                spot,
                json!({"ph": "i", "s": "g", "name": format!("{} records lost", batch.dropped)}),
            )?;
        }
        batch.records.iter().try_for_each(|record| self.add_record(record))
    }

    fn add_record(&mut self, record: &TraceRecord) -> io::Result<()> {
        let (pid, done) = (record.device.map_or(CLIENTS, |device| device + 2), record.completed_ns);
        let stream = || {
            if record.stream == 0 {
                "calls with no stream".to_owned()
            } else {
                format!("stream {}", record.stream)
            }
        };
        match record.kind() {
            Kind::Unspecified | Kind::ApiEnter => Ok(()),
            Kind::ApiExit => self
                .slice(CLIENTS, format!("lease {}", record.lease), record.queued_ns, done, record)
                .map(drop),
            Kind::Allocation | Kind::Context | Kind::Stream | Kind::Ipc => {
                let spot = self.place(pid, "lifecycle".to_owned(), done, done)?;
                self.emit(spot, json!({"ph": "i", "name": format!("{}: {}", category(record), record.name), "args": details(record)}))?;
                if record.kind() != Kind::Allocation {
                    return Ok(());
                }
                self.emit(spot, json!({"ph": "C", "name": "memory", "args": {"allocated bytes": record.allocated_bytes}}))
            }
            Kind::Marker if record.code != 0 => Ok(()),
            Kind::Marker => {
                // It takes a moment, or a flow to the kernel behind it would bind to it.
                let start = self.start_on_stream(pid, stream(), done);
                let spot = self.place(pid, stream(), start, start + 1)?;
                let (id, text) = (format!("{:#x}", record.mark_id), &record.name);
                self.emit(
                    spot,
                    match record.mark() {
                        MarkKind::RangeStart => {
                            json!({"ph": "b", "cat": stream(), "id": id, "name": text})
                        }
                        MarkKind::RangeEnd => {
                            json!({"ph": "e", "cat": stream(), "id": id, "name": text})
                        }
                        MarkKind::Instant | MarkKind::Unspecified => {
                            json!({"ph": "i", "name": text, "args": details(record)})
                        }
                    },
                )
            }
            Kind::Kernel | Kind::Copy | Kind::Fill | Kind::Signal | Kind::Wait => {
                let mut start = if record.submitted_ns == 0 { done } else { record.submitted_ns };
                if record.stream != 0 {
                    start = self.start_on_stream(pid, stream(), start);
                }
                let spot = self.slice(pid, stream(), start, done, record)?;
                self.connect(record, spot)
            }
        }
    }

    /// On a stream, work begins when the work before it has ended.
    fn start_on_stream(&self, pid: u32, track: String, earliest: u64) -> u64 {
        self.tracks.get(&(pid, track)).map_or(earliest, |tracks| earliest.max(tracks[0].busy_until))
    }

    fn connect(&mut self, record: &TraceRecord, spot: Spot) -> io::Result<()> {
        match record.kind() {
            Kind::Kernel => {
                let track = format!("launches of lease {}", record.lease);
                let launch = self.place(CLIENTS, track, record.queued_ns, record.queued_ns + 1)?;
                self.moment(launch, &record.name, "launch")?;
                self.flow("launch", launch, spot)?;
            }
            Kind::Signal if record.code == 0 => record
                .words
                .iter()
                .for_each(|&word| self.signals.entry(word).or_default().push(spot)),
            Kind::Wait if record.code == 0 => {
                self.waits.push((record.words.clone(), spot, record.completed_ns))
            }
            _ => {}
        }
        Ok(())
    }

    /// Draws a flow to each wait from the last signal on its words that began before it ended.
    pub fn finish(mut self) -> io::Result<()> {
        self.signals.values_mut().for_each(|signals| signals.sort_by_key(|signal| signal.time));
        for (words, wait, ended) in std::mem::take(&mut self.waits) {
            let last_on = |word| {
                self.signals
                    .get(word)
                    .and_then(|all| all[..all.partition_point(|it| it.time <= ended)].last())
            };
            if let Some(&signal) = words.iter().filter_map(last_on).max_by_key(|signal| signal.time)
            {
                // Perfetto points a flow at the slice that begins later, and a wait may begin first.
                let woken = Spot { time: ended.saturating_sub(1).max(wait.time), ..wait };
                self.moment(woken, "woken", "wake")?;
                self.flow("signal", signal, woken)?;
            }
        }
        writeln!(self.output, "\n]}}")?;
        self.output.flush()
    }

    fn slice(
        &mut self,
        pid: u32,
        track: String,
        start: u64,
        end: u64,
        record: &TraceRecord,
    ) -> io::Result<Spot> {
        // A flow needs a slice that encloses its end.
        let end = end.max(start + 1);
        let spot = self.place(pid, track, start, end)?;
        let duration = microseconds(end - start);
        self.emit(spot, json!({"ph": "X", "dur": duration, "name": record.name, "cat": category(record), "args": details(record)}))?;
        Ok(spot)
    }

    /// The shortest slice, for a flow's end to bind to.
    fn moment(&mut self, spot: Spot, name: &str, category: &str) -> io::Result<()> {
        self.emit(spot, json!({"ph": "X", "dur": microseconds(1), "name": name, "cat": category}))
    }

    fn flow(&mut self, name: &str, from: Spot, to: Spot) -> io::Result<()> {
        self.flow_count += 1;
        self.emit(from, json!({"ph": "s", "id": self.flow_count, "name": name, "cat": name}))?;
        self.emit(
            to,
            json!({"ph": "f", "bp": "e", "id": self.flow_count, "name": name, "cat": name}),
        )
    }

    /// Finds a track of this name that is free from `start` on, and takes it until `end`.
    fn place(&mut self, pid: u32, name: String, start: u64, end: u64) -> io::Result<Spot> {
        if self.processes.insert(pid) {
            self.write(&json!({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": format!("NPU {}", pid - 2)}}))?;
        }
        let tracks = self.tracks.entry((pid, name.clone())).or_default();
        if let Some(track) =
            tracks.iter_mut().find(|track| start == end || track.busy_until <= start)
        {
            track.busy_until = track.busy_until.max(end);
            return Ok(Spot { pid, tid: track.tid, time: start });
        }
        self.track_count += 1;
        // Clear of the pids, which Perfetto takes for their processes' main threads.
        let tid = 1000 + self.track_count;
        tracks.push(Track { tid, busy_until: end });
        self.write(&json!({"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": {"name": name}}))?;
        Ok(Spot { pid, tid, time: start })
    }

    fn emit(&mut self, Spot { pid, tid, time }: Spot, mut event: Value) -> io::Result<()> {
        // Records come as they end, so one may have begun a while before the first.
        let epoch = *self.epoch.get_or_insert(time.saturating_sub(86_400_000_000_000));
        (event["pid"], event["tid"], event["ts"]) =
            (pid.into(), tid.into(), microseconds(time.saturating_sub(epoch)).into());
        self.write(&event)
    }

    fn write(&mut self, event: &Value) -> io::Result<()> {
        write!(self.output, ",\n{}", crate::text::printable_json(&event.to_string()))
    }
}

fn microseconds(nanoseconds: u64) -> f64 {
    nanoseconds as f64 / 1e3
}

fn category(record: &TraceRecord) -> String {
    record.kind().as_str_name().trim_start_matches("RECORD_KIND_").to_lowercase()
}

/// Ids go as text, which keeps all their bits.
fn details(record: &TraceRecord) -> Value {
    let numbers = [
        ("correlation", record.correlation_id),
        ("command", record.command_number),
        ("external id", record.external_id),
        ("lease", record.lease),
        ("stream", record.stream),
        ("bytes", record.size_bytes),
    ];
    let set = numbers
        .into_iter()
        .filter(|(_, number)| *number != 0)
        .map(|(key, number)| (key, number.to_string()));
    set.chain((record.code != 0).then(|| ("error", record.reason.clone()))).collect()
}
