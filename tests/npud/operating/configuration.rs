//! The file, the variables and the flags of `npud serve`.

use std::collections::BTreeSet;

use crate::support::*;

const SHIPPED: &str = include_str!("../../../deploy/npud.toml");

/// What `npud serve --check` prints, with runs of spaces closed up, or its complaint.
async fn check(
    file: impl AsRef<[u8]>,
    env: &[(&str, &str)],
    flags: &[&str],
) -> Result<String, String> {
    let folder = tempfile::tempdir().unwrap();
    std::fs::create_dir(folder.path().join("etc")).unwrap();
    std::fs::write(folder.path().join("etc/npud.toml"), file).unwrap();
    let mut command = npud();
    command.args(["serve", "--check", "--config", "etc/npud.toml"]).args(flags);
    let output = command.envs(env.iter().copied()).current_dir(&folder).output().await.unwrap();
    let closed_up = |bytes| {
        let text = String::from_utf8(bytes).unwrap();
        text.split(' ').filter(|word| !word.is_empty()).collect::<Vec<_>>().join(" ")
    };
    if output.status.success() {
        Ok(closed_up(output.stdout))
    } else {
        Err(closed_up(output.stderr))
    }
}

#[tokio::test]
async fn a_flag_overrides_a_variable_which_overrides_the_file() {
    let file = "launch-timeout = '1min 30s'\nlease-idle-time = '1h'\nchip-idle-time = '1.5 hours'\n\
                no-tracing = true\nsocket-mode = 0o640\nprofile-dir = 'profiles'\nsim = true";
    let env = [
        ("NPUD_LEASE_IDLE_TIME", "2h"),
        ("NPUD_CHIP_IDLE_TIME", "2s"),
        ("NPUD_NO_TRACING", "0"),
        ("NPUD_SOCKET", ""),
    ];
    let report =
        check(file, &env, &["--chip-idle-time", "3s", "--cann-dir", "/opt"]).await.unwrap();
    assert_eq!(
        report,
        "SETTING VALUE FROM\n\
         cann-dir /opt --cann-dir\n\
         chip-idle-time 3s --chip-idle-time\n\
         launch-timeout 1min 30s etc/npud.toml, line 1\n\
         lease-idle-time 2h NPUD_LEASE_IDLE_TIME\n\
         no-tracing false NPUD_NO_TRACING\n\
         profile-dir etc/profiles etc/npud.toml, line 6\n\
         socket-mode 0o640 etc/npud.toml, line 5\n\
         The configuration is valid.\n"
    );
}

#[tokio::test]
async fn the_daemon_runs_as_its_file_says() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("npud.toml");
    std::fs::write(&file, "sim-devices = 3").unwrap();
    let daemon = Setup::default().env("NPUD_CONFIG", file.display()).start().await;
    assert_eq!(daemon.client().await.devices().await.unwrap().len(), 3);
    daemon.stop().await;
}

#[tokio::test]
async fn a_mistake_is_named_with_its_line() {
    for (line, phrases) in [
        ("launch_timeout = '1s'", &["unknown key", "did you mean `launch-timeout`?"][..]),
        ("Sockett = 'a'", &["did you mean `socket`?"]),
        ("[zzz]", &["unknown key `zzz`", "expected one of socket, "]),
        ("launch-timeout = 60", &["`launch-timeout`", "time unit needed"]),
        ("launch-timeout = 60s", &["quoted", "launch-timeout = 60s"]),
        ("launch-timeout = '0s'", &["above zero"]),
        ("launch-timeout = '400000000000y'", &["a hundred years"]),
        ("launch-timeout = ['1s']", &["expected one value"]),
        ("launch-path = 'rtlaunch'", &["did you mean `rtLaunch`?"]),
        ("socket-mode = 999", &["octal"]),
        ("socket = ''", &["empty"]),
        ("plain-tcp = '0.0.0.0:1'", &["loopback"]),
        ("no-tracing = 'maybe'", &["true or false"]),
        ("log = 'verbose'", &["debug or trace"]),
        ("sim-devices = 4", &["needs --sim"]),
        ("sim = true\ncann-dir = '/opt'", &["cannot be used with `cann-dir`"]),
        ("listen = '0.0.0.0:1'", &["mutual TLS", "`server-cert`, `server-key`, `client-ca`"]),
        ("streams = 4", &["below a [[rights]] or [[quotas]] line"]),
        ("rights = [{allow = 'use'}]", &["say whom it is for"]),
        ("rights = [{users = 'no such', allow = 'use'}]", &["no user \"no such\""]),
        ("rights = [{users = 'plain-tcp', allow = 'admin'}]", &["cannot be an admin"]),
        ("rights = [{users = 1, allow = 'use', devices = '0-3'}]", &["as in [0, 1]"]),
        ("quotas = [{users = 1, device_memory = 1}]", &["did you mean `device-memory`?"]),
        ("quotas = [{users = 1, device-memory = '-1G'}]", &["a size such as"]),
        ("quotas = [{users = 1, sim = true}]", &["above the first [[table]] line"]),
        ("\"\\u001b[2J\" = 1", &["unknown key `\\u{1b}[2J`"]),
    ] {
        let complaint = check(format!("# npud\n\n{line}\n"), &[], &[]).await.unwrap_err();
        says(&complaint, &["etc/npud.toml, line 3: "]);
        says(&complaint, phrases);
    }
    let complaint = check("", &[("NPUD_LAUNCH_TIMEOUT", "soon")], &[]).await.unwrap_err();
    says(&complaint, &["NPUD_LAUNCH_TIMEOUT", "\"soon\""]);
}

