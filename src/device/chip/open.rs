//! An open chip, as one owner uses it.

use std::ops::Deref;
use std::sync::Arc;

use npud_acl::Context;

use super::state::{Chip, Resources, UseGuard};
use crate::device::turns::WorkOwner;
use crate::error::{Code, Result};
use crate::quota::{Charge, Reclaim};

/// This keeps the chip open, so everything that is on a chip holds one.
pub struct OpenChip {
    /// This field is dropped before `user`, so the side thread always drops the last reference.
    pub resources: Arc<Resources>,
    pub(super) user: UseGuard,
    /// What is made or released through this value takes this owner's turns on the side thread.
    pub owner: Arc<WorkOwner>,
}

impl Deref for OpenChip {
    type Target = Chip;

    fn deref(&self) -> &Chip {
        &self.user.0
    }
}

impl OpenChip {
    pub fn chip(&self) -> &Arc<Chip> {
        &self.user.0
    }

    pub fn root(&self) -> &Arc<Context> {
        &self.resources.root
    }

    /// Use this to do work for one owner on the chip of an object that may belong to another.
    pub fn on_behalf_of(&self, owner: &Arc<WorkOwner>) -> Arc<Self> {
        Arc::new(Self {
            resources: self.resources.clone(),
            user: self.user.clone(),
            owner: owner.clone(),
        })
    }

    /// Runs `task` on the side thread in the owner's turn, unless the owner or the future ends first.
    pub fn on_side_thread<T, F>(
        self: &Arc<Self>,
        task: F,
    ) -> impl Future<Output = Result<T>> + use<T, F>
    where
        T: Send + 'static,
        F: FnOnce(Arc<Self>) -> Result<T> + Send + 'static,
    {
        let chip = self.clone();
        self.side.run(&self.owner, move || task(chip))
    }

    /// Runs a task that takes some of the chip's resources. If they have run out, it waits for the
    /// releases that other owners have queued, and tries once more.
    pub async fn acquire<T, F>(self: &Arc<Self>, task: F) -> Result<T>
    where
        T: Send + 'static,
        F: FnOnce(Arc<Self>) -> Result<T> + Clone + Send + 'static,
    {
        let first = task.clone();
        let attempt = self.on_side_thread(|chip| match first(chip.clone()) {
            Err(error) if error.code() == Code::ResourceExhausted => {
                chip.spare_blocks.reclaim();
                if chip.side.has_releases() { Ok(None) } else { Err(error) }
            }
            outcome => outcome.map(Some),
        });
        if let Some(acquired) = attempt.await? {
            return Ok(acquired);
        }
        self.finish_releases().await?;
        self.on_side_thread(task).await
    }

    /// Runs `work` until it ends, or until a forced reset clears the chip.
    pub async fn unless_cleared<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::select! {
            biased;
            cause = self.cleared() => Err(cause),
            outcome = work => outcome,
        }
    }
}

/// A CANN object that keeps its chip open. Any thread may drop it: the side thread releases it.
pub struct DropOnSideThread<T: Send + 'static> {
    object: Option<T>,
    pub chip: Arc<OpenChip>,
    /// These last until the driver has released the object.
    charges: Vec<Arc<Charge>>,
}

impl<T: Send> DropOnSideThread<T> {
    pub fn new(chip: Arc<OpenChip>, object: T, charges: Vec<Arc<Charge>>) -> Self {
        Self { object: Some(object), chip, charges }
    }

    /// Moves the object to a new value, whose charges count as released. Only drop `self` after this.
    pub fn take_released(&mut self) -> Self {
        self.charges.iter().for_each(|charge| charge.begin_release());
        let charges = std::mem::take(&mut self.charges);
        Self { object: self.object.take(), chip: self.chip.clone(), charges }
    }

    pub fn charges(&self) -> &[Arc<Charge>] {
        &self.charges
    }

    pub fn replace_charges(&mut self, charges: Vec<Arc<Charge>>) {
        self.charges = charges;
    }
}

impl<T: Send> Deref for DropOnSideThread<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.object.as_ref().expect("the object is taken only before a drop")
    }
}

impl<T: Send> Drop for DropOnSideThread<T> {
    fn drop(&mut self) {
        if self.object.is_none() {
            return;
        }
        self.charges.iter().for_each(|charge| charge.begin_release());
        let in_order = (self.object.take(), std::mem::take(&mut self.charges), self.chip.clone());
        self.chip.side.release(&self.chip.owner, in_order);
    }
}
