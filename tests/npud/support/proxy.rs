//! A proxy for a daemon's socket. It passes bytes but no descriptors, so clients get no ring.

use std::path::{Path, PathBuf};

use tokio::net::{UnixListener, UnixStream};

pub fn proxy(path: &Path, socket: PathBuf) {
    let listener = UnixListener::bind(path).unwrap();
    tokio::spawn(async move {
        while let Ok((mut near, _)) = listener.accept().await {
            let mut far = UnixStream::connect(&socket).await.unwrap();
            tokio::spawn(async move { tokio::io::copy_bidirectional(&mut near, &mut far).await });
        }
    });
}
