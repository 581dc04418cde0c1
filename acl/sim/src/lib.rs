//! A strict software Ascend NPU behind CANN's C ABI.
//!
//! Link it and take its [`functions`], or load `libnpud_sim.so` in place of CANN's
//! libraries. `docs/simulator.md` describes what it models.
//!
//! `ffi` turns C arguments into safe values and calls a method of the process's one `Sim`. Those
//! methods are grouped by subject: `runtime`, `memory`, `kernel`, `operator` and `ipc`. `engine`
//! runs queued work, and `host` joins processes into one machine.

#[cfg(not(all(target_os = "linux", target_pointer_width = "64")))]
compile_error!("the simulator needs 64-bit Linux");

mod audit;
mod config;
mod engine;
mod faults;
#[allow(unsafe_code)]
mod ffi;
mod host;
pub mod inspect;
mod ipc;
mod kernel;
mod memory;
mod operator;
mod product;
mod runtime;
mod sim;
#[allow(unsafe_code)]
mod sys;

pub use config::{Config, ConfigError, Latency};
pub use ffi::{functions, symbol};
pub use kernel::{kernel_object, kernel_object_naming, probe_object};
pub use product::{Cann, Soc};
pub use sim::{has_other_processes, install, join};

/// The most chips that a simulated host can have.
pub const MAX_DEVICES: u32 = 16;
