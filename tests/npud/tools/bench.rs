//! `npud bench`: its rows, its report and its children. Nothing here depends on a speed.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::{Output, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tokio::process::Command;

use crate::support::{TIMEOUT, npud, within};

const WITH_TARGETS: [&str; 19] = [
    "local_replay",
    "tcp_replay",
    "local_read",
    "local_launch_wait",
    "local_step",
    "tcp_step",
    "local_exec_step",
    "tcp_exec_step",
    "tcp_launch_rate",
    "unary_read",
    "local_upload",
    "local_download",
    "tcp_upload",
    "tcp_download",
    "many_buffers",
    "many_clients",
    "load_checkpoint",
    "load_tensors",
    "restore_set",
];

fn bench(folder: &Path, args: &str) -> Command {
    let mut command = npud();
    command.arg("bench").args(args.split_whitespace()).env("TMPDIR", folder).current_dir(folder);
    // Two rows compile a C program.
    command.envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
    command
}

fn rows(output: &Output) -> Vec<Value> {
    serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"))
}

/// The live processes that were started with `folder` for their temporary files.
fn processes_in(folder: &Path) -> usize {
    let variable = format!("TMPDIR={}", folder.display());
    let environments = fs::read_dir("/proc")
        .unwrap()
        .filter_map(|process| fs::read(process.ok()?.path().join("environ")).ok());
    environments
        .filter(|it| it.split(|&byte| byte == 0).any(|it| it == variable.as_bytes()))
        .count()
}

#[tokio::test]
async fn every_row_runs_and_has_its_floor() {
    let folder = tempfile::tempdir().unwrap();
    let output = bench(folder.path(), "--sim --all --json --shrink 500").output().await.unwrap();
    assert!(output.status.success(), "{output:?}");
    let rows = rows(&output);
    let names: BTreeSet<_> = rows.iter().map(|row| row["name"].as_str().unwrap()).collect();
    assert_eq!(names.len(), rows.len());
    let others = [
        "busy_read_p99",
        "idle_cpu",
        "attach_large",
        "signal_wake",
        "tracing_on_free",
        "keeper_restart",
    ];
    assert!(WITH_TARGETS.iter().chain(&others).all(|name| names.contains(name)), "{names:?}");
    for kind in ["cancel", "flood", "stall", "never_read"] {
        let [allocate, read, launch] = ["allocate", "read", "launch"].map(|call| {
            rows.iter().find(|row| row["name"] == format!("{call}_beside_{kind}")).unwrap()
        });
        assert!([allocate, read, launch].iter().all(|row| row["target"] == "value < 20"));
        assert!(allocate["note"].as_str().unwrap().contains("rounds"), "{allocate}");
    }
    for row in &rows {
        let [value, floor, ..] = ["value", "floor", "p50", "p99"]
            .map(|key| row[key].as_f64().unwrap_or_else(|| panic!("no {key} in {row}")));
        assert!(row["unit"].is_string() && row["simulated"] == true && row["met"].is_null());
        if WITH_TARGETS.contains(&row["name"].as_str().unwrap()) {
            assert!(floor > 0.0 && row["target"].is_string(), "{row}");
            assert!((row["ratio"].as_f64().unwrap() - value / floor).abs() < 1e-6, "{row}");
        }
    }
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);
    within(TIMEOUT, "the children's end", async || processes_in(folder.path()) == 0).await;
}

#[tokio::test]
async fn the_table_has_the_chosen_rows_and_says_that_it_is_simulated() {
    let folder = tempfile::tempdir().unwrap();
    let mut command = bench(folder.path(), "--sim --shrink 100 --rows unary_read,local_step");
    // Both sides then launch through CANN 8.1's calls.
    let output = command.env("NPUD_SIM_CANN", "8.1").output().await.unwrap();
    assert!(output.status.success(), "{output:?}");
    let text = String::from_utf8(output.stdout).unwrap();
    let pinning = match std::thread::available_parallelism().unwrap().get() {
        1 => "pinned",
        _ => "pinned to two cores for: local_step, unary_read.",
    };
    assert!(text.contains("not an NPU's speed") && text.contains(pinning), "{text}");
    let table = text.split("\n\n").nth(1).unwrap();
    let names: Vec<_> = table.lines().filter_map(|line| line.split(' ').next()).collect();
    assert_eq!(names, ["ROW", "local_step", "unary_read"]);

    let mut command = bench(folder.path(), "--sim --shrink 100 --rows unary_read --no-pin");
    let text = String::from_utf8(command.output().await.unwrap().stdout).unwrap();
    assert!(text.contains("No thread was pinned"), "{text}");
}

