//! Peer access between chips, which is enabled when a copy first needs it.

use std::collections::HashMap;
use std::sync::Arc;

use dashmap::DashMap;
use npud_acl::Context;
use parking_lot::Mutex;

type Pair = (u32, u32);

fn pair(one: u32, other: u32) -> Pair {
    (one.min(other), one.max(other))
}

#[derive(Default)]
pub struct PeerLinks {
    /// The workers read this, because they must not wait for the lock below.
    direct: DashMap<Pair, bool>,
    /// This lock is held during the driver's calls.
    enabled: Mutex<HashMap<Pair, Link>>,
}

/// CANN's manual asks for access in both directions, whichever way a copy goes.
type Link = [Direction; 2];

struct Direction {
    from: Arc<Context>,
    to: Arc<Context>,
}

impl Direction {
    fn enable(from: &Arc<Context>, to: &Arc<Context>) -> npud_acl::Result<Self> {
        from.enable_peer_access(to).map(|()| Self { from: from.clone(), to: to.clone() })
    }
}

impl Drop for Direction {
    fn drop(&mut self) {
        if let Err(error) = self.from.disable_peer_access(&self.to) {
            tracing::warn!(%error, "could not end peer access");
        }
    }
}

impl PeerLinks {
    /// Whether the two chips can copy directly. This is `None` until [`link`](Self::link) has run.
    pub fn is_direct(&self, one: u32, other: u32) -> Option<bool> {
        self.direct.get(&pair(one, other)).map(|direct| *direct)
    }

    /// Takes two chips' ids and their root contexts. This is slow, so call it on a side thread.
    pub fn link(&self, (first, second): Pair, one: &Arc<Context>, other: &Arc<Context>) {
        let (mut enabled, devices) = (self.enabled.lock(), pair(first, second));
        if self.direct.contains_key(&devices) {
            return;
        }
        let link = || {
            let reachable = one.can_access_peer(other)? && other.can_access_peer(one)?;
            let enable = || Ok([Direction::enable(one, other)?, Direction::enable(other, one)?]);
            reachable.then(enable).transpose()
        };
        let link = link().unwrap_or_else(|error: npud_acl::Error| {
            tracing::warn!(?devices, %error, "no peer access; their copies go through the host");
            None
        });
        self.direct.insert(devices, link.is_some());
        enabled.extend(link.map(|link| (devices, link)));
    }

    /// Ends the links of a chip that is closing.
    pub fn unlink(&self, chip: u32) {
        let mut enabled = self.enabled.lock();
        let unrelated = |&(low, high): &Pair| low != chip && high != chip;
        self.direct.retain(|pair, _| unrelated(pair));
        enabled.retain(|pair, _| unrelated(pair));
    }
}
