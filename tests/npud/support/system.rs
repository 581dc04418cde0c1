//! The system calls that the tests need and that have no safe wrapper.

use std::io;

/// The first of `gids` is the primary group.
pub fn become_user(uid: u32, gids: &[u32]) {
    // SAFETY: the list has the stated length.
    let outcomes = unsafe {
        [libc::setgroups(gids.len(), gids.as_ptr()), libc::setgid(gids[0]), libc::setuid(uid)]
    };
    assert_eq!(outcomes, [0; 3]);
}

/// Forks a child that only keeps this process's descriptors open, for half a minute at most.
pub fn fork_sleeper() -> i32 {
    // SAFETY: the child calls only async-signal-safe functions.
    unsafe {
        let pid = libc::fork();
        if pid == 0 {
            libc::sleep(30);
            libc::_exit(0);
        }
        pid
    }
}

/// Makes `SO_PEERPIDFD` and each system call newer than Linux 4.19 fail, in the command's process
/// and in its children.
pub fn act_as_linux_4_19(command: &mut tokio::process::Command) {
    const SO_PEERPIDFD: u32 = 77;
    /// The first system call that was added after 4.19, on every architecture.
    const PIDFD_SEND_SIGNAL: u32 = 424;
    let instruction =
        |code: u32, jt, jf, k| libc::sock_filter { code: code.try_into().unwrap(), jt, jf, k };
    let load = |offset| instruction(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0, offset);
    let unless = |value: i64, skip| {
        instruction(libc::BPF_JMP | libc::BPF_JEQ, 0, skip, value.try_into().unwrap())
    };
    let fail = |errno: i32| {
        instruction(libc::BPF_RET, 0, 0, libc::SECCOMP_RET_ERRNO | errno.cast_unsigned())
    };
    let mut filter = [
        load(0),
        instruction(libc::BPF_JMP | libc::BPF_JGE, 0, 1, PIDFD_SEND_SIGNAL),
        fail(libc::ENOSYS),
        unless(libc::SYS_getsockopt, 3),
        load(16 + 2 * 8),
        unless(SO_PEERPIDFD.into(), 1),
        fail(libc::ENOPROTOOPT),
        instruction(libc::BPF_RET, 0, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let install = move || {
        let program = libc::sock_fprog { len: 8, filter: filter.as_mut_ptr() };
        // SAFETY: the program has the stated length, and outlives the call.
        let failed = unsafe {
            libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) != 0
                || libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program) != 0
        };
        if failed { Err(io::Error::last_os_error()) } else { Ok(()) }
    };
    // SAFETY: the closure only makes system calls.
    unsafe { command.pre_exec(install) };
}

pub fn limit_open_files(command: &mut tokio::process::Command, limit: u64) {
    use rustix::process::{Resource, Rlimit, setrlimit};
    let limit = Rlimit { current: Some(limit), maximum: Some(limit) };
    // SAFETY: the closure makes one system call, and allocates nothing.
    unsafe { command.pre_exec(move || Ok(setrlimit(Resource::Nofile, limit)?)) };
}

/// Makes the kernel kill the command's process when the thread that spawns it ends. That works even
/// if the test is killed, or the process is stopped.
pub fn end_with_this_thread(command: &mut tokio::process::Command) {
    use rustix::process::{Signal, set_parent_process_death_signal};
    // SAFETY: the closure makes one system call, and allocates nothing.
    unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
}

pub fn set_umask(command: &mut tokio::process::Command, mask: u32) {
    let set = move || {
        rustix::process::umask(rustix::fs::Mode::from_raw_mode(mask));
        Ok(())
    };
    // SAFETY: the closure makes one system call, and allocates nothing.
    unsafe { command.pre_exec(set) };
}
