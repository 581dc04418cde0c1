//! A host view faults once its memory is gone, and never shows the memory's next owner.

use std::ffi::CString;

use crate::support::framework_abi::*;
use crate::support::harness::{alone, eventually, pause, violating};
use crate::support::peer::Peer;

const ON_A_950: &[(&str, &str)] = &[("NPUD_SIM_SOC", "950")];

/// A page of sevens that a peer has opened and viewed.
struct Viewed {
    page: Ptr,
    name: CString,
    peer: Peer,
    import: Ptr,
    view: Ptr,
}

impl Viewed {
    fn new() -> Self {
        let (page, name) = named_page(4096);
        let mut peer = Peer::start();
        ok(allow(&name, peer.tgid()));
        let import = peer.open(&name).unwrap();
        let view = peer.ask("view", &[import, 4096]).unwrap()[0];
        let mut viewed = Self { page, name, peer, import, view };
        assert_eq!(viewed.peek(), Some(7));
        viewed
    }

    fn peek(&mut self) -> Option<usize> {
        self.peer.ask("peek", &[self.view]).unwrap().pop()
    }

    fn destroy_and_free(&self) {
        ok(rtIpcDestroyMemoryName(self.name.as_ptr()));
        ok(aclrtFree(self.page));
    }
}

/// After `SIGSTOP`, it waits until the peer has stopped.
fn signal(peer: &Peer, signal: i32) {
    // SAFETY: it only sends a signal to the peer, which is a child of this process.
    assert_eq!(unsafe { libc::kill(peer.process.id().cast_signed(), signal) }, 0);
    let stat = format!("/proc/{}/stat", peer.process.id());
    eventually(|| {
        signal != libc::SIGSTOP || std::fs::read_to_string(&stat).unwrap().contains(") T ")
    });
}

#[test]
fn a_free_ends_its_view_and_no_other() {
    alone(&[], || {
        ok(aclrtSetDevice(0));
        let [freed, kept] = [malloc(8), malloc(8)];
        ok(write(kept, &[2]));
        let [stale, neighbour] = [freed, kept].map(|at| view(at, 8));
        assert_eq!(view(freed, 8), stale);
        ok(aclrtFree(freed));
        assert_eq!(malloc(8), freed);
        assert_ne!(view(freed, 8), stale);
        assert_eq!([stale, neighbour].map(peek), [None, Some(2)]);
    });
}

#[test]
fn an_unmap_ends_a_view_that_spans_mappings() {
    alone(&[], || {
        ok(aclrtSetDevice(0));
        let base = reserve(2 * GRAIN);
        [0, GRAIN].into_iter().for_each(|at| ok(aclrtMapMem(base + at, GRAIN, 0, physical(), 0)));
        ok(write(base + GRAIN - 1, &[1, 2]));
        let both = view(base + GRAIN - 1, 2);
        assert_eq!([both, both + 1].map(peek), [Some(1), Some(2)]);
        ok(aclrtUnmapMem(base + GRAIN));
        assert_eq!([both, both + 1].map(peek), [None; 2]);
    });
}

#[test]
fn a_close_ends_the_view() {
    alone(&[], || {
        let mut viewed = Viewed::new();
        viewed.peer.ask("close", &[viewed.import]).unwrap();
        assert_eq!(viewed.peek(), None);
    });
}

#[test]
fn destroying_the_name_ends_the_view_before_it_returns() {
    alone(&[], || {
        let mut viewed = Viewed::new();
        viewed.destroy_and_free();
        // The page is reused only because the importer has already ended its view.
        assert_eq!(pages(4096), viewed.page);
        assert_eq!(viewed.peek(), None);
    });
}

#[test]
fn a_stopped_viewer_keeps_the_pages_from_their_next_owner() {
    alone(&[], || {
        let mut viewed = Viewed::new();
        signal(&viewed.peer, libc::SIGSTOP);
        viewed.destroy_and_free();
        let next = pages(4096);
        signal(&viewed.peer, libc::SIGCONT);
        assert_ne!(next, viewed.page);
        assert_eq!(viewed.peer.read(viewed.import, 1), Err(507899));
        assert_eq!(viewed.peek(), None);
        assert_eq!(pages(4096), viewed.page);
    });
}

