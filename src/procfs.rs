//! Reads the files in `/proc` that any user may read. `pid` is a number, or `self`.

use std::fmt::Display;
use std::fs::{self, File};
use std::io::{BufRead, BufReader};

/// The id of the process's first mount. Each mount id belongs to just one mount namespace.
pub fn first_mount(pid: impl Display) -> Option<Vec<u8>> {
    let (mounts, mut id) = (File::open(format!("/proc/{pid}/mountinfo")).ok()?, Vec::new());
    BufReader::new(mounts).read_until(b' ', &mut id).ok().map(|_| id)
}

/// A process's `status` file.
pub struct Status(String);

impl From<String> for Status {
    fn from(text: String) -> Self {
        Self(text)
    }
}

impl Status {
    pub fn of(pid: impl Display) -> Option<Self> {
        let status = fs::read(format!("/proc/{pid}/status")).ok()?;
        Some(Self(String::from_utf8_lossy(&status).into_owned()))
    }

    pub fn field(&self, name: &str) -> Option<&str> {
        self.0.lines().find_map(|line| Some(line.strip_prefix(name)?.strip_prefix(':')?.trim()))
    }
}