#[tokio::test]
async fn a_users_kernel_runs_on_a_loaded_library_and_a_failure_spares_the_other_rows() {
    let folder = tempfile::tempdir().unwrap();
    let library = std::env::current_exe().unwrap().with_file_name("libnpud_sim.so");
    symlink(&library, folder.path().join("libascendcl.so")).unwrap();
    symlink(&library, folder.path().join("libruntime.so")).unwrap();
    fs::write(folder.path().join("kernels.o"), npud_sim::kernel_object()).unwrap();
    let run = async |kernel| {
        let rows = "local_read,local_step,tracing_on";
        let args = format!("--cann-dir . --json --shrink 100 --rows {rows} {kernel}");
        bench(folder.path(), &args).output().await.unwrap()
    };

    let output = run("").await;
    let [read, step, _] = rows(&output).try_into().unwrap();
    assert!(output.status.success() && read["ratio"].is_number() && step["ratio"].is_null());
    assert!(step["skipped"].as_str().unwrap().contains("--kernel"), "{step}");

    let args = "--cann-dir . --json --shrink 100 --rows read_beside_flood,launch_beside_flood";
    let output = bench(folder.path(), args).output().await.unwrap();
    let [read, launch] = rows(&output).try_into().unwrap();
    assert!(output.status.success() && read["ratio"].is_number(), "{read}");
    assert!(launch["skipped"].as_str().unwrap().contains("--kernel"), "{launch}");

    let output = run("--kernel kernels.o --function nop").await;
    assert!(output.status.success(), "{output:?}");
    let [_, step, tracing] = rows(&output).try_into().unwrap();
    assert!(step["ratio"].is_number() && tracing["ratio"].is_null());
    assert_eq!(tracing["skipped"], "it needs --sim");

    let output = run("--kernel kernels.o --function fault").await;
    let [read, step, _] = rows(&output).try_into().unwrap();
    assert!(!output.status.success() && read["ratio"].is_number() && step["ratio"].is_null());
    assert!(step["error"].as_str().unwrap().contains("507015"), "{step}");
}

#[tokio::test]
async fn bad_options_are_refused_by_name() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("kernels.o"), npud_sim::kernel_object()).unwrap();
    for (args, cause) in [
        ("--sim --rows local_red", "local_read"),
        ("--sim --shrink 0", "--shrink"),
        ("--sim --device 7", "no device 7"),
        ("--sim --kernel kernels.o", "--function"),
        ("--sim --kernel absent.o --function nop", "could not read absent.o"),
        ("--sim --kernel kernels.o --function absent", "no function \"absent\""),
        ("--cann-dir .", "--sim"),
    ] {
        let output = bench(folder.path(), args).output().await.unwrap();
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && message.contains(cause), "{args}: {message}");
    }
}

#[tokio::test]
async fn its_children_die_with_it() {
    for signal in [Signal::KILL, Signal::INT] {
        let folder = tempfile::tempdir().unwrap();
        let mut bench = bench(folder.path(), "--sim").stderr(Stdio::null()).spawn().unwrap();
        within(TIMEOUT, "the daemon and the floors", async || processes_in(folder.path()) >= 3)
            .await;
        kill_process(Pid::from_raw(bench.id().unwrap().cast_signed()).unwrap(), signal).unwrap();
        assert!(!bench.wait().await.unwrap().success());
        within(TIMEOUT, "the children's end", async || processes_in(folder.path()) == 0).await;
    }
}
