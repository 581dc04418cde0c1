//! The daemon's log. Logging only queues a line, so a blocked stderr stops no thread of the daemon.

mod lines;
mod queue;

use std::backtrace::{Backtrace, BacktraceStatus};
use std::io::{self, IsTerminal};
use std::time::{Duration, Instant};
use std::{panic, thread};

use parking_lot::Mutex;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::layer::{Context, SubscriberExt};
use tracing_subscriber::util::SubscriberInitExt;
use tracing_subscriber::{EnvFilter, Layer};

pub use lines::Format;

use self::lines::{Fields, Lines};
use self::queue::{Class, Queue};
use crate::systemd;

/// The last lines get this long to reach stderr. It fits in the time that a stop has.
pub const FLUSH_TIME: Duration = Duration::from_millis(300);
/// A stderr that is slow but not blocked gets that time up to this often.
const FLUSH_ROUNDS: usize = 4;

static QUEUE: Queue = Queue::new();

pub fn start(filter: EnvFilter, format: Format) -> io::Result<()> {
    let (to_journal, coloured) = (systemd::stderr_is_the_journal(), io::stderr().is_terminal());
    let lines = Lines { format, to_journal, coloured };
    QUEUE.start(move |dropped| {
        let mut fields = Fields::of("stderr did not keep up, so some log lines were dropped");
        fields.others.push(("dropped", dropped.into()));
        lines.format(Level::WARN, module_path!(), fields)
    })?;
    tracing_subscriber::registry().with(filter).with(lines).init();
    // The default hook writes to stderr itself. This line passes no filter, as that report did not.
    panic::set_hook(Box::new(move |panic| {
        let thread = thread::current();
        let mut fields = Fields::of(format!("thread '{}' {panic}", thread.name().unwrap_or("?")));
        let backtrace = Backtrace::capture();
        if backtrace.status() == BacktraceStatus::Captured {
            fields.others.push(("backtrace", backtrace.to_string().into()));
        }
        QUEUE.push(Class::Important, lines.format(Level::ERROR, module_path!(), fields));
    }));
    Ok(())
}

impl<S: Subscriber> Layer<S> for Lines {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let (mut fields, level) = (Fields::default(), *event.metadata().level());
        event.record(&mut fields);
        let class = if level <= Level::WARN { Class::Important } else { Class::Ordinary };
        QUEUE.push(class, self.format(level, event.metadata().target(), fields));
    }
}

/// Waits briefly for the queued lines to be written. Call this before the process exits or aborts.
pub fn flush() {
    (0..FLUSH_ROUNDS).all(|_| QUEUE.flush(FLUSH_TIME));
}

/// Writes the daemon's last message as it is. The log need not have started.
pub fn fatal(message: &str) {
    match QUEUE.start(|dropped| format!("npud: {dropped} lines were dropped\n")) {
        Ok(()) => QUEUE.push(Class::Important, format!("{message}\n")),
        // No thread can start, so this is the only way left to give the reason.
        Err(_) => eprintln!("{message}"),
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
