//! Says what to do about a Unix socket that cannot be opened.

use std::fs::{self, Metadata};
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use rustix::process::{Gid, getegid, geteuid, getgroups};
use tokio::sync::oneshot;

/// A name service may never answer, and the caller must still get its error.
const LOOK_UP_TIME: Duration = Duration::from_secs(2);

pub async fn advice(socket: &Path, failure: ErrorKind) -> Option<String> {
    match failure {
        ErrorKind::NotFound | ErrorKind::ConnectionRefused => {
            Some("Start the daemon, or name its socket with NPUD_SOCKET".to_owned())
        }
        ErrorKind::PermissionDenied => {
            let (socket, (sender, answer)) = (socket.to_owned(), oneshot::channel());
            // A runtime waits for its blocking tasks when it ends, so this is a thread of its own.
            std::thread::Builder::new().spawn(move || sender.send(on_permissions(&socket))).ok()?;
            tokio::time::timeout(LOOK_UP_TIME, answer).await.ok()?.ok()?
        }
        _ => None,
    }
}

/// The deepest path that can be inspected is the one that has refused this user.
fn on_permissions(socket: &Path) -> Option<String> {
    let (path, file) =
        socket.ancestors().find_map(|path| Some((path, fs::metadata(path).ok()?)))?;
    let (subject, group_bit) = match file.is_dir() {
        true => (format!("The folder {}", path.display()), 0o010),
        false => ("The socket".to_owned(), 0o020),
    };
    let group = uzers::get_group_by_gid(file.gid());
    let group = group.map_or(file.gid().to_string(), |it| it.name().to_string_lossy().into_owned());
    let remedy = match file.mode() & group_bit {
        0 => "Only its owner may use it, so ask the operator to change that mode".to_owned(),
        // Root's group gives much more than the use of npud.
        _ if file.gid() == 0 => "Ask the operator to give it a group that you are in".to_owned(),
        _ => way_into_group(&file, &group),
    };
    Some(format!("{subject} has the group {group} and mode {:03o}. {remedy}", file.mode() & 0o777))
}

fn way_into_group(file: &Metadata, group: &str) -> String {
    let gid = Gid::from_raw(file.gid());
    if getegid() == gid || getgroups().is_ok_and(|groups| groups.contains(&gid)) {
        return "This process is in that group, so look for an ACL or an SELinux or AppArmor rule"
            .to_owned();
    }
    let Some(user) = uzers::get_user_by_uid(geteuid().as_raw()) else {
        return format!("Run this process with gid {} among its groups", file.gid());
    };
    match user.groups().unwrap_or_default().iter().any(|it| it.gid() == file.gid()) {
        true => "You have joined that group since this session began, so log in again".to_owned(),
        false => {
            let user = user.name().to_string_lossy();
            format!("Ask the operator to run `usermod -aG {group} {user}`, and then log in again")
        }
    }
}
