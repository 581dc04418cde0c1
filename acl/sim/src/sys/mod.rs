//! The system calls that have no safe wrapper in the form needed here.

mod forks;
pub(crate) mod mapping;

use std::fs::{self, File};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::thread::{self, JoinHandle};
use std::{io, mem, ptr};

use rustix::time::{ClockId, clock_gettime};

/// Starts a thread that receives none of the process's signals.
pub(crate) fn spawn_helper(
    name: String,
    body: impl FnOnce() + Send + 'static,
) -> io::Result<JoinHandle<()>> {
    // SAFETY: a zeroed sigset_t is valid, and the calls get pointers to live ones.
    let before = unsafe {
        let (mut all, mut before) = (mem::zeroed(), mem::zeroed());
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_BLOCK, &all, &mut before);
        before
    };
    let spawned = thread::Builder::new().name(name).spawn(body);
    // SAFETY: `before` is the mask that the call above stored.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &before, ptr::null_mut()) };
    spawned
}

/// Applies a lock command to one byte, and returns the lock type that the kernel reports.
fn lock_command(file: &File, command: i32, kind: i32, byte: usize) -> io::Result<i32> {
    // SAFETY: a zeroed flock is valid.
    let mut lock: libc::flock = unsafe { mem::zeroed() };
    lock.l_type = kind.try_into().map_err(io::Error::other)?;
    lock.l_start = byte.try_into().map_err(io::Error::other)?;
    lock.l_len = 1;
    // SAFETY: the descriptor is open, and every lock command takes a flock.
    while unsafe { libc::fcntl(file.as_raw_fd(), command, &mut lock) } != 0 {
        let error = io::Error::last_os_error();
        if error.kind() != io::ErrorKind::Interrupted {
            return Err(error);
        }
    }
    Ok(lock.l_type.into())
}

/// Takes a record lock, which a fork does not inherit. The lock ends when the process exits, or
/// when the process closes any descriptor of the file.
pub(crate) fn lock_byte(file: &File, byte: usize) -> io::Result<()> {
    lock_command(file, libc::F_SETLKW, libc::F_WRLCK, byte).map(drop)
}

pub(crate) fn unlock_byte(file: &File, byte: usize) -> io::Result<()> {
    lock_command(file, libc::F_SETLK, libc::F_UNLCK, byte).map(drop)
}

/// Sleeps until no process holds the byte's lock. The wait belongs to the open file, because the
/// kernel would report a deadlock if two processes waited for each other's record locks.
pub(crate) fn wait_for_unlock(file: &File, byte: usize) -> io::Result<()> {
    lock_command(file, libc::F_OFD_SETLKW, libc::F_RDLCK, byte)?;
    lock_command(file, libc::F_OFD_SETLK, libc::F_UNLCK, byte).map(drop)
}

/// Whether any process, this one included, holds the byte's lock.
pub(crate) fn byte_is_locked(file: &File, byte: usize) -> bool {
    lock_command(file, libc::F_OFD_GETLK, libc::F_WRLCK, byte).is_ok_and(|k| k != libc::F_UNLCK)
}

/// The peer's pid in this process's namespace, if it is visible there.
pub(crate) fn peer_pid(socket: BorrowedFd<'_>) -> Option<u32> {
    let (pid, uid, gid) = (0, 0, 0);
    let mut peer = libc::ucred { pid, uid, gid };
    let mut len = size_of::<libc::ucred>().try_into().ok()?;
    let (level, option) = (libc::SOL_SOCKET, libc::SO_PEERCRED);
    let out = (&raw mut peer).cast();
    // SAFETY: `out` points to a ucred, and `len` is its size.
    let status = unsafe { libc::getsockopt(socket.as_raw_fd(), level, option, out, &mut len) };
    (status == 0 && peer.pid > 0).then_some(peer.pid.cast_unsigned())
}

pub(crate) fn pid_namespace() -> Option<u64> {
    Some(fs::metadata("/proc/self/ns/pid").ok()?.ino())
}

pub(crate) fn millis_since_boot() -> u64 {
    let now = clock_gettime(ClockId::Boottime);
    (now.tv_sec * 1000 + now.tv_nsec / 1_000_000).cast_unsigned()
}

/// When this process started, rounded down, on the clock of [`millis_since_boot`].
pub(crate) fn start_time() -> Option<u64> {
    let stat = fs::read_to_string("/proc/self/stat").ok()?;
    let after_name = stat.rsplit_once(')')?.1;
    let ticks: u64 = after_name.split_whitespace().nth(19)?.parse().ok()?;
    Some(ticks * 1000 / rustix::param::clock_ticks_per_second())
}
