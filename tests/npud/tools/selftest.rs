//! `npud selftest`: it passes on each simulated profile, and fails where the library misbehaves.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;
use std::process::{Output, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::Command;

use crate::support::npud;

fn selftest(folder: &Path, args: &str) -> Command {
    let mut command = npud();
    command.arg("selftest").args(args.split_whitespace()).env("TMPDIR", folder).current_dir(folder);
    command
}

struct Run {
    output: Output,
    json: Value,
}

impl Run {
    async fn of(command: &mut Command) -> Self {
        let output = command.arg("--json").output().await.unwrap();
        let json = serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
        Self { output, json }
    }

    fn checks(&self) -> impl Iterator<Item = &Value> {
        self.json["checks"].as_array().unwrap().iter()
    }

    fn with(&self, result: &str) -> Vec<&str> {
        let checks = self.checks().filter(|check| check["result"] == result);
        checks.map(|check| check["name"].as_str().unwrap()).collect()
    }

    fn detail(&self, name: &str) -> &str {
        self.checks().find(|check| check["name"] == name).unwrap()["detail"].as_str().unwrap()
    }

    fn assert_none_failed(&self) {
        let failed: Vec<_> = self.checks().filter(|check| check["result"] == "fail").collect();
        assert!(failed.is_empty() && self.output.status.success(), "{failed:#?}");
    }
}

/// Each version of CANN. `unsupported` is what this chip lacks on all of them.
async fn passes_on(soc: &str, unsupported: &[&str]) {
    let older = "ipc-size launch-host-args launch-config launch-v2 launch-device-args fault-task";
    let older: Vec<_> = older.split(' ').collect();
    for (cann, lacks) in [("9.1", &[][..]), ("8.5", &older[..1]), ("8.1", &older)] {
        let folder = tempfile::tempdir().unwrap();
        let mut command = selftest(folder.path(), "--sim --disruptive --peer 1");
        command.env("NPUD_SIM_SOC", soc).env("NPUD_SIM_CANN", cann);
        if soc == "910_93" {
            command.env("NPUD_SIM_POD_DIR", "pod").env("NPUD_SIM_SERVER_ID", "3");
        }
        let run = Run::of(&mut command).await;
        run.assert_none_failed();
        assert_eq!(run.with("skipped"), ["kernel-cores", "lost-chip"]);
        let (mut seen, mut expected) = (run.with("unsupported"), [unsupported, lacks].concat());
        // That depends on this host's Linux too.
        seen.retain(|&name| {
            name != "registered-copies" || !run.detail(name).contains("Linux 5.10")
        });
        expected.retain(|&name| name != "registered-copies" || seen.contains(&name));
        seen.sort_unstable();
        expected.sort_unstable();
        assert_eq!(seen, expected, "{soc} on CANN {cann}");
    }
}

#[tokio::test]
async fn a_910b_passes() {
    passes_on("910B", &["compute-group", "ipc-super-pod"]).await;
}

#[tokio::test]
async fn a_910_93_in_a_super_pod_passes() {
    passes_on("910_93", &["compute-group"]).await;
}

#[tokio::test]
async fn a_950_passes() {
    let lacks = ["compute-group", "ipc-super-pod", "ipc-unmap", "sync-address", "mixed-kernel"];
    passes_on("950", &lacks).await;
}

#[tokio::test]
async fn a_310p_passes() {
    let lacks = "registered-copies reduce atomic-reduce ipc-reduce ipc-super-pod sync-address \
                 mixed-kernel abort hung-kernel";
    passes_on("310P", &lacks.split(' ').collect::<Vec<_>>()).await;
}

#[tokio::test]
async fn a_library_that_misbehaves_fails_the_check_for_that() {
    let cases = [
        ("ids", "aclrtGetPhyDevIdByUserDevId:1+:skip", "two chips have the physical id 0"),
        ("bare-tgid", "aclrtDeviceGetBareTgid:1:skip", "could not tell"),
        ("reopen", "aclrtSetDevice:2:fail=507033", "507033"),
        ("reopen", "aclrtFree:1:fail=507899", "afterwards: could not release a CANN object"),
        ("reopen", "aclrtMemcpyAsync:1:fail=207000", "207000"),
        ("reopen", "aclrtFree:1:skip", "the simulator saw"),
        ("peer-copy", "aclrtDeviceEnablePeerAccess:1:skip", "507899"),
        ("profiler", "aclprofStop:1:skip", "it wrote no file"),
        ("copies", "aclrtMemset:3:skip", "after writes and fills: byte"),
        ("whole-pages", "aclrtIpcMemGetExportKey:2:fail=507899", "507899"),
        ("memory-figures", "aclrtGetMemInfo:1+:skip", "0 B of 0 B"),
        ("untorn-word", "aclrtMemcpyAsync:1+:skip", "after a stream's write"),
        ("out-of-memory", "aclrtMalloc:1:fail=507899", "another code"),
        ("stream-order", "aclrtMemsetAsync:1:skip", "the download: byte 498"),
        ("stream-options", "aclrtStreamGetId:1+:skip", "two streams have the id 0"),
        ("pinned-copies", "aclrtStreamQuery:1+:skip", "only when the stream had finished"),
        ("progress-events", "aclrtRecordEvent:2:skip", "after recording 2"),
        ("timestamps", "aclrtEventElapsedTime:1:skip", "counted 0ns"),
        ("reduce", "aclrtReduceAsync:2:skip", "the sums: byte 12"),
        ("ipc-whitelist", "aclrtIpcMemImportByKey:1:skip", "opened a name that does not list it"),
        ("ipc-whitelist", "aclrtIpcMemImportByKey:2:crash", "the second process ended"),
        ("ipc-streams", "aclrtMemcpyAsync:2:fault", "507013"),
        ("ipc-reduce", "aclrtReduceAsync:1:skip", "the sum: byte 0"),
        ("ipc-size", "aclrtMemGetAddressRange:1:skip", "it tells 0 bytes"),
        ("ipc-new-name", "aclrtIpcMemClose:1:skip", "opened a destroyed name"),
        ("ipc-unmap", "aclrtIpcMemClose:1:skip", "can still read"),
        ("ipc-importer-death", "aclrtIpcMemClose:1:fail=107017", "107017"),
        ("ipc-exporter-death", "aclrtMemcpy:2:fail=107000", "unexpected code"),
        ("kernel-names", "rtFunctionRegister:2:fail=507000", "rtDevBinaryRegister: could not find"),
        ("launch-host-args", "aclrtLaunchKernelWithHostArgs:1+:skip", "the kernels' output"),
        ("launch-rt", "rtKernelLaunch:1+:skip", "the kernels' output"),
        ("launch-config", "aclrtKernelArgsAppend:1+:skip", "507015"),
        ("launch-v2", "aclrtLaunchKernelV2:1+:skip", "the kernels' output"),
        ("launch-device-args", "aclrtLaunchKernel:1+:fault", "507015"),
        ("launch-rt-configure", "rtLaunch:1+:skip", "the kernels' output"),
        ("sync-address", "aclrtGetHardwareSyncAddr:2:skip", "another context has another"),
        ("mixed-kernel", "rtKernelLaunch:1+:skip", "rtKernelLaunch: the kernels' output"),
        ("daemon-memory", "aclrtMemset:1+:skip", "new memory: byte 0"),
        ("daemon-sharing", "aclrtIpcMemSetImportPid:1+:skip", "507899"),
        ("daemon-kernel", "aclrtLaunchKernelWithHostArgs:1+:skip", "the kernel's output"),
        ("keeper-importers", "aclrtIpcMemSetImportPid:3:skip", "has not been whitelisted"),
        ("keeper-importers", "aclrtMemcpyAsync:1:fault", "after another importer's death"),
        ("keeper-reimport", "aclrtIpcMemImportByKey:2:fail=507899", "507899"),
        ("keeper-reimport", "aclrtMemcpyAsync:3:skip", "opened again: byte 0"),
        ("keeper-spellings", "aclrtIpcMemImportByKey:2:skip", "another value in byte 0"),
        ("keeper-streams", "aclrtMemsetAsync:2:skip", "small page: byte 2151"),
        ("keeper-streams", "aclrtMemcpyAsync:4:skip", "the download of a huge page"),
        ("keeper-kernel", "aclrtLaunchKernelWithHostArgs:1:skip", "the kernel's output"),
        ("keeper-death", "aclrtMemcpy:2+:skip", "can still read"),
        // The first close destroys the name with which the check tries out sharing.
        ("keeper-unmapped", "aclrtIpcMemClose:2:skip", "the exporter's memory: byte 0 is 0xee"),
        ("keeper-unmapped", "aclrtLaunchKernelWithHostArgs:2:skip", "reports success"),
        ("keeper-reset", "aclrtResetDeviceForce:1:fail=507899", "could not release"),
        ("keeper-reset", "aclrtResetDeviceForce:1:lose=0", "could not open the chip again"),
        ("keeper-fault-reset", "aclrtSetDevice:2:fail-work=0/507015", "507015"),
        ("abort", "aclrtStreamAbort:1:fail=507899", "507899"),
        ("abort", "aclrtMemsetAsync:1+:skip", "a write before the abort"),
        ("hung-kernel", "aclrtLaunchKernelWithHostArgs:1:skip", "ended by itself"),
        ("fault-reported", "aclrtSynchronizeStream:1+:skip", "reports success"),
        ("fault-stops", "aclrtSetStreamFailureMode:1:skip", "an event behind the fault completed"),
        ("fault-stops", "aclrtRecordEvent:1+:fail=507000", "another code than the fault"),
        ("fault-stops", "aclrtMemcpyAsync:1+:fail=507000", "another code than the fault"),
        ("fault-task", "aclrtSetExceptionInfoCallback:1:skip", "the callback has named None"),
        ("fault-after-abort", "aclrtLaunchKernelWithHostArgs:2:skip", "reports success"),
        ("fault-siblings", "aclrtMemsetAsync:1+:fail=507000", "507000"),
        ("fault-isolated", "aclrtLaunchKernelWithHostArgs:2:fault", "beside the failed stream"),
        ("lost-chip", "aclrtGetMemInfo:2:fail=507899", "would not take the chip for lost"),
    ];
    let folder = tempfile::tempdir().unwrap();
    let mut wrong = Vec::new();
    for (check, faults, cause) in cases {
        let peer = if check == "peer-copy" { "--peer 1" } else { "" };
        let args = format!("--sim --disruptive --await-loss --only {check} {peer}");
        let run = Run::of(selftest(folder.path(), &args).env("NPUD_SIM_FAULTS", faults)).await;
        let is_right = run.with("fail") == [check] && run.detail(check).contains(cause);
        if !is_right || run.output.status.code() != Some(1) {
            wrong.push((check, faults, run.detail(check).to_owned()));
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[tokio::test]
async fn a_hang_and_a_crash_fail_their_own_checks_and_the_run_goes_on() {
    let folder = tempfile::tempdir().unwrap();
    let args =
        "--sim --disruptive --timeout 5s --only memory-figures,reduce,ipc-two-names,sync-address";
    let faults = "aclrtGetMemInfo:1:hang,aclrtReduceAsync:1:crash,aclrtIpcMemGetExportKey:2:fail=1";
    let run = Run::of(selftest(folder.path(), args).env("NPUD_SIM_FAULTS", faults)).await;
    assert_eq!(run.with("fail"), ["memory-figures", "reduce"]);
    assert_eq!(run.detail("memory-figures"), "it hung: no end after 5s");
    assert!(run.detail("reduce").contains("crashed, with signal: 6"));
    assert_eq!(run.with("unsupported"), ["ipc-two-names"]);
    assert_eq!(run.with("pass"), ["start", "sync-address"]);
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
}

#[tokio::test]
async fn what_keepers_can_do_without_is_reported_and_does_not_fail() {
    let folder = tempfile::tempdir().unwrap();
    for (check, faults, cause) in [
        ("keeper-peer-copy", "aclrtMemcpyAsync:3:fault", "a copy to the peer's import"),
        ("keeper-peer-copy", "aclrtMemcpyAsync:6:skip", "to an import: its target: byte 0"),
        ("keeper-death", "aclrtMemcpy:2+:skip", "can still read"),
    ] {
        let args = format!("--sim --disruptive --peer 1 --only {check}");
        let mut command = selftest(folder.path(), &args);
        let run = Run::of(command.env("NPUD_SIM_SOC", "950").env("NPUD_SIM_FAULTS", faults)).await;
        run.assert_none_failed();
        assert_eq!(run.with("unsupported"), [check]);
        assert!(run.detail(check).contains(cause), "{}", run.detail(check));
    }
}

#[tokio::test]
async fn a_reset_by_force_cures_a_chip_that_a_kernel_failed() {
    let folder = tempfile::tempdir().unwrap();
    let failure = "aclrtStreamAbort:1:fail-work=0/507015";
    let no_reset = format!("{failure},aclrtResetDeviceForce:1:skip");
    for (faults, result) in [(failure, "pass"), (&no_reset, "fail")] {
        let mut command = selftest(folder.path(), "--sim --disruptive --only keeper-fault-reset");
        let run = Run::of(command.env("NPUD_SIM_FAULTS", faults)).await;
        assert!(run.with(result).contains(&"keeper-fault-reset"), "{}", run.json);
    }
}

#[tokio::test]
async fn a_chip_that_is_taken_away_is_known_as_lost() {
    let folder = tempfile::tempdir().unwrap();
    let mut command = selftest(folder.path(), "--sim --device 1 --await-loss --only lost-chip");
    let run = Run::of(command.env("NPUD_SIM_FAULTS", "aclrtGetMemInfo:2:lose=1")).await;
    assert_eq!(run.with("pass"), ["start", "lost-chip"]);
    assert!(run.detail("lost-chip").contains("507010"));
    assert!(String::from_utf8_lossy(&run.output.stderr).contains("Take chip 1 away"));
}

#[tokio::test]
async fn a_loaded_library_runs_what_was_asked_for_and_the_report_says_the_rest() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name| folder.path().join(name);
    let library = std::env::current_exe().unwrap().with_file_name("libnpud_sim.so");
    fs::create_dir(path("lib64")).unwrap();
    symlink(&library, path("lib64/libascendcl.so")).unwrap();
    fs::write(path("version.info"), "Version=9.1.7\n").unwrap();
    fs::write(path("k.o"), npud_sim::kernel_object_naming(&["copy_bytes"])).unwrap();
    fs::write(path("k.json"), r#"{"magic": "RT_DEV_BINARY_MAGIC_ELF_AIVEC"}"#).unwrap();

    let run = Run::of(&mut selftest(folder.path(), "--cann-dir . --kernel k.o --report bug")).await;
    assert_eq!(run.with("fail"), ["kernel-cores"]);
    assert_eq!(run.detail("kernel-cores"), "k.o looks like AiCore, but is Vector");
    let passed = run.with("pass");
    assert!(["launch-rt", "ipc-unmap", "daemon-sharing"].iter().all(|name| passed.contains(name)));
    assert_eq!(run.detail("peer-copy"), "needs --peer ID");
    assert_eq!(run.detail("fault-stops"), "needs --disruptive");
    assert_eq!(run.detail("ipc-two-names"), "needs --disruptive");
    assert!(run.detail("mixed-kernel").starts_with("needs --disruptive"));
    assert_eq!(run.detail("hung-kernel"), "needs --disruptive and --kernel FILE, with hang in it");

    let report = fs::read_to_string(path("bug")).unwrap();
    for line in ["npud: 0.", "cann_version: 9.1.7", "soc: Ascend910B1", "FAIL        kernel-cores"]
    {
        assert!(report.lines().any(|it| it.starts_with(line)), "{line} is not in {report}");
    }
    // A 910B's IPC name is 64 hex digits.
    assert!(report.split(|c: char| !c.is_ascii_hexdigit()).all(|digits| digits.len() < 16));
}

/// Shell scripts stand in for CANN's compiler and linker, so this does not test the source.
#[tokio::test]
async fn the_toolkits_compiler_builds_the_kernels() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name: &str| folder.path().join(name);
    assert!(npud().args(["sim", "cann", "-o"]).arg(path("cann")).status().await.unwrap().success());
    let run = async |more: &str| {
        let args = format!("--cann-dir cann --disruptive --only launch-rt,mixed-kernel {more}");
        Run::of(&mut selftest(folder.path(), &args)).await
    };
    let absent = run("").await;
    assert!(absent.detail("kernel-build").contains("has no compiler"), "{}", absent.json);
    assert_eq!(absent.with("skipped"), ["launch-rt", "mixed-kernel"]);

    let halves = ["copy_mixed_mix_aic", "copy_mixed_mix_aiv"];
    fs::write(path("cann/plain.o"), npud_sim::kernel_object_naming(&["copy_bytes"])).unwrap();
    fs::write(path("cann/mixed.o"), npud_sim::kernel_object_naming(&halves)).unwrap();
    fs::create_dir(path("cann/bin")).unwrap();
    let script = |name, text| {
        fs::write(path(name), format!("#!/bin/sh\nfor last; do :; done\n{text}\n")).unwrap();
        fs::set_permissions(path(name), fs::Permissions::from_mode(0o755)).unwrap();
    };
    script("cann/bin/ccec", r#"echo "$ASCEND_AICPU_PATH: $*" >&2; exit 1"#);
    let failed = run("").await;
    assert_eq!(failed.with("unsupported"), ["kernel-build"]);
    for part in [&format!("{}: ", path("cann").display()), "--cce-aicore-arch=dav-c220-vec"] {
        assert!(failed.detail("kernel-build").contains(part), "{}", failed.json);
    }

    script("cann/bin/ccec", r#"grep -q copy_bytes_0 kernels.cce && touch "$last""#);
    script("cann/bin/ld.lld", r#"cp "$ASCEND_HOME_PATH/$last" ."#);
    let built = run("").await;
    assert_eq!(built.with("pass"), ["start", "kernel-build", "launch-rt", "mixed-kernel"]);
    assert_eq!(run("--no-build").await.with("pass"), ["start"]);
}

#[tokio::test]
async fn bad_options_are_named_before_any_chip_is_opened() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("text.o"), "text").unwrap();
    fs::write(folder.path().join("empty.o"), "").unwrap();
    fs::write(folder.path().join("k.o"), npud_sim::kernel_object()).unwrap();
    fs::write(folder.path().join("k.json"), "{}").unwrap();
    for (args, cause) in [
        ("--cann-dir nowhere", "found no CANN"),
        ("--sim --device 7", "there is no chip 7; CANN sees [0, 1]"),
        ("--sim --peer 0", "--peer names chip 0"),
        ("--sim --kernel absent.o", "could not read absent.o"),
        ("--sim --kernel text.o", "text.o: not an Ascend kernel object"),
        ("--sim --report no/where", "could not write no/where"),
        ("--sim --kernel empty.o", "empty.o is empty"),
        ("--sim --kernel k.o --report ./k.o", "would overwrite k.o"),
        ("--sim --kernel k.o --report k.json", "would overwrite k.json"),
        ("--sim --kernel k.o --only kernel-cores", "need more options: kernel-cores"),
        ("--sim --only abort", "need more options: abort"),
        ("--sim --only nothing", "invalid value"),
    ] {
        let mut command = selftest(folder.path(), args);
        let output =
            command.env("NPUD_SIM_FAULTS", "aclrtSetDevice:1:crash").output().await.unwrap();
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && message.contains(cause), "{args}: {message}");
    }
}

#[tokio::test]
async fn the_variable_names_the_library_unless_a_flag_does() {
    let folder = tempfile::tempdir().unwrap();
    for (args, tried) in [("", "by-variable"), ("--cann-dir by-flag", "by-flag")] {
        let run = Run::of(selftest(folder.path(), args).env("NPUD_CANN_DIR", "by-variable")).await;
        assert!(run.detail("start").contains(tried), "{}", run.detail("start"));
    }
    let mut command = selftest(folder.path(), "--sim --only daemon-sharing");
    Run::of(command.env("NPUD_CANN_DIR", "by-variable")).await.assert_none_failed();
}

#[tokio::test]
async fn an_abort_that_finds_nothing_to_stop_does_not_pass() {
    let folder = tempfile::tempdir().unwrap();
    let mut command = selftest(folder.path(), "--sim --disruptive --only abort");
    let faults = "aclrtMemcpyAsync:1+:skip,aclrtStreamAbort:1+:delay=500ms";
    let run = Run::of(command.env("NPUD_SIM_FAULTS", faults)).await;
    assert_eq!(run.with("unsupported"), ["abort"]);
    assert!(run.detail("abort").starts_with("no verdict"));
}

#[tokio::test]
async fn a_chip_that_is_not_taken_away_is_not_said_to_hang() {
    let folder = tempfile::tempdir().unwrap();
    let args = "--sim --await-loss --timeout 5s --only lost-chip";
    let run = Run::of(&mut selftest(folder.path(), args)).await;
    assert_eq!(run.detail("lost-chip"), "chip 0 was not taken away: it still works after 5s");
}

/// Interrupts `hung-kernel`. Gives the report, and what went to stderr.
async fn interrupted(faults: &str) -> (String, String) {
    let folder = tempfile::tempdir().unwrap();
    let args = "--sim --disruptive --only hung-kernel,fault-stops --report bug";
    let mut command = selftest(folder.path(), args);
    command.env("NPUD_SIM_FAULTS", faults);
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
    assert!(lines.next_line().await.unwrap().unwrap().starts_with("pass        start"));
    kill_process(Pid::from_raw(child.id().unwrap().cast_signed()).unwrap(), Signal::INT).unwrap();
    let output = child.wait_with_output().await.unwrap();
    assert_eq!(output.status.code(), Some(1));
    let report = fs::read_to_string(folder.path().join("bug")).unwrap();
    (report, String::from_utf8(output.stderr).unwrap())
}

#[tokio::test]
async fn an_interrupted_run_still_writes_its_report() {
    let (report, stderr) = interrupted("aclrtStreamAbort:2:hang").await;
    for part in ["INTERRUPTED hung-kernel", "not run     fault-stops", "1 interrupted, 1 not run."]
    {
        assert!(report.contains(part), "{report}");
    }
    assert!(stderr.contains("The chip may need a reset"), "{stderr}");
}

#[tokio::test]
async fn an_interrupted_check_has_time_to_end_its_kernel() {
    let (report, stderr) = interrupted("aclrtStreamAbort:2:delay=1s").await;
    assert!(
        report.contains("pass        hung-kernel") && report.contains("1 not run."),
        "{report}"
    );
    assert!(!stderr.contains("reset"), "{stderr}");
}
