//! Models in the local Hugging Face cache.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use super::samples::*;
use crate::support::*;

const NEW: &str = "1111111111111111111111111111111111111111";
const OLD: &str = "2222222222222222222222222222222222222222";
const MODEL: &str = "home/.cache/huggingface/hub/models--org--tiny";

fn add_file(model: &Path, commit: &str, name: &str, contents: impl AsRef<[u8]>) {
    let (blob, snapshot) = (
        format!("{:08x}", crc32fast::hash(contents.as_ref())),
        model.join("snapshots").join(commit),
    );
    put(model.join("blobs").join(&blob), contents);
    fs::create_dir_all(&snapshot).unwrap();
    symlink(format!("../../blobs/{blob}"), snapshot.join(name)).unwrap();
}

fn fill_cache(model: &Path) {
    add_file(
        model,
        NEW,
        "model.safetensors.index.json",
        index_of(&[("a", "1.safetensors"), ("b", "2.safetensors")]),
    );
    add_file(model, NEW, "1.safetensors", weights(&["a"]));
    add_file(model, NEW, "2.safetensors", weights(&["b"]));
    add_file(model, NEW, "config.json", "{}");
    add_file(model, OLD, "model.safetensors", weights(&["old"]));
    put(model.join("refs/main"), NEW);
    put(model.join("refs/refs/pr/1"), format!("{OLD}\n"));
}

#[tokio::test]
async fn an_id_a_models_folder_and_a_snapshot_are_one_source() {
    let daemon = Daemon::start().await;
    fill_cache(&daemon.path(MODEL));
    let location = format!("Fingerprint: org/tiny@{NEW}/model.safetensors.index.json headers=");
    says(&load(&daemon, "org/tiny").await, &[&location, "config.json"]);
    for path in [
        MODEL.to_owned(),
        format!("{MODEL}/snapshots/{NEW}"),
        format!("{MODEL}/snapshots/{NEW}/model.safetensors.index.json"),
    ] {
        says(&load(&daemon, &format!("{path} --replace")).await, &["the same fingerprint"]);
    }
    fill_cache(&daemon.path("mounted/models--org--tiny"));
    let copy =
        load_with(&daemon, "org/tiny --replace", &[("HF_HUB_CACHE", "mounted".as_ref())]).await;
    says(&copy.unwrap(), &["Nothing to do", "the same contents"]);
    take(&daemon, &["a", "b"]).await;

    for revision in ["refs/pr/1", OLD, &OLD[..8]] {
        loads(&daemon, &format!("org/tiny --revision {revision}"), &["old"], &[OLD]).await;
    }
    put(daemon.path("org/tiny/model.safetensors"), weights(&["local"]));
    loads(&daemon, "org/tiny", &["local"], &[]).await;
    refuses(&daemon, "org/tiny --revision main", &["--revision needs"]).await;
    daemon.stop().await;
}

#[tokio::test]
async fn the_variables_name_the_cache_in_huggingface_hubs_order() {
    let daemon = Daemon::start().await;
    let mut env: Vec<(_, &Path)> = Vec::new();
    for (variable, value, cache) in [
        ("XDG_CACHE_HOME", "xdg", "xdg/huggingface/hub"),
        ("HF_HOME", "~/hf", "home/hf/hub"),
        ("HUGGINGFACE_HUB_CACHE", "$HOME/legacy", "home/legacy"),
        ("HF_HUB_CACHE", "direct", "direct"),
    ] {
        add_file(
            &daemon.path(cache).join("models--gpt2"),
            NEW,
            "model.safetensors",
            weights(&[variable]),
        );
        env.push((variable, value.as_ref()));
        load_with(&daemon, "gpt2", &env).await.unwrap();
        take(&daemon, &[variable]).await;
    }
    daemon.stop().await;
}

#[tokio::test]
async fn what_the_cache_lacks_is_named_with_the_command_that_fetches_it() {
    let daemon = Daemon::start().await;
    let model = daemon.path(MODEL);
    fill_cache(&model);
    refuses(
        &daemon,
        "org/other --revision v2",
        &["`hf download org/other --revision v2`", ".cache/huggingface/hub"],
    )
    .await;
    refuses(&daemon, "Tiny", &["which has org/tiny"]).await;
    refuses(
        &daemon,
        "org/tiny --revision v2",
        &["`hf download org/tiny --revision v2`", "main", OLD],
    )
    .await;
    refuses(&daemon, "org/tiny --revision ../x", &["is not a revision"]).await;
    fs::remove_file(model.join("snapshots").join(NEW).join("2.safetensors")).unwrap();
    refuses(
        &daemon,
        "org/tiny",
        &["missing: 2.safetensors", &format!("hf download org/tiny --revision {NEW}")],
    )
    .await;
    fs::remove_dir_all(model.join("blobs")).unwrap();
    refuses(&daemon, "org/tiny", &["dangling link"]).await;
    fs::remove_file(model.join("refs/main")).unwrap();
    refuses(&daemon, "org/tiny", &["choose with --revision", NEW, OLD]).await;
    daemon.stop().await;
}
