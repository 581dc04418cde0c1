//! Memory shared between pid namespaces.

use crate::support::abi::*;
use crate::support::harness::alone;
use crate::support::peer::Peer;
use crate::unshare_command;

pub fn nested_processes_learn_their_bare_tgids() {
    alone(&[], || {
        let unshare = unshare_command().unwrap();
        let (_, name) = named_page(4096);
        let [mut a, mut b] = [(); 2].map(|()| Peer::start_with(unshare, &[]));
        assert_eq!((a.number("pid", &[]), b.number("pid", &[])), (1, 1));
        assert!(a.tgid() > 1 && a.tgid() != b.tgid());
        ok(allow(&name, 1));
        ok(allow(&name, a.tgid()));
        a.open(&name).unwrap();
        assert_eq!(b.open(&name), Err(REFUSED));

        // A host that starts inside a namespace cannot see a process outside it.
        let contained = [("NPUD_SIM_DIR", "contained")];
        let mut first = Peer::start_with(unshare, &contained);
        assert_eq!(first.tgid(), 1);
        assert_eq!(Peer::start_with(&[], &contained).tgid(), u32::MAX);
    });
}
