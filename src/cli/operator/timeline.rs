//! Trace records as Chrome's trace JSON, which Perfetto opens.
//!
//! Each chip is shown as a process with a track for each stream. The clients are another process.
//! Slices on one track must not overlap, so overlapping work is spread over several tracks.

use std::collections::{HashMap, HashSet};
use std::io::{self, Write};

use npud_client::{MarkKind, RecordKind as Kind, TraceBatch, TraceRecord};
use serde_json::{Value, json};

const CLIENTS: u32 = 1;

/// A time on a track.
#[derive(Clone, Copy)]
struct Point {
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
    /// Times are relative to this, because a JSON number cannot hold nanoseconds since 1970.
    epoch: Option<u64>,
    processes: HashSet<u32>,
    tracks: HashMap<(u32, String), Vec<Track>>,
    track_count: usize,
    flow_count: u64,
    /// The signals on each word. A wait's record can arrive first, so `finish` matches them up.
    signals: HashMap<u64, Vec<Point>>,
    waits: Vec<(Vec<u64>, Point, u64)>,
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
            let (time, name) = (first.completed_ns, format!("{} records lost", batch.dropped));
            let point = self.place(CLIENTS, "losses".to_owned(), time, time)?;
            self.emit(point, json!({"ph": "i", "s": "g", "name": name}))?;
        }
        batch.records.iter().try_for_each(|record| self.add_record(record))
    }

    fn add_record(&mut self, record: &TraceRecord) -> io::Result<()> {
        let (pid, done) = (record.device.map_or(CLIENTS, |device| device + 2), record.completed_ns);
        let stream = || match record.stream {
            0 => "calls with no stream".to_owned(),
            id => format!("stream {id}"),
        };
        match record.kind() {
            Kind::Unspecified | Kind::ApiEnter => Ok(()),
            Kind::ApiExit => self
                .slice(CLIENTS, format!("lease {}", record.lease), record.queued_ns, done, record)
                .map(drop),
            Kind::Allocation | Kind::Context | Kind::Stream | Kind::Ipc => {
                let point = self.place(pid, "lifecycle".to_owned(), done, done)?;
                self.emit(point, json!({"ph": "i", "name": format!("{}: {}", category(record), record.name), "args": details(record)}))?;
                if record.kind() != Kind::Allocation {
                    return Ok(());
                }
                self.emit(point, json!({"ph": "C", "name": "memory", "args": {"allocated bytes": record.allocated_bytes}}))
            }
            Kind::Marker if record.code != 0 => Ok(()),
            Kind::Marker => {
                // The marker takes 1 ns. Otherwise the flow to the next kernel would bind to it.
                let start = self.start_on_stream(pid, stream(), done);
                let point = self.place(pid, stream(), start, start + 1)?;
                let (id, text) = (format!("{:#x}", record.mark_id), &record.name);
                let range = |phase| json!({"ph": phase, "cat": stream(), "id": id, "name": text});
                let event = match record.mark() {
                    MarkKind::RangeStart => range("b"),
                    MarkKind::RangeEnd => range("e"),
                    MarkKind::Instant | MarkKind::Unspecified => {
                        json!({"ph": "i", "name": text, "args": details(record)})
                    }
                };
                self.emit(point, event)
            }
            Kind::Kernel | Kind::Copy | Kind::Fill | Kind::Signal | Kind::Wait => {
                let mut start = if record.submitted_ns == 0 { done } else { record.submitted_ns };
                if record.stream != 0 {
                    start = self.start_on_stream(pid, stream(), start);
                }
                let point = self.slice(pid, stream(), start, done, record)?;
                self.add_flows(record, point)
            }
        }
    }

    /// On a stream, work begins when the work before it has ended.
    fn start_on_stream(&self, pid: u32, track: String, earliest: u64) -> u64 {
        self.tracks.get(&(pid, track)).map_or(earliest, |tracks| earliest.max(tracks[0].busy_until))
    }

    fn add_flows(&mut self, record: &TraceRecord, point: Point) -> io::Result<()> {
        match record.kind() {
            Kind::Kernel => {
                let track = format!("launches of lease {}", record.lease);
                let launch = self.place(CLIENTS, track, record.queued_ns, record.queued_ns + 1)?;
                self.shortest_slice(launch, &record.name, "launch")?;
                self.flow("launch", launch, point)?;
            }
            Kind::Signal if record.code == 0 => record
                .words
                .iter()
                .for_each(|&word| self.signals.entry(word).or_default().push(point)),
            Kind::Wait if record.code == 0 => {
                self.waits.push((record.words.clone(), point, record.completed_ns))
            }
            _ => {}
        }
        Ok(())
    }

    /// Draws a flow to each wait, from the last signal on its words that began before the wait
    /// ended.
    pub fn finish(mut self) -> io::Result<()> {
        self.signals.values_mut().for_each(|signals| signals.sort_by_key(|signal| signal.time));
        for (words, wait, ended) in std::mem::take(&mut self.waits) {
            let last_on = |word| {
                let all = self.signals.get(word)?;
                all[..all.partition_point(|it| it.time <= ended)].last()
            };
            if let Some(&signal) = words.iter().filter_map(last_on).max_by_key(|signal| signal.time)
            {
                // Perfetto points a flow at the slice that begins later, and a wait may begin first.
                let woken = Point { time: ended.saturating_sub(1).max(wait.time), ..wait };
                self.shortest_slice(woken, "woken", "wake")?;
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
    ) -> io::Result<Point> {
        // A flow needs a slice that encloses its end.
        let end = end.max(start + 1);
        let point = self.place(pid, track, start, end)?;
        let duration = microseconds(end - start);
        self.emit(point, json!({"ph": "X", "dur": duration, "name": record.name, "cat": category(record), "args": details(record)}))?;
        Ok(point)
    }

    /// Adds a slice of 1 ns, to which the end of a flow can bind.
    fn shortest_slice(&mut self, point: Point, name: &str, category: &str) -> io::Result<()> {
        self.emit(point, json!({"ph": "X", "dur": microseconds(1), "name": name, "cat": category}))
    }

    fn flow(&mut self, name: &str, from: Point, to: Point) -> io::Result<()> {
        self.flow_count += 1;
        let id = self.flow_count;
        self.emit(from, json!({"ph": "s", "id": id, "name": name, "cat": name}))?;
        self.emit(to, json!({"ph": "f", "bp": "e", "id": id, "name": name, "cat": name}))
    }

    /// Finds a track of this name that is free from `start`, and reserves it until `end`.
    fn place(&mut self, pid: u32, name: String, start: u64, end: u64) -> io::Result<Point> {
        if self.processes.insert(pid) {
            self.write(&json!({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": format!("NPU {}", pid - 2)}}))?;
        }
        let tracks = self.tracks.entry((pid, name.clone())).or_default();
        if let Some(track) =
            tracks.iter_mut().find(|track| start == end || track.busy_until <= start)
        {
            track.busy_until = track.busy_until.max(end);
            return Ok(Point { pid, tid: track.tid, time: start });
        }
        self.track_count += 1;
        // Stay above the pids: Perfetto treats a tid that equals a pid as the main thread.
        let tid = 1000 + self.track_count;
        tracks.push(Track { tid, busy_until: end });
        self.write(&json!({"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": {"name": name}}))?;
        Ok(Point { pid, tid, time: start })
    }

    fn emit(&mut self, Point { pid, tid, time }: Point, mut event: Value) -> io::Result<()> {
        // Records arrive in order of completion, so a later record may have an earlier start.
        let epoch = *self.epoch.get_or_insert(time.saturating_sub(86_400_000_000_000));
        (event["pid"], event["tid"], event["ts"]) =
            (pid.into(), tid.into(), microseconds(time.saturating_sub(epoch)).into());
        self.write(&event)
    }

    fn write(&mut self, event: &Value) -> io::Result<()> {
        write!(self.output, ",\n{}", npud_text::printable_json(&event.to_string()))
    }
}

fn microseconds(nanoseconds: u64) -> f64 {
    nanoseconds as f64 / 1e3
}

fn category(record: &TraceRecord) -> String {
    record.kind().as_str_name().trim_start_matches("RECORD_KIND_").to_lowercase()
}

/// Ids are written as text, because a JSON number could lose bits.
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
