//! CANN's other functions, which a program must find when it loads. Each fails, and names itself.
//!
//! None reads its arguments, which the C ABI allows.

use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering};

use npud_shim::{failure, report};

/// Many programs print only a code, so the first call of each function is also reported on stderr.
fn refuse(function: &str, is_reported: &AtomicBool) -> i32 {
    if !is_reported.swap(true, Ordering::Relaxed) {
        let _ = writeln!(std::io::stderr(), "npud exec does not carry {function}");
    }
    report(function, failure!(API_NOT_SUPPORT, "npud exec does not carry this function"))
}

macro_rules! not_carried {
    ($name:ident, code) => {
        not_carried!($name, i32, |code| code);
    };
    ($name:ident, zero) => {
        not_carried!($name, usize, |_| 0);
    };
    ($name:ident, undefined) => {
        not_carried!($name, i64, |_| -1);
    };
    ($name:ident, $type:ty, $value:expr) => {
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> $type {
            static IS_REPORTED: AtomicBool = AtomicBool::new(false);
            let value: fn(i32) -> $type = $value;
            value(refuse(stringify!($name), &IS_REPORTED))
        }
    };
}

include!(concat!(env!("OUT_DIR"), "/not_carried.rs"));
