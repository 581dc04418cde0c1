//! What stays when the daemon ends, and what the next daemon makes of it.

use rustix::process::Signal;

use crate::support::*;

#[tokio::test]
async fn a_set_is_the_same_after_each_kind_of_restart() {
    let setups = PROFILES.map(|(name, value)| Setup::default().env(name, value));
    for setup in setups.into_iter().chain([Setup::default().through_loader()]) {
        let mut daemon = setup.with_keepers().start().await;
        Actor::start(&daemon).await.must("create-set model").await;
        let before = daemon.client().await.lookup_set("model", None).await.unwrap();
        for signal in [Signal::KILL, Signal::TERM] {
            daemon.restart(signal).await;
            let set = daemon.client().await.lookup_set("model", None).await.unwrap();
            assert_ne!(set.summary.set, before.summary.set);
            let summary = npud_client::SetSummary {
                set: before.summary.set,
                importers: 0,
                ..set.summary.clone()
            };
            assert_eq!((summary, &set.metadata), (before.summary.clone(), &before.metadata));
            assert_eq!(set.buffers[1].read(0, 15).await.unwrap(), pattern(3, 15));
            Actor::start(&daemon).await.must(format!("attach-set model {}", own_uid())).await;
        }
        daemon.stop().await;
    }
}
