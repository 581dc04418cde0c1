//! What the kernel knows about the process at the other end of a Unix socket.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};

use tokio::net::UnixStream;

use crate::broker::Credentials;

/// These two have the same numbers on x86-64 and aarch64.
const SO_PEERGROUPS: i32 = 59;
const SO_PEERPIDFD: i32 = 77;

pub fn identify(socket: &UnixStream) -> io::Result<Credentials> {
    // If a pidfd and a file of `/proc` cannot be opened, the caller would get the wrong identity.
    drop((socket.as_fd().try_clone_to_owned()?, socket.as_fd().try_clone_to_owned()?));
    let credentials = socket.peer_cred()?;
    let mut gids = option_words(socket, SO_PEERGROUPS).unwrap_or_default();
    if !gids.contains(&credentials.gid()) {
        gids.insert(0, credentials.gid());
    }
    // Since Linux 6.5. Unlike pidfd_open, it cannot name a later process with the same pid.
    let pidfd =
        option_words(socket, SO_PEERPIDFD).and_then(|words| words.first().copied()).map(|fd| {
            // SAFETY: the kernel has just opened this descriptor for us.
            unsafe { OwnedFd::from_raw_fd(fd.cast_signed()) }
        });
    Ok(Credentials::local(
        credentials.uid(),
        gids,
        credentials.pid().unwrap_or(0).cast_unsigned(),
        pidfd,
    ))
}

/// Reads a socket option that is a list of 32-bit words.
fn option_words(socket: &UnixStream, option: i32) -> Option<Vec<u32>> {
    let mut length: libc::socklen_t = 4;
    loop {
        let mut words = vec![0_u32; length.div_ceil(4) as usize];
        // SAFETY: `words` has room for `length` bytes.
        let outcome = unsafe {
            libc::getsockopt(
                socket.as_raw_fd(),
                libc::SOL_SOCKET,
                option,
                words.as_mut_ptr().cast(),
                &mut length,
            )
        };
        if outcome == 0 {
            words.truncate(length as usize / 4);
            return Some(words);
        }
        // With ERANGE the kernel has stored the length that it needs.
        if io::Error::last_os_error().raw_os_error() != Some(libc::ERANGE)
            || length as usize <= 4 * words.len()
        {
            return None;
        }
    }
}
