//! Variables, profiles, and what processes of one host share.

use std::collections::BTreeMap;
use std::ptr::null;
use std::{env, fs};

use npud_sim::{Config, inspect, install, symbol};

use crate::support::abi::*;
use crate::support::harness::{alone, home, host_dir, violating};
use crate::support::peer::Peer;

#[test]
fn with_no_variables_it_is_a_private_910b_host() {
    violating(&["leak: 1 memory"], &[("NPUD_SIM_DIR", "")], || {
        ok(aclInit(null()));
        assert_eq!(npudSimulated(), 1);
        assert_eq!(soc_name().unwrap(), "Ascend910B1");
        assert_eq!(get(|out| aclrtGetDeviceCount(out)), 2);
        assert_eq!(get(|out| aclrtDeviceGetBareTgid(out)).cast_unsigned(), std::process::id());
        assert_eq!((device_info(0, 0, 27), device_info(0, 0, 29)), (0x3FF, u32::MAX));
        assert_eq!((device_info(0, 4, 3), device_info(0, 7, 3)), (24, 48));
        ok(aclrtSetDevice(1));
        assert_eq!(free_memory(), 64 << 30);
        malloc(1);
        ok(aclFinalize());
        assert_eq!(fs::read_dir(home()).unwrap().count(), 0);
    });
}

#[test]
fn a_bad_variable_is_named() {
    alone(&[], || {
        for (variable, value) in [
            ("NPUD_SIM_DEVICE", "2"),
            ("NPUD_SIM_DEVICES", "17"),
            ("NPUD_SIM_MEMORY", "lots"),
            ("NPUD_SIM_SOC", "310B"),
            ("NPUD_SIM_GROUPS", "5"),
            ("NPUD_SIM_GROUPS", "2"),
            ("NPUD_SIM_TWINS", "missing.so"),
            ("NPUD_SIM_CANN", "7"),
            ("NPUD_SIM_SERVER_ID", "1023"),
            ("NPUD_SIM_POD_DIR", "pod"),
            ("NPUD_SIM_LATENCY", "2ms..1ms"),
            ("NPUD_SIM_FAULTS", "aclrtMaloc:1:hang"),
            ("NPUD_SIM_FAULTS", "aclrtMalloc:0:hang"),
            ("NPUD_SIM_FAULTS", "aclrtMalloc:1:fault"),
            ("NPUD_SIM_FAULTS", "lose=2"),
        ] {
            // SAFETY: no other thread of this process is running.
            unsafe { env::set_var(variable, value) };
            let error = Config::from_env().and_then(install).unwrap_err().to_string();
            assert!(error.starts_with(&format!("{variable}: ")), "{error}");
            assert_eq!(aclInit(null()), 100000);
            assert_eq!(message(), Some(format!("aclInit: {error}")));
            assert_eq!(message(), None);
            // SAFETY: as above.
            unsafe { env::remove_var(variable) };
        }
        ok(aclInit(null()));
    });
}

#[test]
fn install_is_for_one_directory() {
    alone(&[], || {
        let config = |dir| Config { dir, devices: Some(5), ..Config::default() };
        install(config(Some(host_dir()))).unwrap();
        install(config(Some(host_dir().join(".")))).unwrap();
        assert!(install(config(Some(home()))).is_err());
        assert!(install(config(None)).is_err());
        assert_eq!(get(|out| aclrtGetDeviceCount(out)), 5);
    });
}

#[test]
fn a_live_host_is_inherited_and_a_dead_one_starts_afresh() {
    alone(&[], || {
        let first = Peer::start_with(&[], &[("NPUD_SIM_DEVICES", "7")]);
        assert_eq!(Peer::start().number("devices", &[]), 7);
        let stated = [("NPUD_SIM_DEVICES", "3")];
        assert_eq!(Peer::start_with(&[], &stated).number("devices", &[]), 3);
        drop(first);
        assert_eq!(Peer::start().number("devices", &[]), 2);
    });
}

#[test]
fn cann_8_1_hides_its_missing_symbols() {
    alone(&[], || {
        let _first = Peer::start_with(&[], &[("NPUD_SIM_CANN", "8.1")]);
        assert_eq!(symbol("aclrtIpcMemGetExportKey"), None);
        assert_eq!(symbol("aclrtMemGetAddressRange"), None);
        for name in ["aclrtLaunchKernelV2", "aclrtGetHardwareSyncAddr", "aclrtProfTrace"] {
            assert_eq!(symbol(name), None);
        }
        assert_eq!(symbol("aclrtLaunchKernel"), Some(aclrtLaunchKernel as *const _));
        assert_eq!(symbol("rtIpcSetMemoryName"), Some(rtIpcSetMemoryName as *const _));
    });
}

#[test]
fn cann_9_1_has_them_all() {
    alone(&[], || {
        assert_eq!(symbol("aclrtIpcMemClose"), Some(aclrtIpcMemClose as *const _));
        assert_eq!(symbol("aclrtNoSuchThing"), None);
    });
}

#[test]
fn visible_devices_renumber_the_chips() {
    let variables = [("NPUD_SIM_DEVICES", "16"), ("ASCEND_RT_VISIBLE_DEVICES", "4,5,9,x,11")];
    alone(&variables, || {
        assert_eq!(get(|out| aclrtGetDeviceCount(out)), 3);
        for id_of in [
            aclrtGetPhyDevIdByUserDevId,
            aclrtGetPhyDevIdByLogicDevId,
            aclrtGetLogicDevIdByUserDevId,
            rtGetLogicDevIdByUserDevId,
        ] {
            assert_eq!(attempt(|out| id_of(1, out)), Ok(5));
            assert_eq!(attempt(|out| id_of(3, out)), Err(107001));
        }
        assert_eq!(get(|out| rtGetDevicePhyIdByIndex(2, out)), 9);
        ok(aclrtSetDevice(1));
        assert_eq!(get(|out| aclrtGetDevice(out)), 1);

        // Chip 9 is in the other group of eight.
        assert_eq!(get(|out| aclrtDeviceCanAccessPeer(out, 1, 0)), 1);
        assert_eq!(get(|out| aclrtDeviceCanAccessPeer(out, 1, 2)), 0);
        assert_eq!(aclrtDeviceEnablePeerAccess(2, 0), 207000);
    });
}

#[test]
fn visible_devices_must_ascend() {
    alone(&[("ASCEND_RT_VISIBLE_DEVICES", "1,0")], || {
        assert_eq!(get(|out| aclrtGetDeviceCount(out)), 0);
    });
}

#[test]
fn another_process_sees_the_live_objects() {
    alone(&[], || {
        let mut peer = Peer::start();
        let tgid = peer.tgid();
        peer.ask("malloc", &[64]).unwrap();
        peer.share_page(1);
        let expected = [("open_device", 1), ("memory", 2), ("ipc_name", 1)];
        let expected = BTreeMap::from(expected.map(|(kind, count)| (kind.to_owned(), count)));
        assert_eq!(inspect::live_objects(&host_dir(), tgid).unwrap(), expected);
        peer.kill();
        assert!(inspect::live_objects(&host_dir(), tgid).is_err());
    });
}