#[tokio::test]
async fn a_file_saved_on_windows_reads_the_same() {
    let clean = "# Größe\nprofile-dir = '/tmp/é'\nsim = true\n";
    let expected = check(clean, &[], &[]).await.unwrap();
    says(&expected, &["/tmp/é etc/npud.toml, line 2"]);
    let notepad = format!("\u{feff}{}", clean.replace('\n', "\r\n"));
    let powershell: Vec<_> = notepad.encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(check(notepad, &[], &[]).await.unwrap(), expected);
    assert_eq!(check(powershell, &[], &[]).await.unwrap(), expected);
    let ansi = check(b"sim = true\r\nprofile-dir = '\xe9'", &[], &[]).await.unwrap_err();
    says(&ansi, &["line 2", "save the file as UTF-8"]);
}

#[tokio::test]
async fn the_shipped_file_has_every_key_and_its_true_default() {
    assert_eq!(check(SHIPPED, &[], &[]).await.unwrap(), "The configuration is valid.\n");
    let rules =
        SHIPPED[SHIPPED.find("\n#[[").unwrap()..].replace("\n# ", "\n## ").replace("\n#", "\n");
    says(
        &check(rules, &[], &[]).await.unwrap(),
        &["Rules: 2 of rights, 1 of quotas.", "default/qwen"],
    );
    let help =
        npud().args(["serve", "--help"]).env("COLUMNS", "1000").output().await.unwrap().stdout;
    let help = String::from_utf8(help).unwrap();
    let flags: Vec<_> = help.split("\n      --").skip(1).collect();
    let key_of = |flag: &str| flag.split_whitespace().next().unwrap().to_owned();

    let mut shown = BTreeSet::from(["config", "check", "user"].map(str::to_owned));
    for paragraph in SHIPPED.split("\n\n").skip(1).take_while(|it| !it.contains("\n#[[")) {
        let is_example = paragraph.to_lowercase().contains("example");
        let settings = paragraph.lines().filter(|line| !line.starts_with("# "));
        for (key, value) in settings.filter_map(|line| line[1..].split_once(" = ")) {
            let flag = flags.iter().find(|flag| key_of(flag) == key).expect(key);
            let default = format!("[default: {}]", value.trim_matches('"'));
            assert!(is_example || value == "false" || flag.contains(&default), "{key}");
            // An example may need a file or another key, but its own value must parse.
            if let Err(complaint) = check(format!("{key} = {value}"), &[], &[]).await {
                assert!(!complaint.contains(&format!("`{key}`: ")), "{complaint}");
            }
            shown.insert(key.to_owned());
        }
    }
    assert_eq!(shown, flags.iter().map(|flag| key_of(flag)).collect(), "deploy/npud.toml's keys");
}

#[tokio::test]
async fn a_variable_that_cannot_be_meant_is_named() {
    let env = [("NPUD_LAUNCH_TIMOUT", "1s"), ("NPUD_ADDRESS", "a"), ("NPUD_LOG", "warn")];
    let report = check("", &env, &[]).await.unwrap();
    says(&report, &["NPUD_LAUNCH_TIMOUT", "did you mean `NPUD_LAUNCH_TIMEOUT`?"]);
    assert_eq!(report.matches("Warning").count(), 1);

    let (folder, mut command) = (tempfile::tempdir().unwrap(), npud());
    command.args(["serve", "--sim", "--socket", "npud.sock"]).current_dir(&folder);
    let output = command.env("ASCEND_RT_VISIBLE_DEVICES", "1,0").output();
    let output = tokio::time::timeout(TIMEOUT, output).await.unwrap().unwrap();
    says(&String::from_utf8_lossy(&output.stderr), &["\"1,0\"", "ascend"]);
}

#[tokio::test]
async fn a_command_prefers_its_socket_flag_and_gives_up_on_a_silent_daemon() {
    let daemon = Daemon::start().await;
    let devices = async || {
        let mut command = npud();
        command.args(["devices", "--socket"]).arg(daemon.socket()).env("NPUD_ADDRESS", "unused");
        command.output().await.unwrap()
    };
    assert!(devices().await.status.success());
    says(&daemon.error_output(&["devices", "--address", "unused"]).await, &["needs --tls-ca"]);
    daemon.signal(rustix::process::Signal::STOP);
    let silent = devices().await;
    daemon.signal(rustix::process::Signal::CONT);
    says(&String::from_utf8_lossy(&silent.stderr), &["did not answer", "systemctl status npud"]);
    daemon.stop().await;
}

#[tokio::test]
async fn an_empty_variable_counts_as_unset() {
    let daemon = Daemon::start().await;
    let empty = ["CONFIG", "SOCKET", "ADDRESS", "TLS_CA", "CANN_DIR"]
        .map(|name| (format!("NPUD_{name}"), ""));
    let checked = npud().args(["serve", "--check"]).envs(empty.clone()).output().await.unwrap();
    assert!(checked.status.success(), "{checked:?}");
    let mut devices = npud();
    devices.arg("devices").envs(empty).env("NPUD_SOCKET", daemon.socket());
    let listed = devices.output().await.unwrap();
    assert!(listed.status.success(), "{listed:?}");

    let mut importer = Actor::start_with(&daemon, &[], &[("NPUD_CANN_DIR", "")]).await;
    let client = daemon.client().await;
    let buffer = client.physical_device(0).allocate_shareable(64).await.unwrap();
    buffer.grant(npud_client::Grant::attach_by_lease(importer.lease)).await.unwrap();
    importer.must(format_args!("attach {}", buffer.handle())).await;
    importer.kill().await;
    daemon.stop().await;
}
