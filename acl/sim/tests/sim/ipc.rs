//! Memory shared between real processes.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use npud_acl::{Acl, Context, Device, DeviceMemory, Export, IpcName, Pages};
use npud_sim::inspect;
use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};

use crate::support::abi::*;
use crate::support::harness::{Variables, alone, host_dir, pause};
use crate::support::peer::Peer;

const SDID: usize = 26;

#[test]
fn only_a_whitelisted_process_opens_a_name() {
    alone(&[], || {
        let (page, name) = named_page(10);
        let text = name.to_str().unwrap();
        assert_eq!((text.len(), &text[..8]), (64, &*format!("{:08x}", std::process::id())));
        let (mut friend, mut stranger) = (Peer::start(), Peer::start());
        assert_eq!(friend.open(&name), Err(REFUSED));
        ok(aclrtIpcMemSetImportPid(name.as_ptr(), &friend.tgid().cast_signed(), 1));
        assert_eq!(stranger.open(&name), Err(REFUSED));
        assert_eq!(friend.open(c"nonsense"), Err(REFUSED));

        let view = friend.open(&name).unwrap();
        assert_ne!(view, page);
        assert_eq!(friend.ask("range", &[view + 1]).unwrap(), [view, 10]);
        assert_eq!(friend.read(view + 4095, 1).unwrap(), [7], "the whole page is exposed");
        assert_eq!(friend.read(view + 4095, 2), Err(107000));
        friend.ask("fill", &[view + 1, 9, 1]).unwrap();
        assert_eq!(read(page, 3).unwrap(), [7, 9, 7]);

        friend.ask("close", &[view]).unwrap();
        ok(aclrtIpcMemClose(name.as_ptr()));
        ok(aclrtFree(page));
        ok(aclrtResetDevice(0));
    });
}

#[test]
fn what_can_be_exported() {
    alone(&[], || {
        ok(aclrtSetDevice(0));
        let (first, second) = (pages(4096), pages(4096));
        assert_eq!(second, first + 4096);
        assert!(export(first, 8192).is_ok(), "pages in use, of two allocations");
        assert_eq!(export(first, 8193), Err(REFUSED));
        assert_eq!(export(first, usize::MAX), Err(REFUSED));
        assert_eq!(export(first + 64, 64), Err(REFUSED));
        assert_eq!(export(pinned(4096), 4096), Err(REFUSED));

        let huge = malloc(4 * MIB);
        assert_eq!(export(huge + 4096, 4096), Err(REFUSED));
        ok(write(huge + 4 * MIB - 1, &[3]));
        let view = open(&export_with(1, huge + 2 * MIB, 1).unwrap()).unwrap();
        assert_eq!(read(view + 2 * MIB - 1, 1).unwrap(), [3]);
        assert_eq!(export(view, 4096), Err(REFUSED));
    });
}

#[test]
fn whitelist_rules() {
    alone(&[], || {
        let (_, name) = named_page(4096);
        assert_eq!([allow(&name, 0), allow(&name, std::process::id())], [REFUSED; 2]);
        assert_eq!(open(&name), Err(REFUSED));
        assert_eq!(rtSetIpcMemPid(name.as_ptr(), [5; 32].as_ptr(), 32), 107000);
        let mut pids = 1 << 30..;
        let listed = pids.by_ref().take(40_000).take_while(|&pid| allow(&name, pid) == 0);
        assert_eq!(listed.count(), 32_768);
        ok(allow(&name, 1 << 30));

        let public = export_with(1, pages(4096), 4096).unwrap();
        assert_eq!(allow(&public, 5), 207006);
        let mut peer = Peer::start();
        peer.open(&public).unwrap();

        let theirs = peer.share_page(1);
        assert_eq!(allow(&theirs, 5), REFUSED);
        assert_eq!(rtIpcDestroyMemoryName(theirs.as_ptr()), REFUSED);
    });
}

#[test]
fn an_entry_older_than_the_process_does_not_count() {
    alone(&[], || {
        // Lists the pids that come next, until a new process gets one of them.
        let early = std::iter::repeat_with(|| {
            let (_, name) = named_page(4096);
            let latest = Peer::start().tgid();
            let coming = latest..latest + 4000;
            coming.clone().for_each(|pid| _ = allow(&name, pid));
            pause();
            let mut peer = Peer::start();
            coming.contains(&peer.tgid()).then_some((name, peer))
        });
        let (name, mut peer) = early.take(5).flatten().next().unwrap();
        assert_eq!(peer.open(&name), Err(REFUSED));
        ok(allow(&name, peer.tgid()));
        peer.open(&name).unwrap();
    });
}

