//! Which files `npud load` takes from a folder.

use super::samples::*;
use crate::support::*;

const ONE: &str = "model-00001-of-00002.safetensors";
const TWO: &str = "model-00002-of-00002.safetensors";
const INDEX: &str = "model.safetensors.index.json";
const SINGLE: &str = "model.safetensors";

#[tokio::test]
async fn shards_with_no_index_load_only_if_none_is_missing() {
    let daemon = Daemon::start().await;
    folder(&daemon, &[(ONE, weights(&["a"])), (TWO, weights(&["b"]))]);
    assert!(!loads(&daemon, "d", &["a", "b"], &["2 shards", ONE, TWO]).await.contains("Warning"));
    loads(&daemon, &format!("d/{TWO}"), &["b"], &["only shard 2 of 2"]).await;

    folder(&daemon, &[(ONE, weights(&["a"])), (TWO, weights(&["a"]))]);
    refuses(&daemon, "d", &["several shards hold \"a\"", ONE, TWO]).await;
    folder(&daemon, &[("unet-00002-of-99999999999.fp16.safetensors", weights(&["a"]))]);
    refuses(&daemon, "d", &["missing: 1, 3 to 99999999999"]).await;
    folder(
        &daemon,
        &[("model-00000-of-00002.safetensors", weights(&["z"])), (ONE, weights(&["a"]))],
    );
    loads(&daemon, "d", &["z", "a"], &["numbered from 0"]).await;
    put(daemon.path("d").join(TWO), weights(&["b"]));
    assert!(!loads(&daemon, "d", &["z", "a", "b"], &[]).await.contains("Warning"));
    put(daemon.path("d/model-00001-of-00001.safetensors"), weights(&["c"]));
    refuses(&daemon, "d", &["several checkpoints", "00001-of-00001", "with its other shards"])
        .await;
    daemon.stop().await;
}

#[tokio::test]
async fn a_variant_is_found_in_each_spelling() {
    let daemon = Daemon::start().await;
    let (one, two) =
        ("model.bf16-00001-of-00002.safetensors", "model.bf16-00002-of-00002.safetensors");
    folder(
        &daemon,
        &[
            (SINGLE, weights(&["plain"])),
            ("model.fp16.safetensors", weights(&["half"])),
            (one, weights(&["a"])),
            (two, weights(&["b"])),
            ("model.safetensors.index.bf16.json", index_of(&[("a", one), ("b", two)])),
            ("model-00001-of-00002.int8.safetensors", weights(&["c"])),
            ("model-00002-of-00002.int8.safetensors", weights(&["d"])),
        ],
    );
    loads(&daemon, "d", &["plain"], &["not loaded", "model.fp16.safetensors"]).await;
    loads(&daemon, "d --variant fp16", &["half"], &[]).await;
    loads(&daemon, "d --variant bf16", &["a", "b"], &["Files: model.safetensors.index.bf16.json"])
        .await;
    loads(&daemon, "d --variant int8", &["c", "d"], &[]).await;
    refuses(&daemon, "d --variant fp8", &["no checkpoint of the variant \"fp8\"", "model.fp16"])
        .await;
    refuses(&daemon, "d/model.safetensors --variant fp16", &["is no folder"]).await;

    folder(&daemon, &[("model.fp16.safetensors", weights(&["half"]))]);
    loads(&daemon, "d", &["half"], &["Files: model.fp16.safetensors"]).await;
    put(daemon.path("d/model.bf16.safetensors"), weights(&["other"]));
    refuses(&daemon, "d", &["model.bf16.safetensors, model.fp16.safetensors", "--variant"]).await;
    daemon.stop().await;
}

#[tokio::test]
async fn a_single_file_comes_before_an_index_unless_it_is_a_part_or_a_pointer() {
    let daemon = Daemon::start().await;
    folder(&daemon, &[(SINGLE, weights(&["new"])), (INDEX, index_of(&[("a", ONE), ("b", TWO)]))]);
    loads(
        &daemon,
        "d",
        &["new"],
        &["Files: model.safetensors from", "not loaded: model.safetensors.index"],
    )
    .await;
    put(daemon.path("d").join(ONE), weights(&["a"]));
    put(daemon.path("d").join(TWO), weights(&["b"]));
    loads(&daemon, "d", &["new"], &[ONE, TWO]).await;
    put(daemon.path("d").join(SINGLE), "version https://git-lfs.github.com/spec/v1\n");
    loads(&daemon, "d", &["a", "b"], &["not loaded: model.safetensors."]).await;

    let index = index_of(&[("body", SINGLE), ("head", "mtp.safetensors")]);
    folder(
        &daemon,
        &[(SINGLE, weights(&["body"])), ("mtp.safetensors", weights(&["head"])), (INDEX, index)],
    );
    loads(&daemon, "d", &["body", "head"], &[]).await;
    loads(&daemon, "d/model.safetensors", &["body"], &["only one of the shards"]).await;

    let stale = ("diffusion_pytorch_model.safetensors.index.json", index_of(&[("a", ONE)]));
    folder(&daemon, &[("diffusion_pytorch_model.safetensors", weights(&["new"])), stale]);
    loads(&daemon, "d", &["new"], &["not loaded: diffusion_pytorch_model.safetensors.index"]).await;
    let index = index_of(&[("a", ONE), ("b", TWO), ("c", "extra.safetensors")]);
    folder(
        &daemon,
        &[
            (ONE, weights(&["a"])),
            (TWO, weights(&["b"])),
            ("extra.safetensors", weights(&["c"])),
            ("own.safetensors.index.json", index),
        ],
    );
    loads(&daemon, "d", &["c", "a", "b"], &[]).await;
    daemon.stop().await;
}

