//! Physical handles that other processes import.

use crate::support::framework_abi::*;
use crate::support::harness::{alone, home};
use crate::support::peer::Peer;

/// A peer with a handle full of nines: the peer, the handle, the shareable handle, the address.
fn exporter() -> (Peer, Ptr, usize, Ptr) {
    ok(aclrtSetDevice(0));
    let mut peer = Peer::start();
    let made = peer.ask("export_handle", &[9]).unwrap();
    (peer, made[0], made[1], made[2])
}

fn list(exporter: &mut Peer, shareable: usize, tgid: u32) {
    exporter.ask("list", &[shareable, tgid as usize]).unwrap();
}

#[test]
fn only_the_exporter_exports_and_whitelists() {
    alone(&[], || {
        let (mut peer, _, shareable, theirs) = exporter();
        assert_eq!(import_handle(shareable), Err(507899));
        assert_eq!(import_handle(shareable + 1), Err(107017));
        list(&mut peer, shareable, std::process::id());
        let handle = import_handle(shareable).unwrap();
        let at = map(handle).unwrap();
        ok(write(at, &[1]));
        assert_eq!(peer.read(theirs, 2).unwrap(), [1, 9]);
        assert_eq!(aclrtMemExportToShareableHandle(handle, 0, 0, &mut 0), 507899);
        assert_eq!(aclrtMemSetPidToShareableHandle(shareable, &1, 1), 507899);
        assert_eq!(aclrtMemcpy(malloc(8), 8, at, 8, 3), 207000);
        ok(copy_async(malloc(8), at, 8, 0));

        let own = physical();
        let open_to_all = get(|out| aclrtMemExportToShareableHandle(own, 0, 1, out));
        assert_eq!(aclrtMemExportToShareableHandle(own, 0, 1, &mut 0), 507899);
        assert_eq!(import_handle(open_to_all), Err(507899));
        peer.ask("import_handle", &[open_to_all]).unwrap();
        ok(aclrtFreePhysical(own));
        assert_eq!(aclrtMemExportToShareableHandleV2(physical(), 1, 2, &mut [0; 16]), 207000);
    });
}

#[test]
fn on_a_910b_a_handle_lasts_while_any_process_holds_it() {
    alone(&[], || {
        let (mut peer, _, shareable, _) = exporter();
        let (mut listed, mut unlisted) = (Peer::start(), Peer::start());
        list(&mut peer, shareable, std::process::id());
        let handle = import_handle(shareable).unwrap();
        list(&mut peer, shareable, listed.tgid());
        peer.kill();
        let at = map(handle).unwrap();
        assert_eq!(read(at, 1).unwrap(), [9]);
        assert_eq!(unlisted.ask("import_handle", &[shareable]), Err(507899));
        let theirs = listed.ask("import_handle", &[shareable]).unwrap()[0];
        ok(aclrtUnmapMem(at));
        ok(aclrtFreePhysical(handle));
        assert_eq!(listed.read(theirs, 1).unwrap(), [9]);
        listed.kill();
        assert_eq!(import_handle(shareable), Err(107017));
    });
}

#[test]
fn on_a_950_only_a_mapping_outlasts_the_exporters_handle() {
    alone(&[("NPUD_SIM_SOC", "950")], || {
        let (mut peer, theirs, shareable, their_address) = exporter();
        list(&mut peer, shareable, std::process::id());
        assert_eq!(aclrtMemSetPidToShareableHandle(shareable, &1, 1), 207006);
        let handle = import_handle(shareable).unwrap();
        let at = map(handle).unwrap();
        peer.ask("free_handle", &[theirs, their_address]).unwrap();
        assert_eq!([import_handle(shareable), map(handle)], [Err(507899); 2]);
        peer.kill();
        assert_eq!(read(at, 1).unwrap(), [9]);
    });
}

#[test]
fn a_fabric_handle_opens_on_another_server() {
    alone(
        &[("NPUD_SIM_SOC", "910_93"), ("NPUD_SIM_POD_DIR", "pod"), ("NPUD_SIM_SERVER_ID", "1")],
        || {
            ok(aclrtSetDevice(0));
            let handle = physical();
            ok(write(map(handle).unwrap(), b"far"));
            let fabric = get(|out| aclrtMemExportToShareableHandleV2(handle, 0, 2, out));
            let dir = home().join("other");
            let variables = [
                ("NPUD_SIM_DIR", dir.to_str().unwrap()),
                ("NPUD_SIM_SOC", "910_93"),
                ("NPUD_SIM_POD_DIR", "pod"),
                ("NPUD_SIM_SERVER_ID", "2"),
            ];
            let mut remote = Peer::start_with(&[], &variables);
            let at = remote.ask("import_fabric", &fabric).unwrap()[0];
            assert_eq!(remote.read(at, 3).unwrap(), b"far");
            assert_eq!(Peer::start().ask("import_fabric", &fabric), Err(507899));
        },
    );
}
