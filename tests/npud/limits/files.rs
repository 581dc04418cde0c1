//! The files that subcommands read.

use std::fs::{self, File};

use super::*;
use crate::support::npud;

#[tokio::test]
async fn the_configuration_file_and_a_common_name_in_it() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let complaint = async |contents: String| {
        fs::write(&file, contents).unwrap();
        let output = npud().args(["serve", "--check", "--config"]).arg(file.path()).output().await;
        output
            .ok()
            .filter(|it| !it.status.success())
            .map(|it| String::from_utf8(it.stderr).unwrap())
    };
    assert_eq!(complaint("#".repeat(4 << 20)).await, None);
    says(&complaint("#".repeat((4 << 20) + 1)).await.unwrap(), &["over 4 MiB"]);
    let rule = |size| format!("[[rights]]\nallow = []\ncertificates = ['{}']", text(size));
    assert_eq!(complaint(rule(255)).await, None);
    says(&complaint(rule(256)).await.unwrap(), &["1 to 255 bytes"]);
}

#[tokio::test]
#[ignore = "slow"]
async fn a_checkpoints_header_and_index_and_an_object() {
    const MOST: usize = 100_000_000;
    let (daemon, _) = start(Setup::default()).await;
    let padded = |json: &str, size: usize| json.to_owned() + &" ".repeat(size - json.len());
    let header = r#"{"a": {"dtype": "U8", "shape": [1], "data_offsets": [0, 1]}}"#;
    let write = |size: usize| {
        let shard = [&size.to_le_bytes(), padded(header, size).as_bytes(), &[7]].concat();
        fs::write(daemon.path("shard"), shard).unwrap();
        fs::write(daemon.path("index.json"), padded(r#"{"weight_map": {"a": "shard"}}"#, size))
            .unwrap();
    };
    write(MOST + 1);
    for file in ["shard", "index.json"] {
        let complaint =
            daemon.error_output(&["load", file, "--name", "set", "--device", "0"]).await;
        says(&complaint, &["100000001 is over the limit of 100000000"]);
    }
    write(MOST);
    daemon.output(&["load", "index.json", "--name", "set", "--device", "0"]).await;

    File::create(daemon.path("huge.o")).unwrap().set_len(300 * MIB).unwrap();
    let complaint = daemon.error_output(&["kernels", "huge.o"]).await;
    says(&complaint, &["314572800 is over the limit of 268435456"]);
    stop(daemon).await;
}