#[test]
fn on_a_950_a_view_keeps_its_own_bytes_until_it_is_closed() {
    alone(ON_A_950, || {
        let mut viewed = Viewed::new();
        viewed.destroy_and_free();
        ok(aclrtMemset(pages(4096), 4096, 1, 4096));
        assert_eq!(viewed.peek(), Some(7));
        assert_eq!(viewed.peer.read(viewed.import, 1).unwrap(), [7]);
        viewed.peer.ask("close", &[viewed.import]).unwrap();
        assert_eq!(viewed.peek(), None);
        assert_eq!(pages(4096), viewed.page);
    });
}

#[test]
fn closing_the_chip_ends_the_views_of_both_sides() {
    violating(&["leak: 1 memory"], ON_A_950, || {
        let mut viewed = Viewed::new();
        let own = view(viewed.page, 1);
        ok(rtIpcDestroyMemoryName(viewed.name.as_ptr()));
        ok(aclrtResetDevice(0));
        assert_eq!((peek(own), viewed.peek()), (None, None));
    });
}

fn outlive_the_exporter() {
    ok(aclrtSetDevice(0));
    let mut peer = Peer::start();
    let seen = view(open(&peer.share_page(3)).unwrap(), 4096);
    assert_eq!(peek(seen), Some(3));
    peer.kill();
    eventually(|| peek(seen).is_none());
}

#[test]
fn the_exporters_death_ends_the_view_without_any_call() {
    alone(&[], outlive_the_exporter);
}

#[test]
fn the_exporters_death_ends_the_view_on_a_950_too() {
    alone(ON_A_950, outlive_the_exporter);
}

/// How often each thread that waits for an exporter's death has gone to sleep.
fn sleeps_of_watchers() -> Vec<String> {
    let threads = std::fs::read_dir("/proc/self/task").unwrap().map(Result::unwrap);
    let statuses = threads.filter_map(|it| std::fs::read_to_string(it.path().join("status")).ok());
    let sleeps = |status: String| {
        status.lines().find(|line| line.starts_with("voluntary_ctxt_switches")).unwrap().to_owned()
    };
    statuses.filter(|status| status.starts_with("Name:\tsim-views")).map(sleeps).collect()
}

#[test]
fn one_thread_sleeps_for_each_live_exporter() {
    alone(&[], || {
        ok(aclrtSetDevice(0));
        let mut peers = [Peer::start(), Peer::start()];
        let [first, second, other] =
            [0, 0, 1].map(|index| view(open(&peers[index].share_page(3)).unwrap(), 1));
        eventually(|| {
            let before = sleeps_of_watchers();
            pause();
            before.len() == 2 && sleeps_of_watchers() == before
        });
        peers[0].kill();
        eventually(|| sleeps_of_watchers().len() == 1);
        assert_eq!([first, second, other].map(peek), [None, None, Some(3)]);
    });
}

#[test]
fn a_death_is_seen_by_a_stopped_viewer_after_another_process_took_the_slot() {
    alone(&[], || {
        let (mut exporter, mut viewer) = (Peer::start(), Peer::start());
        let name = exporter.ask("share", &[3, viewer.tgid() as usize]).unwrap();
        let import = viewer.ask("open", &name).unwrap()[0];
        let seen = viewer.ask("view", &[import, 1]).unwrap()[0];
        // The exporter's child keeps all its descriptors.
        exporter.ask("fork", &[]).unwrap();
        signal(&viewer, libc::SIGSTOP);
        exporter.kill();
        let _successor = Peer::start();
        signal(&viewer, libc::SIGCONT);
        eventually(|| viewer.ask("peek", &[seen]).unwrap().is_empty());
    });
}

#[test]
fn a_stopped_viewer_ends_its_view_without_any_call() {
    alone(&[], || {
        let mut viewed = Viewed::new();
        signal(&viewed.peer, libc::SIGSTOP);
        viewed.destroy_and_free();
        signal(&viewed.peer, libc::SIGCONT);
        eventually(|| viewed.peek().is_none());
    });
}
