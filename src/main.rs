//! npud: a per-node daemon for Huawei Ascend NPUs, and its command-line tools.
//!
//! A request goes one way: `rpc`, `broker`, `device`, and then CANN.

mod broker;
mod checkup;
mod cli;
mod config;
mod device;
mod error;
mod limits;
mod logging;
mod metrics;
mod quota;
mod rpc;
mod systemd;
mod text;
mod trace;

/// Commands are made on one thread and dropped on another, which glibc's allocator does slowly.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    cli::run()
}
