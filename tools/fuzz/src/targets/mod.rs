//! A target panics if it finds a bug. Otherwise it returns whether its input was accepted.

mod checkpoint;
mod command;
mod config;
mod execution;
mod framing;
mod kernel_object;
mod manifest;
mod npy;
mod recording;
mod ring;

use crate::draw;

pub struct Target {
    pub name: &'static str,
    pub check: fn(&[u8]) -> bool,
    pub seeds: fn() -> Vec<Vec<u8>>,
}

pub const TARGETS: [Target; 16] = [
    Target { name: "ring", check: ring::check_entries, seeds: ring::entry_seeds },
    Target { name: "remote_ring", check: ring::check_remote_entries, seeds: ring::entry_seeds },
    Target { name: "call_ring", check: ring::check_call, seeds: ring::call_seeds },
    Target { name: "handshake", check: ring::check_handshake, seeds: ring::handshake_seeds },
    Target { name: "framing", check: framing::check, seeds: framing::seeds },
    Target { name: "command", check: command::check, seeds: draw::random_seeds },
    Target { name: "execution", check: execution::check, seeds: draw::random_seeds },
    Target { name: "recording", check: recording::check, seeds: draw::random_seeds },
    Target { name: "object", check: kernel_object::check, seeds: kernel_object::seeds },
    Target { name: "loader", check: kernel_object::check_loading, seeds: kernel_object::seeds },
    Target {
        name: "sidecar",
        check: kernel_object::check_sidecar,
        seeds: kernel_object::sidecar_seeds,
    },
    Target { name: "manifest", check: manifest::check, seeds: draw::random_seeds },
    Target { name: "checkpoint", check: checkpoint::check_file, seeds: checkpoint::file_seeds },
    Target { name: "index", check: checkpoint::check_index, seeds: checkpoint::index_seeds },
    Target { name: "npy", check: npy::check, seeds: npy::seeds },
    Target { name: "config", check: config::check, seeds: config::seeds },
];

#[test]
fn each_target_accepts_some_of_its_seeds_and_refuses_some() {
    for Target { name, check, seeds } in TARGETS {
        let verdicts: Vec<_> = seeds().iter().map(|seed| check(seed)).collect();
        assert!(verdicts.contains(&true) && verdicts.contains(&false), "{name}: {verdicts:?}");
    }
    std::fs::remove_dir_all(crate::SCRATCH.path()).unwrap();
}
