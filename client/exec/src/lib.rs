//! The library that `npud exec` puts in the place of CANN's. `docs/exec.md` describes it.
//!
//! `ffi` turns C arguments into safe values. The other modules keep what CANN keeps for a process,
//! and send the work to the daemon through `npud-client`. `loader` makes the dynamic linker choose
//! this library. No Rust code may link this crate, because it exports CANN's names.

mod chip;
mod codes;
mod context;
mod event;
#[allow(unsafe_code)]
mod ffi;
mod group;
#[allow(unsafe_code)]
mod loader;
mod session;
mod signal;
#[allow(unsafe_code)]
mod threads;

mod kernel {
    pub mod launch;
    pub mod module;
}

mod memory {
    pub mod copy;
    pub mod device;
    #[allow(unsafe_code)]
    pub mod host;
}

mod stream;
