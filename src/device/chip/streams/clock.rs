//! Turns a completed CANN event into a number, so that the event can be used again at once.
//!
//! CANN only gives the time between two events, as an `f32` of milliseconds. That is exact only for
//! short times, so each event is measured from a recent reference event, whose own time is known.

use std::time::Duration;

use npud_acl::{Event, Result};

/// An event that is this much later than the reference becomes the new reference.
const REFERENCE_AGE: Duration = Duration::from_millis(100);
/// The first reference gets this time, because an earlier event may be seen after it.
const FIRST_TIME: Duration = Duration::from_secs(1 << 20);

#[derive(Default)]
pub struct DeviceClock(Option<(Event, Duration)>);

impl DeviceClock {
    /// Returns the event's time on this chip, and an event that is now free to be recorded again.
    pub fn read(&mut self, event: Event) -> (Result<Duration>, Option<Event>) {
        let Some((reference, base)) = &self.0 else {
            self.0 = Some((event, FIRST_TIME));
            return (Ok(FIRST_TIME), None);
        };
        let time = event.since(reference).and_then(|later| match later {
            Some(later) => Ok(*base + later),
            None => Ok(base.saturating_sub(reference.since(&event)?.unwrap_or_default())),
        });
        match time {
            Ok(time) if time > *base + REFERENCE_AGE => {
                (Ok(time), self.0.replace((event, time)).map(|it| it.0))
            }
            time => (time, Some(event)),
        }
    }
}
