//! The configuration file.

use clap::{Args, Command, FromArgMatches};
use npud::for_fuzzing::{Config, Flags};

use crate::scratch_file;

/// A refusal must name the file. A byte order mark and CRLF must not change the result.
pub fn check(input: &[u8]) -> bool {
    // The TLS settings open files. Only a slash or an escape could name a file in another folder.
    if input.contains(&b'/') || input.contains(&b'\\') {
        return false;
    }
    let flags = Flags::augment_args(Command::new("serve")).get_matches_from(["serve"]);
    let flags = Flags::from_arg_matches(&flags).unwrap();
    let is_accepted = |contents: &[u8]| {
        let path = scratch_file("npud.toml", contents);
        let Err(error) = Config::load(Some(&path), &flags) else { return true };
        let (message, folder) = (format!("{error:#}"), path.parent().unwrap().to_str().unwrap());
        assert!(message.contains(folder), "{message}");
        false
    };
    let verdict = is_accepted(input);
    if let Ok(text) = str::from_utf8(input)
        && verdict
        && !text.contains(['\r', '\u{feff}'])
        // A multi-line string keeps its line endings.
        && !["'''", "\"\"\""].iter().any(|quotes| text.contains(quotes))
    {
        assert!(is_accepted(format!("\u{feff}{}", text.replace('\n', "\r\n")).as_bytes()));
    }
    verdict
}

pub fn seeds() -> Vec<Vec<u8>> {
    let seeds = [
        "sim = true\nsim-devices = 2\nsocket-mode = \"660\"\nlog = \"info,h2=off\"\n",
        "launch-timeout = \"1m 5s\"\nlease-idle-time = \"10m\"\nmetrics = \"127.0.0.1:1\"\n",
        "[[rights]]\nusers = [0, \"plain-tcp\"]\nallow = [\"launch\"]\ndevices = [0, 63]\n",
        "[[quotas]]\nothers = true\ngroups = 5\ndevice-memory = \"1.5 GiB\"\nsets = \"unlimited\"\n",
        "[[preload]]\npath = \"a\"\nname = \"a\"\ndevice = 0\nowner = 5\ngrant-users = [1]\n",
        "launch-path = \"a\"\nlisten = \"127.0.0.1:1\"\n[[rights]]\ncertificates = [\"a\"]\n",
    ];
    seeds.map(Vec::from).into()
}
