//! The 310P, and compute groups.

use std::ptr::null_mut;

use crate::support::abi::*;
use crate::support::harness::{alone, live};

const SOC: (&str, &str) = ("NPUD_SIM_SOC", "310P");

fn group_count() -> Result<u32, i32> {
    attempt(|out| aclrtGetGroupCount(out))
}

fn nulls_are_refused() {
    let codes = [aclrtGetGroupCount(null_mut()), aclrtGetAllGroupInfo(0), aclrtDestroyGroupInfo(0)];
    assert_eq!(codes, [100000; 3]);
}

fn total_memory(attribute: u32) -> usize {
    get(|total| aclrtGetMemInfo(attribute, &mut 0, total))
}

#[test]
fn a_910b_has_no_groups_and_no_ddr() {
    alone(&[], || {
        assert_eq!(group_count(), Err(207000));
        ok(aclrtSetDevice(0));
        assert_eq!((group_count(), aclrtCreateGroupInfo()), (Err(207000), 0));
        assert_eq!([0, 4, 99].map(|id| aclrtSetGroup(id)), [207000; 3]);
        nulls_are_refused();
        assert_eq!([0, 1].map(total_memory), [0, 64 << 30]);
    });
}

#[test]
fn with_no_groups_none_can_be_selected() {
    alone(&[SOC, ("NPUD_SIM_GROUPS", "0")], || {
        assert_eq!(group_count(), Err(107002));
        ok(aclrtSetDevice(0));
        assert_eq!((group_count(), aclrtCreateGroupInfo()), (Ok(0), 0));
        assert_eq!([0, 4, -1, 99].map(|id| aclrtSetGroup(id)), [107014, 107000, 107000, 107000]);
        nulls_are_refused();
    });
}

#[test]
fn groups_are_listed_and_selected() {
    alone(&[SOC], || {
        assert_eq!(group_count(), Err(107002));
        ok(aclrtSetDevice(0));
        assert_eq!(group_count(), Ok(4));
        nulls_are_refused();
        let info = aclrtCreateGroupInfo();
        ok(aclrtGetAllGroupInfo(info));
        let detail = |index, attribute, room| {
            let (mut value, mut len) = ([0; 2], 0);
            match aclrtGetGroupInfoDetail(
                info,
                index,
                attribute,
                value.as_mut_ptr(),
                room,
                &mut len,
            ) {
                0 => Ok((value[0], len)),
                code => Err(code),
            }
        };
        assert_eq!([0, 1, 2, 3].map(|index| detail(index, 0, 8)), [1, 2, 3, 4].map(|n| Ok((n, 4))));
        assert_eq!(detail(2, 5, 4), Ok((2, 4)));
        let refused = [detail(4, 0, 8), detail(-1, 0, 8), detail(0, 0, 3), detail(0, 99, 8)];
        assert_eq!(refused, [Err(100000); 4]);
        assert_eq!(aclrtGetGroupInfoDetail(info, 0, 0, &mut 0, 4, null_mut()), 100000);
        ok(aclrtDestroyGroupInfo(info));

        assert_eq!([0, 1, 4, -1, 99].map(|id| aclrtSetGroup(id)), [0, 0, 107000, 107000, 107000]);
        assert_eq!(live("selected_group"), 2);
        ok(aclrtResetDevice(0));
        ok(aclrtSetDevice(0));
        assert_eq!(live("selected_group"), 0);
    });
}

#[test]
fn it_lacks_what_the_larger_chips_have() {
    alone(&[SOC], || {
        ok(aclrtSetDevice(0));
        assert_eq!(soc_name().unwrap(), "Ascend310P3");
        assert_eq!(aclrtReduceAsync(malloc(4), malloc(4), 4, 10, 3, 0, 0), 207000);
        assert_eq!(aclrtStreamAbort(0), 207000);
        assert_eq!(rtGetC2cCtrlAddr(&mut 0, &mut 0), 207000);
        assert_eq!(aclrtCreateStreamWithConfig(&mut 0, 0, 8), 207000);
        assert_eq!([0, 1].map(total_memory), [64 << 30; 2]);
        assert_eq!((0..2000).take_while(|_| aclrtCreateStream(&mut 0) == 0).count(), 1023);
    });
}

#[test]
fn a_peer_reaches_only_p2p_memory() {
    alone(&[SOC], || {
        ok(aclrtSetDevice(1));
        let blocks = [2, 5].map(|policy| get(|out| aclrtMallocAlign32(out, 4096, policy)));
        let names = blocks.map(|block| export_with(1, block, 4096).unwrap());
        ok(aclrtSetDevice(0));
        ok(aclrtDeviceEnablePeerAccess(1, 0));
        let own = malloc(64);
        assert_eq!(blocks.map(|block| copy_async(own, block, 64, 0)), [507899, 0]);
        ok(aclrtSynchronizeStream(0));
        assert_eq!(blocks.map(|block| aclrtMemcpy(own, 64, block, 64, 3)), [507899, 0]);
        assert_eq!(names.map(|name| open(&name).err()), [Some(507899), None]);
    });
}
