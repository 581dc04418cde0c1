//! Files that are not what their names say.

use std::os::unix::fs::symlink;

use super::samples::*;
use crate::support::*;

const LFS_POINTER: &[u8] = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n";

#[tokio::test]
async fn a_wrong_file_is_named_for_what_it_is() {
    let daemon = Daemon::start().await;
    for (contents, phrases) in [
        (LFS_POINTER.to_vec(), &["Git LFS", "git lfs pull"][..]),
        (b"# xet version 0\nfilesize = 9\n".into(), &["Xet pointer"]),
        (b"\n<!DOCTYPE html><title>Sign in</title>".into(), &["web page"]),
        (utf16("<html></html>"), &["web page"]),
        (b"Entry not found".into(), &["text file"]),
        (b"../../blobs/0123".into(), &["turned into text"]),
        (b"PK\x03\x04\0\0\x08\x08\0\0".into(), &["zip", "PyTorch", "save_pretrained"]),
        (b"\x80\x02\x8a\x0al\xfc\x9cF\xf9 j".into(), &["pickle"]),
        (b"GGUF\x03\0\0\0\0\0".into(), &["GGUF"]),
        (b"\x1f\x8b\x08\0\0\0\0\0\0\x03".into(), &["compressed"]),
        (vec![0; 4096], &["zeros", "not finished"]),
    ] {
        for name in ["model.safetensors", "model.safetensors.index.json"] {
            folder(&daemon, &[(name, contents.clone())]);
            refuses(&daemon, "d", &[phrases, &[name]].concat()).await;
        }
    }
    // The length of this header begins with the same bytes as a pickle.
    let header =
        format!("{:640}", r#"{"a": {"dtype": "U8", "shape": [2], "data_offsets": [0, 2]}}"#);
    folder(
        &daemon,
        &[("model.safetensors", [&640_u64.to_le_bytes(), header.as_bytes(), &[1]].concat())],
    );
    refuses(&daemon, "d", &["its header describes", "not finished"]).await;
    daemon.stop().await;
}

#[tokio::test]
async fn a_folder_with_no_usable_file_says_what_it_has() {
    let daemon = Daemon::start().await;
    for (name, phrase) in [
        ("pytorch_model-00001-of-00002.bin", "PyTorch files"),
        ("model-Q4.GGUF", "GGUF files"),
        ("model.safetensors.crdownload", "unfinished downloads"),
        ("config.json", "Finish the download"),
    ] {
        folder(&daemon, &[(name, vec![])]);
        refuses(&daemon, "d", &["has no .safetensors file", phrase, name]).await;
    }
    symlink("../../blobs/0123", daemon.path("d/model.safetensors")).unwrap();
    refuses(&daemon, "d", &["dangling link to ../../blobs/0123"]).await;

    folder(&daemon, &[("model.safetensors", weights(&["a"])), ("model.safetensors.aria2", vec![])]);
    refuses(&daemon, "d", &["download has not finished"]).await;
    rustix::fs::mkfifoat(rustix::fs::CWD, daemon.path("pipe"), 0o600.into()).unwrap();
    refuses(&daemon, "pipe", &["not a regular file"]).await;
    refuses(&daemon, "absent.safetensors", &["could not open absent.safetensors"]).await;
    daemon.stop().await;
}