#[test]
fn opening_twice_gives_one_counted_mapping() {
    alone(&[], || {
        ok(aclrtSetDevice(1));
        ok(aclrtDeviceEnablePeerAccess(0, 0));
        ok(aclrtSetDevice(0));
        let mut exporter = Peer::start();
        let name = exporter.share_page(4);
        let view = open(&name).unwrap();
        assert_eq!(open(&name), Ok(view));
        ok(aclrtSetDevice(1));
        assert_eq!(open(&name), Err(REFUSED));
        ok(aclrtSetDevice(0));
        ok(rtIpcCloseMemory(view));
        assert_eq!(read(view, 1).unwrap(), [4]);
        ok(aclrtIpcMemClose(name.as_ptr()));
        assert_eq!(read(view, 1), Err(107000));
        assert_eq!(read(open(&name).unwrap(), 1).unwrap(), [4]);
    });
}

#[test]
fn destroying_a_name_unmaps_its_importers() {
    alone(&[], || {
        let (_, name) = named_page(4096);
        let destroy = || rtIpcDestroyMemoryName(name.as_ptr());
        let [(mut closes, view), (mut dies, _)] = [Peer::start(), Peer::start()].map(|mut peer| {
            ok(allow(&name, peer.tgid()));
            let view = peer.open(&name).unwrap();
            (peer, view)
        });
        ok(destroy());
        assert_eq!(closes.read(view, 1), Err(REFUSED));
        let local = closes.ask("malloc", &[64]).unwrap()[0];
        assert_eq!(closes.ask("copy", &[local, view, 64]), Err(507013));
        closes.ask("close", &[view]).unwrap();
        assert_eq!(closes.open(&name), Err(REFUSED));
        assert_eq!(destroy(), 107017);
        dies.kill();
        assert_eq!(destroy(), REFUSED);
    });
}

#[test]
fn an_import_outlasts_a_stop_but_not_a_death() {
    alone(&[], || {
        ok(aclrtSetDevice(0));
        let mut exporter = Peer::start();
        let (name, unopened) = (exporter.share_page(4), exporter.share_page(5));
        let view = open(&name).unwrap();
        exporter.ask("fork", &[]).unwrap();

        let pid = Pid::from_child(&exporter.process);
        kill_process(pid, Signal::STOP).unwrap();
        waitpid(Some(pid), WaitOptions::UNTRACED).unwrap();
        assert_eq!(read(view, 1).unwrap(), [4]);

        exporter.kill();
        assert_eq!(read(view, 1), Err(REFUSED));
        let _successor_in_its_slot = Peer::start();
        assert_eq!(read(view, 1), Err(REFUSED));
        assert_eq!(open(&unopened), Err(REFUSED));
        ok(rtIpcCloseMemory(view));
    });
}

#[test]
fn an_import_on_another_device_needs_peer_access() {
    alone(&[], || {
        let (_, name) = named_page(4096);
        let mut peer = Peer::start();
        ok(allow(&name, peer.tgid()));
        peer.ask("set", &[1]).unwrap();
        assert_eq!(peer.open(&name), Err(REFUSED));
        peer.ask("link", &[0]).unwrap();
        let (view, local) = (peer.open(&name).unwrap(), peer.ask("malloc", &[64]).unwrap()[0]);
        peer.ask("copy", &[local, view, 64]).unwrap();
        assert_eq!(peer.read(local, 2).unwrap(), [7, 7]);
    });
}

#[test]
fn a_950_has_binary_names_and_imports_that_outlast_them() {
    alone(&[("NPUD_SIM_SOC", "950")], || {
        let (page, name) = named_page(4096);
        assert_eq!(soc_name().unwrap(), "Ascend950PR_9599");
        assert_eq!(name.count_bytes(), 50);
        assert!(name.to_str().is_err());
        pages(4096);
        assert_eq!(export(page, 8192), Err(REFUSED));

        let mut peer = Peer::start();
        assert_eq!(peer.open(&name), Err(207006));
        ok(allow(&name, peer.tgid()));
        let view = peer.open(&name).unwrap();
        assert_ne!(peer.open(&name).unwrap(), view);
        ok(rtIpcDestroyMemoryName(name.as_ptr()));
        assert_eq!(peer.read(view, 1).unwrap(), [7]);
        assert_eq!(peer.open(&name), Err(REFUSED));
    });
}

#[test]
fn only_the_exporter_adds_to_a_whitelist_on_a_950() {
    alone(&[("NPUD_SIM_SOC", "950")], || {
        ok(aclrtSetDevice(0));
        let mut exporter = Peer::start();
        assert_eq!(allow(&exporter.share_page(1), 5), 207006);
    });
}

