//! Finds the features that cannot work because this CANN lacks their functions.

use npud_acl::{Functions, LaunchPath};
use npud_proto::v1::Finding;

use super::Check;

const CHECK: Check = Check("symbols");

/// Each entry is required. If an entry names several functions, any one of them is enough.
const ESSENTIAL: &[&str] = &[
    "aclInit",
    "aclrtGetDeviceCount",
    "aclrtGetPhyDevIdByUserDevId|aclrtGetPhyDevIdByLogicDevId|rtGetDevicePhyIdByIndex",
    "aclrtSetDevice",
    "aclrtResetDevice",
    "aclrtCreateContext",
    "aclrtDestroyContext",
    "aclrtGetCurrentContext",
    "aclrtSetCurrentContext",
    "aclrtCreateStream",
    "aclrtDestroyStream",
    "aclrtSynchronizeStream",
    "aclrtStreamQuery",
    "aclrtMalloc",
    "aclrtFree",
    "aclrtMallocHost",
    "aclrtFreeHost",
    "aclrtMemcpy",
    "aclrtMemcpyAsync",
    "aclrtMemset",
    "aclrtCreateEventExWithFlag",
    "aclrtDestroyEvent",
    "aclrtRecordEvent",
    "aclrtQueryEventStatus",
];

const FEATURES: [(&str, &[&str]); 10] = [
    (
        "sharing",
        &[
            "aclrtDeviceGetBareTgid|rtDeviceGetBareTgid",
            "aclrtIpcMemGetExportKey|rtIpcSetMemoryName",
            "aclrtIpcMemSetImportPid|rtSetIpcMemPid",
            "aclrtIpcMemImportByKey|rtIpcOpenMemory",
            "aclrtIpcMemClose|rtIpcCloseMemory",
            "aclrtIpcMemClose|rtIpcDestroyMemoryName",
        ],
    ),
    ("sharing across a super pod", &["aclrtIpcMemImportPidInterServer|rtSetIpcMemorySuperPodPid"]),
    ("the exact check of the size that a publisher states", &["aclrtMemGetAddressRange"]),
    ("stopping a hung kernel", &["aclrtStreamAbort"]),
    ("recovering a chip that has failed", &["aclrtResetDeviceForce"]),
    ("direct copies between chips", &["aclrtDeviceCanAccessPeer", "aclrtDeviceEnablePeerAccess"]),
    (
        "naming the step of a replay that has faulted",
        &["aclrtGetThreadLastTaskId", "aclrtSetExceptionInfoCallback"],
    ),
    ("memory figures", &["aclrtGetMemInfo"]),
    ("timings", &["aclrtEventElapsedTime"]),
    ("the profiler", &["aclprofInit", "aclprofStart", "aclprofStop", "aclprofCreateConfig"]),
];

pub fn symbols(functions: &Functions) -> Finding {
    let path = LaunchPath::best(functions);
    judge(&functions.missing(), path.check_present(functions).is_ok())
}

fn judge(missing: &[&str], can_launch: bool) -> Finding {
    let lacking = |needs: &[&str]| {
        let unmet = needs.iter().filter(|need| need.split('|').all(|name| missing.contains(&name)));
        unmet.map(|need| need.replace('|', " or ")).collect::<Vec<_>>().join(", ")
    };
    let essential = lacking(ESSENTIAL);
    if !essential.is_empty() {
        return CHECK.failure(
            format!("this CANN lacks {essential}"),
            "Install CANN 8.1 or later, with libascendcl.so and libruntime.so in one folder.",
        );
    }
    let mut lost: Vec<_> = FEATURES
        .iter()
        .map(|(feature, needs)| (feature, lacking(needs)))
        .filter(|(_, lacks)| !lacks.is_empty())
        .map(|(feature, lacks)| format!("{feature} (no {lacks})"))
        .collect();
    lost.extend((!can_launch).then(|| "kernels (no launch path)".to_owned()));
    match (missing.len(), &lost[..]) {
        (0, _) => CHECK.ok("every function that npud calls is there"),
        (count, []) => {
            CHECK.ok(format!("{count} functions are absent, and no main feature is lost"))
        }
        _ => CHECK.warning(
            format!("these will not work: {}", lost.join("; ")),
            "If you need them, install a later CANN toolkit, whole.",
        ),
    }
}

#[cfg(test)]
mod tests {
    use npud_proto::v1::Verdict;

    use super::*;

    #[test]
    fn a_function_is_missed_only_if_nothing_stands_in() {
        assert_eq!(judge(&["aclrtIpcMemClose"], true).verdict(), Verdict::Ok);
        let finding = judge(&["aclrtIpcMemClose", "rtIpcCloseMemory"], true);
        assert!(finding.verdict() == Verdict::Warning && finding.detail.contains("sharing"));
        let finding = judge(&["aclrtMemGetAddressRange"], true);
        assert!(finding.verdict() == Verdict::Warning && finding.detail.contains("size"));
        assert!(judge(&["rtLaunch"], false).detail.contains("kernels"));
        assert_eq!(judge(&["aclrtMalloc"], true).verdict(), Verdict::Failure);
    }

    #[test]
    fn every_name_is_a_function_of_the_table() {
        let table = include_str!("../../acl/abi.tsv");
        let needs = ESSENTIAL.iter().chain(FEATURES.iter().flat_map(|(_, needs)| *needs));
        for name in needs.flat_map(|need| need.split('|')) {
            assert!(table.contains(&format!("\n{name}\t")), "{name}");
        }
    }
}
