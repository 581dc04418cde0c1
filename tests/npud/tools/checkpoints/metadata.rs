//! What `npud load` keeps beside the tensors.

use serde_json::json;

use super::samples::*;
use crate::support::*;

#[tokio::test]
async fn the_configuration_and_each_shards_metadata_are_kept() {
    let (daemon, config) = (Daemon::start().await, "{\r\n  \"größe\": Infinity\r\n}");
    folder(
        &daemon,
        &[
            (
                "1-of-2.safetensors",
                file_of(&["a"], 1, json!({"format": "pt", "bits": "8", "own": "x"})),
            ),
            ("2-of-2.safetensors", file_of(&["b"], 1, json!({"format": "pt", "bits": "4"}))),
            ("config.json", utf16(config)),
        ],
    );
    load(&daemon, "d").await;
    let expected = json!({
        "format": "pt", "own": "x", "bits": "4", "1-of-2.safetensors:bits": "8",
        "2-of-2.safetensors:bits": "4", "config.json": config,
    });
    assert_eq!(take(&daemon, &["a", "b"]).await, expected);

    folder(
        &daemon,
        &[
            ("m.safetensors", file_of(&["a"], 1, json!({"config.json": "own"}))),
            ("config.json", b"{}".into()),
        ],
    );
    load(&daemon, "d/m.safetensors").await;
    assert_eq!(take(&daemon, &["a"]).await, json!({"config.json": "own", "./config.json": "{}"}));
    put(daemon.path("d/config.json"), "<html>");
    loads(&daemon, "d", &["a"], &["config.json is not kept", "web page"]).await;

    folder(
        &daemon,
        &[("adapter_model.safetensors", weights(&["a"])), ("adapter_config.json", b"{}".into())],
    );
    load(&daemon, "d").await;
    assert_eq!(take(&daemon, &["a"]).await, json!({"adapter_config.json": "{}"}));
    daemon.stop().await;
}

#[tokio::test]
async fn metadata_over_the_limit_has_a_way_on() {
    let daemon = Daemon::start().await;
    let large = |names, letter: &str, size| {
        file_of(names, 1, json!({"format": "pt", "picture": letter.repeat(size)}))
    };
    folder(&daemon, &[("m.safetensors", large(&["a"], "A", 2 << 20))]);
    refuses(&daemon, "d", &["over the limit", "--skip-metadata \"picture\""]).await;
    load(&daemon, "d --skip-metadata picture").await;
    assert_eq!(take(&daemon, &["a"]).await, json!({"format": "pt"}));
    load(&daemon, "d --skip-metadata *").await;
    assert_eq!(take(&daemon, &["a"]).await, json!({}));

    folder(
        &daemon,
        &[
            ("1-of-2.safetensors", large(&["a"], "A", 600_000)),
            ("2-of-2.safetensors", large(&["b"], "B", 600_000)),
            ("config.json", json!({"labels": "C".repeat(600_000)}).to_string().into()),
        ],
    );
    says(
        &load(&daemon, "d").await,
        &["no room for these keys: 1-of-2.safetensors:picture", "config.json is not kept"],
    );
    assert_eq!(
        take(&daemon, &["a", "b"]).await,
        json!({"format": "pt", "picture": "B".repeat(600_000)})
    );
    daemon.stop().await;
}