#[test]
fn a_950s_import_ends_when_its_exporter_closes_the_chip() {
    alone(&[("NPUD_SIM_SOC", "950")], || {
        let (page, name) = named_page(4096);
        let mut peer = Peer::start();
        ok(allow(&name, peer.tgid()));
        let view = peer.open(&name).unwrap();
        ok(rtIpcDestroyMemoryName(name.as_ptr()));
        ok(aclrtFree(page));
        peer.read(view, 1).unwrap();
        ok(aclrtResetDevice(0));
        assert_eq!(peer.read(view, 1), Err(REFUSED));
    });
}

#[test]
fn a_kernel_faults_at_a_closed_imports_address_until_another_import_takes_it() {
    alone(&[], || {
        let (kernels, source) = (Kernels::on_device_0(), malloc(64));
        ok(write(source, &[9]));
        let mut exporter = Peer::start();
        let (name, other) = (exporter.share_page(4), exporter.share_page(5));
        let view = open(&name).unwrap();
        ok(aclrtIpcMemClose(name.as_ptr()));
        ok(kernels.launch(c"copy_bytes", &[view, source, 1], 0));
        assert_eq!(aclrtSynchronizeStream(0), 507015);

        assert_eq!(open(&other), Ok(view));
        assert_eq!(read(open(&name).unwrap(), 1).unwrap(), [4]);
    });
}

#[test]
fn the_wrappers_open_close_and_destroy_one_name_at_a_time() {
    alone(&[], || {
        let acl = Acl::init(npud_sim::functions()).unwrap();
        let device = Device::open(&acl, acl.devices().unwrap()[0]).unwrap();
        let (root, mut exporter) = (Context::new(&device).unwrap(), Peer::start());
        let names = [1, 2].map(|value| exporter.share_page(value));
        let import = |index: usize| {
            let name = IpcName::new(names[index].to_bytes()).unwrap();
            DeviceMemory::import(&root, &name, 4096).unwrap()
        };
        let own = Arc::new(DeviceMemory::allocate(&root, 1, Pages::Whole).unwrap());
        let (mut export, first) = (Export::new(&own).unwrap(), import(0));

        let delays = "aclrtIpcMemImportByKey:1:delay=100ms,aclrtIpcMemClose:1+:delay=100ms";
        inspect::inject(&host_dir(), std::process::id(), delays).unwrap();
        let start = Instant::now();
        let _second = thread::scope(|scope| {
            scope.spawn(|| (drop(first), npud_acl::leave_context()));
            scope.spawn(|| (export.destroy().unwrap(), npud_acl::leave_context()));
            import(1)
        });
        assert!(start.elapsed() >= Duration::from_millis(300));
    });
}

#[test]
fn a_name_crosses_a_super_pod_only_by_a_grant() {
    let pod: Variables<'_> = &[("NPUD_SIM_SOC", "910_93"), ("NPUD_SIM_POD_DIR", "pod")];
    alone(&[pod, &[("NPUD_SIM_SERVER_ID", "1")]].concat(), || {
        let (page, name) = named_page(4096);
        let server_2 = [("NPUD_SIM_DIR", "server-2"), ("NPUD_SIM_SERVER_ID", "2")];
        let mut far = Peer::start_with(&[], &[pod, &server_2].concat());
        let (sdid, tgid) = (far.number("info", &[SDID]), far.tgid().cast_signed());
        assert_eq!((sdid >> 22, far.number("info", &[27])), (2, 2));
        assert_eq!(far.number("info", &[29]), device_info(0, 0, 29));
        assert_ne!(device_info(0, 0, 29), u32::MAX);

        let grant = |sdid, tgid| rtSetIpcMemorySuperPodPid(name.as_ptr(), sdid, &tgid, 1);
        ok(allow(&name, far.tgid()));
        ok(grant(sdid + 1, tgid));
        assert_eq!(grant(3 << 22, tgid), 107017);
        assert_eq!(far.open(&name), Err(REFUSED));
        ok(aclrtIpcMemImportPidInterServer(name.as_ptr(), &ServerPid(sdid, &tgid, 1), 1));
        let (view, local) = (far.open(&name).unwrap(), far.ask("malloc", &[64]).unwrap()[0]);
        far.ask("fill", &[local, 9, 64]).unwrap();
        far.ask("copy", &[view + 1, local, 1]).unwrap();
        assert_eq!(read(page, 3).unwrap(), [7, 9, 7]);

        let mut near = Peer::start();
        ok(grant(near.number("info", &[SDID]), near.tgid().cast_signed()));
        near.open(&name).unwrap();

        ok(rtIpcDestroyMemoryName(name.as_ptr()));
        assert_eq!(far.ask("copy", &[local, view, 64]), Err(507013));
    });
}
