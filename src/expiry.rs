//! When a certificate or a revocation list expires, and when to warn about that.

use std::time::{Duration, SystemTime};

use npud_proto::v1::Finding;

use crate::checkup::Check;

const CHECK: Check<'_> = Check("certificates");
const WARNING_TIME: Duration = Duration::from_secs(30 * 24 * 3600);

#[derive(Clone, Copy)]
pub struct Validity {
    pub start: SystemTime,
    pub end: SystemTime,
}

#[derive(Clone)]
pub struct Expiry {
    /// A setting such as `server-cert`, or a caller such as `cert:trainer`.
    pub name: String,
    pub validity: Validity,
}

impl Expiry {
    /// A certificate that is renewed each day would always be within a month of its end.
    pub fn is_near(&self) -> bool {
        let Validity { start, end } = self.validity;
        let lifetime = end.duration_since(start).unwrap_or_default();
        SystemTime::now() + WARNING_TIME.min(lifetime / 4) >= end
    }

    pub fn describe(&self) -> String {
        let (name, end) = (&self.name, self.validity.end);
        let date = humantime::format_rfc3339_seconds(end);
        match end.duration_since(SystemTime::now()) {
            Ok(left) => format!("`{name}` expires at {date}, in {}", crate::text::table::age(left)),
            Err(_) => format!("`{name}` expired at {date}"),
        }
    }

    /// The finding for one of the daemon's own files.
    pub fn check(&self) -> Finding {
        let remedy = "Renew that file, and run `npud reload`.";
        // The daemon goes on using an old CA or revocation list, but callers refuse an old certificate.
        match self.validity.end <= SystemTime::now() && self.name == "server-cert" {
            true => CHECK.failure(self.describe(), remedy),
            false if self.is_near() => CHECK.warning(self.describe(), remedy),
            false => CHECK.ok(self.describe()),
        }
    }

    /// The finding for a connected caller, if there is anything to say.
    pub fn check_caller(&self) -> Option<Finding> {
        let remedy = "Give that caller a new certificate. Its connections close when it expires.";
        self.is_near().then(|| CHECK.warning(self.describe(), remedy))
    }
}
