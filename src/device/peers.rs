//! Peer access between chips, switched on when a copy first needs it.

use std::collections::HashMap;
use std::sync::Arc;

use dashmap::DashMap;
use npud_acl::Context;
use parking_lot::Mutex;

use super::OpenChip;
use crate::error::Result;

type Pair = (u32, u32);

fn pair(one: &OpenChip, other: &OpenChip) -> Pair {
    (one.id.min(other.id), one.id.max(other.id))
}

#[derive(Default)]
pub struct PeerLinks {
    /// For the workers, which must not wait for the lock below.
    direct: DashMap<Pair, bool>,
    /// Held across the driver's calls.
    enabled: Mutex<HashMap<Pair, Link>>,
}

/// Both directions: CANN's manual asks for that, whichever way a copy goes.
struct Link {
    _forward: Direction,
    _backward: Direction,
}

struct Direction {
    from: Arc<Context>,
    to: Arc<Context>,
}

impl Direction {
    fn enable(from: &OpenChip, to: &OpenChip) -> npud_acl::Result<Self> {
        from.root.enable_peer_access(&to.root)?;
        Ok(Self { from: from.root.clone(), to: to.root.clone() })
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
    /// Whether the two can copy directly; `None` until [`link`](Self::link) has found out.
    pub fn is_direct(&self, one: &OpenChip, other: &OpenChip) -> Option<bool> {
        self.direct.get(&pair(one, other)).map(|direct| *direct)
    }

    /// Slow: for a side thread.
    pub fn link(&self, one: &OpenChip, other: &OpenChip) -> Result<()> {
        let mut enabled = self.enabled.lock();
        if self.is_direct(one, other).is_some() {
            return Ok(());
        }
        let link = || {
            let reachable =
                one.root.can_access_peer(&other.root)? && other.root.can_access_peer(&one.root)?;
            let enable = || {
                Ok(Link {
                    _forward: Direction::enable(one, other)?,
                    _backward: Direction::enable(other, one)?,
                })
            };
            reachable.then(enable).transpose()
        };
        let link = link().unwrap_or_else(|error: npud_acl::Error| {
            tracing::warn!(devices = ?pair(one, other), %error, "no peer access; their copies go through the host");
            None
        });
        let direct = link.map(|link| enabled.insert(pair(one, other), link)).is_some();
        self.direct.insert(pair(one, other), direct);
        Ok(())
    }

    /// Ends the links of a chip that is closing.
    pub fn unlink(&self, chip: u32) {
        let mut enabled = self.enabled.lock();
        let unrelated = |&(low, high): &Pair| low != chip && high != chip;
        self.direct.retain(|pair, _| unrelated(pair));
        enabled.retain(|pair, _| unrelated(pair));
    }
}