#[tokio::test]
async fn other_files_beside_the_model_are_named_or_ignored() {
    let daemon = Daemon::start().await;
    folder(
        &daemon,
        &[
            ("consolidated.safetensors", weights(&["all"])),
            ("adapter_model.safetensors", weights(&["lora"])),
            ("2_Dense/model.safetensors", weights(&["dense"])),
            (ONE, weights(&["a"])),
            (TWO, weights(&["b"])),
        ],
    );
    let left_out = "adapter_model.safetensors, consolidated.safetensors, 2_Dense/model.safetensors";
    loads(&daemon, "d", &["a", "b"], &[left_out]).await;
    put(daemon.path("d/config.json"), r#"{"transformers_weights": "consolidated.safetensors"}"#);
    loads(&daemon, "d", &["all"], &[]).await;
    put(daemon.path("d/config.json"), r#"{"transformers_weights": "../other.safetensors"}"#);
    refuses(&daemon, "d", &["outside"]).await;

    folder(
        &daemon,
        &[
            ("Flux.1-dev.SafeTensors", weights(&["a"])),
            ("._Flux.1-dev.safetensors", vec![0, 5, 0x16, 7]),
            ("._model.safetensors.index.json", vec![0, 5, 0x16, 7]),
            (".model.safetensors", weights(&["hidden"])),
            (".cache/model.safetensors", weights(&["hidden"])),
            ("model.safetensors/notes.txt", vec![]),
        ],
    );
    assert!(!loads(&daemon, "d", &["a"], &["Flux.1-dev.SafeTensors"]).await.contains("Warning"));
    put(daemon.path("d/vae.safetensors"), weights(&["b"]));
    refuses(&daemon, "d", &["Flux.1-dev.SafeTensors, vae.safetensors"]).await;
    folder(
        &daemon,
        &[("adapter_model.safetensors", weights(&["lora"])), ("pytorch_model.bin", vec![])],
    );
    loads(&daemon, "d", &["lora"], &["not loaded: pytorch_model.bin"]).await;
    daemon.stop().await;
}

#[tokio::test]
async fn a_pipeline_is_loaded_one_subfolder_at_a_time() {
    let daemon = Daemon::start().await;
    folder(
        &daemon,
        &[
            ("model_index.json", b"{}".into()),
            ("text_encoder/model.safetensors", weights(&["text"])),
            ("unet/diffusion_pytorch_model.safetensors", weights(&["full"])),
            ("unet/diffusion_pytorch_model.fp16.safetensors", weights(&["half"])),
        ],
    );
    refuses(&daemon, "d", &["text_encoder, unet", "--subfolder"]).await;
    loads(&daemon, "d/unet", &["full"], &[]).await;
    loads(&daemon, "d --subfolder unet --variant fp16", &["half"], &[]).await;
    refuses(&daemon, "d --subfolder vae", &["no subfolder \"vae\""]).await;
    daemon.stop().await;
}

#[tokio::test]
async fn an_index_that_disagrees_with_its_shards_is_never_followed_in_silence() {
    let daemon = Daemon::start().await;
    folder(&daemon, &[(ONE, weights(&["a", "tied"])), (TWO, weights(&["b", "tied"]))]);
    let index = |homes: &[(&str, &str)]| put(daemon.path("d").join(INDEX), index_of(homes));
    index(&[("a", ONE), ("tied", TWO), ("mtp.fc", TWO)]);
    refuses(&daemon, "d", &["\"mtp.fc\"", "--allow-missing"]).await;
    loads(&daemon, "d --allow-missing", &["a", "b", "tied"], &["lacks 1 tensor", "mtp.fc"]).await;
    index(&[("a", TWO), ("b", TWO), ("tied", ONE)]);
    loads(&daemon, "d", &["a", "tied", "b"], &["another shard than the index says: a."]).await;
    index(&[("a", ONE)]);
    loads(&daemon, "d", &["a", "tied"], &["only part of the model", "omits 2", TWO]).await;
    index(&[("a", ONE), ("c", "gone.safetensors")]);
    refuses(&daemon, "d --allow-missing", &["missing: gone.safetensors", "stale"]).await;

    let text = String::from_utf8(index_of(&[("a", ONE), ("tied", TWO)])).unwrap();
    put(daemon.path("d").join(INDEX), utf16(&text));
    loads(&daemon, "d", &["a", "b", "tied"], &[]).await;
    daemon.stop().await;
}

#[tokio::test]
async fn a_side_file_never_stands_for_the_model_in_silence() {
    let daemon = Daemon::start().await;
    let (side, model) =
        (("mtp.safetensors", weights(&["side"])), ("model.safetensors", weights(&["a"])));
    for unfinished in ["model.safetensors.part", ".cache/huggingface/download/abc.incomplete"] {
        folder(&daemon, &[side.clone(), (unfinished, vec![])]);
        refuses(&daemon, "d", &["unfinished", unfinished.rsplit('/').next().unwrap()]).await;
        loads(&daemon, "d/mtp.safetensors", &["side"], &[]).await;
    }
    for other in ["diffusion_pytorch_model.bin", "consolidated.00.pth", "model.gguf"] {
        folder(&daemon, &[side.clone(), (other, vec![]), ("mtp.pt", vec![])]);
        loads(&daemon, "d", &["side"], &[&format!("not loaded: {other}.")]).await;
    }
    let copies = ["pytorch_model.bin", "original/consolidated.00.pth", "optimizer.pt", "q4.gguf"];
    folder(&daemon, &[&copies.map(|it| (it, vec![]))[..], &[model]].concat());
    assert!(!loads(&daemon, "d", &["a"], &[]).await.contains("Warning"));
    for part in ["mm_projector.bin", "2_Dense/pytorch_model.bin"] {
        put(daemon.path("d").join(part), "");
        loads(&daemon, "d", &["a"], &[part]).await;
    }
    folder(&daemon, &[("vae/diffusion_pytorch_model.bin", vec![])]);
    refuses(&daemon, "d", &["PyTorch files: vae/diffusion_pytorch_model.bin"]).await;
    put(daemon.path("d/unet/diffusion_pytorch_model.safetensors"), weights(&["a"]));
    refuses(&daemon, "d", &["do: unet", "vae/diffusion_pytorch_model.bin"]).await;

    let adapter = ("adapter_model.safetensors", weights(&["lora"]));
    folder(&daemon, &[side, adapter, ("adapter_config.json", b"{}".into())]);
    loads(&daemon, "d", &["lora"], &["not loaded: mtp.safetensors"]).await;
    folder(&daemon, &[("m-1.safetensors", weights(&["a"])), ("m-2.safetensors", weights(&["b"]))]);
    loads(&daemon, "d/m-1.safetensors", &["a"], &["only one part", "m-2.safetensors"]).await;
    daemon.stop().await;
}

#[tokio::test]
async fn the_weights_that_the_configuration_names_are_taken_or_the_load_fails() {
    let daemon = Daemon::start().await;
    let files =
        [("model.safetensors", "old"), ("w/new.safetensors", "new"), (ONE, "a"), (TWO, "b")];
    folder(&daemon, &files.map(|(file, tensor)| (file, weights(&[tensor]))));
    let name = |value: &str| {
        put(daemon.path("d/config.json"), format!("{{\"transformers_weights\": {value}}}"))
    };
    name(r#""w/new.safetensors""#);
    load(&daemon, "d").await;
    assert!(take(&daemon, &["new"]).await["config.json"].is_string());
    name("null");
    loads(&daemon, "d", &["old"], &[]).await;
    name(&format!("{ONE:?}"));
    loads(&daemon, "d", &["a"], &["only shard 1 of 2"]).await;
    name(r#""gone.safetensors""#);
    refuses(&daemon, "d", &["lacks", "gone.safetensors"]).await;
    name(r#""w/new.safetensors", "limit": Infinity"#);
    refuses(&daemon, "d", &["config.json", "cannot be read as JSON"]).await;
    daemon.stop().await;
}

#[tokio::test]
async fn a_path_that_is_meant_as_something_else_gets_advice() {
    let daemon = Daemon::start().await;
    for path in ["https://huggingface.co/a/b", "hf://a/b", "a/b/", "a/b@main"] {
        refuses(&daemon, path, &[path, "ORG/NAME"]).await;
    }
    refuses(&daemon, "~/models/a", &["whole path"]).await;
    daemon.stop().await;
}
