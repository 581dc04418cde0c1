//! npud: a per-node daemon for Huawei Ascend NPUs, and its command-line tools.
//!
//! A request goes one way: `rpc`, `broker`, `device`, and then CANN.

mod broker;
mod cli;
mod config;
mod device;
mod error;
mod limits;
mod quota;
mod rpc;
mod trace;

fn main() -> std::process::ExitCode {
    cli::run()
}
