//! Checks access to the driver's files. It does not open them, because that would claim a chip.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use npud_proto::v1::Finding;
use rustix::fs::{Access, AtFlags, CWD, accessat};
use rustix::io::Errno;

use super::Check;
use crate::names::Id;

const CHECK: Check = Check("device files");
const REQUIRED: [&str; 2] = ["davinci_manager", "hisi_hdc"];
/// The driver of the Ascend 950 does not have this file.
const OPTIONAL: &str = "devmm_svm";

/// Checks the files of the `served` chips, or of all chips if that list is empty.
pub fn check(folder: &Path, served: &[u32]) -> Finding {
    let is_chip = |name: &String| {
        let id = name.strip_prefix("davinci").and_then(|number| number.parse().ok());
        id.is_some_and(|id| served.is_empty() || served.contains(&id))
    };
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names: Vec<_> =
        entries.filter_map(|entry| entry.file_name().into_string().ok()).filter(is_chip).collect();
    names.sort();
    let chips = names.len();
    let mut missing: Vec<_> =
        REQUIRED.into_iter().filter(|name| !folder.join(name).exists()).collect();
    missing.extend((chips == 0).then_some("davinci<N>"));
    if !missing.is_empty() {
        return CHECK.failure(
            format!("{} has no {}", folder.display(), missing.join(", ")),
            "Install the Ascend driver, and see that `npu-smi info` lists the chips. A container \
             needs these files passed in.",
        );
    }
    names.extend(REQUIRED.map(String::from));
    names.extend(folder.join(OPTIONAL).exists().then(|| OPTIONAL.to_owned()));
    let refusal = |name: &String| {
        let access = Access::READ_OK | Access::WRITE_OK;
        let error = accessat(CWD, folder.join(name), access, AtFlags::EACCESS).err()?;
        Some((name.clone(), error))
    };
    let refused: Vec<_> = names.iter().filter_map(refusal).collect();
    let uid = rustix::process::geteuid().as_raw();
    let user = Id::User(uid);
    let Some((first, error)) = refused.first() else {
        return CHECK
            .ok(format!("uid {user} may open the driver's files, and those of {chips} chips"));
    };
    let (gid, mode) =
        fs::metadata(folder.join(first)).map_or((0, 0), |file| (file.gid(), file.mode() & 0o777));
    let refused: Vec<_> = refused.iter().map(|(name, _)| name.as_str()).collect();
    CHECK.failure(
        format!(
            "uid {user} may not open {}; {first} has group {} and mode {mode:03o}",
            refused.join(", "),
            Id::Group(gid)
        ),
        remedy(*error, uid, gid, mode),
    )
}

fn remedy(error: Errno, uid: u32, gid: u32, mode: u32) -> String {
    if error == Errno::PERM {
        "A device cgroup forbids it. Drop DevicePolicy= from the unit, or give the container these \
         devices."
            .to_owned()
    } else if gid == 0 || mode & 0o060 != 0o060 {
        "They should have the driver's group (HwHiAiUser) and mode 660. The driver's init script, \
         host_sys_init, sets that at boot; see that it has run."
            .to_owned()
    } else {
        format!("Run `usermod -aG {gid} $(id -nu {uid})`, and restart npud.")
    }
}

#[cfg(test)]
mod tests {
    use npud_proto::v1::Verdict;

    use super::*;

    #[test]
    fn missing_files_are_named_and_a_950_needs_no_svm() {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("davinci_manager"), "").unwrap();
        let finding = check(folder.path(), &[]);
        assert_eq!(finding.verdict(), Verdict::Failure);
        assert!(finding.detail.ends_with("has no hisi_hdc, davinci<N>"), "{finding:?}");
        for name in ["hisi_hdc", "davinci0", "davinci15"] {
            fs::write(folder.path().join(name), "").unwrap();
        }
        let finding = check(folder.path(), &[]);
        assert!(finding.verdict() == Verdict::Ok && finding.detail.contains("2 chips"));
        assert!(check(folder.path(), &[15]).detail.contains("1 chips"));
    }

    #[test]
    fn joining_a_group_is_advised_only_where_it_would_help() {
        assert!(remedy(Errno::ACCESS, 990, 1001, 0o660).contains("usermod -aG 1001"));
        assert!(remedy(Errno::ACCESS, 990, 0, 0o660).contains("host_sys_init"));
        assert!(remedy(Errno::ACCESS, 990, 1001, 0o600).contains("host_sys_init"));
        assert!(remedy(Errno::PERM, 0, 1001, 0o660).contains("cgroup"));
    }
}
