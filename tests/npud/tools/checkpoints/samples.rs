//! Small checkpoints, and ways to load them.

use std::fs;
use std::path::Path;

use serde_json::{Map, Value, json};

use crate::support::*;

/// A safetensors file in which each tensor is the one byte `value`.
pub fn file_of(names: &[&str], value: u8, metadata: Value) -> Vec<u8> {
    let mut header = json!({"__metadata__": metadata});
    for (place, name) in names.iter().enumerate() {
        header[name] = json!({"dtype": "U8", "shape": [1], "data_offsets": [place, place + 1]});
    }
    let header = header.to_string();
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &vec![value; names.len()]].concat()
}

pub fn weights(names: &[&str]) -> Vec<u8> {
    file_of(names, 1, json!({}))
}

pub fn index_of(homes: &[(&str, &str)]) -> Vec<u8> {
    let weight_map: Map<_, _> =
        homes.iter().map(|&(name, shard)| (name.into(), shard.into())).collect();
    json!({"metadata": {}, "weight_map": weight_map}).to_string().into()
}

pub fn put(path: impl AsRef<Path>, contents: impl AsRef<[u8]>) {
    fs::create_dir_all(path.as_ref().parent().unwrap()).unwrap();
    fs::write(path, contents).unwrap();
}

pub fn utf16(text: &str) -> Vec<u8> {
    format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect()
}

/// Makes the folder `d` hold only these files.
pub fn folder(daemon: &Daemon, files: &[(&str, Vec<u8>)]) {
    let _ = fs::remove_dir_all(daemon.path("d"));
    files.iter().for_each(|(name, contents)| put(daemon.path("d").join(name), contents));
}

/// Loads the set `m`, and returns all that the command has printed.
pub async fn load_with(
    daemon: &Daemon,
    words: &str,
    env: &[(&str, &Path)],
) -> Result<String, String> {
    let mut command = npud();
    command.args(["load", "--name", "m", "--device", "0"]).args(words.split(' '));
    command.env("NPUD_SOCKET", daemon.socket()).env("HOME", daemon.path("home"));
    let output =
        command.envs(env.iter().copied()).current_dir(daemon.path("")).output().await.unwrap();
    let text = String::from_utf8([output.stderr, output.stdout].concat()).unwrap();
    assert!(matches!(output.status.code(), Some(0 | 1)), "{text}");
    if output.status.success() { Ok(text) } else { Err(text) }
}

pub async fn load(daemon: &Daemon, words: &str) -> String {
    load_with(daemon, words, &[]).await.unwrap()
}

/// Checks the names of the tensors of `m`, evicts it, and returns its metadata.
pub async fn take(daemon: &Daemon, names: &[&str]) -> Value {
    let client = daemon.client().await;
    let set = client.lookup_set("m", None).await.unwrap();
    let found: Vec<_> = set.manifest().await.unwrap().into_iter().map(|it| it.name).collect();
    assert_eq!(found, names);
    client.evict_set("m", npud_client::Eviction::Wait(None)).await.unwrap();
    json!(set.metadata)
}

/// Checks that the load gives these tensors and says these phrases.
pub async fn loads(daemon: &Daemon, words: &str, names: &[&str], phrases: &[&str]) -> String {
    let said = load(daemon, words).await;
    says(&said, phrases);
    take(daemon, names).await;
    said
}

pub async fn refuses(daemon: &Daemon, words: &str, phrases: &[&str]) {
    says(&load_with(daemon, words, &[]).await.unwrap_err(), phrases);
}
