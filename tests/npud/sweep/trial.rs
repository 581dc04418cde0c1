//! What a flow is given: a client, and the rule for what may happen at each of its steps.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;

use npud_client::{Buffer, Client, Error, Result};

use crate::support::*;

pub struct Trial<'a> {
    pub daemon: &'a Daemon,
    pub client: Client,
    /// As the simulator spells it. Empty for the run that counts the calls.
    pub(super) fault: &'a str,
    pub(super) errors: Cell<u64>,
    /// Present once the fault has been disarmed.
    pub(super) calls: RefCell<Option<BTreeMap<String, u64>>>,
}

impl Trial<'_> {
    pub(super) fn loses_a_chip(&self) -> bool {
        self.fault.contains("lose")
    }

    /// With keepers, the daemon resets its use of a chip on which a fault lasts.
    fn is_a_reset_by_the_fault(&self, error: &Error) -> bool {
        self.fault.contains('+') && error.to_string().contains("the runtime has failed device")
    }

    pub(super) fn disarm(&self) {
        self.calls.borrow_mut().get_or_insert_with(|| self.daemon.disarm());
    }

    /// Checks that `error` names the fault as its cause, and ends the fault.
    #[track_caller]
    pub fn accept(&self, error: &Error) {
        assert!(!self.fault.is_empty(), "with no fault: {error}");
        let cause = match self.fault.split_once("fail=") {
            Some((_, code)) => code,
            // A keeper's chip still works if only the daemon has lost it.
            None if self.loses_a_chip()
                && error.to_string().contains("the runtime has failed device 0") =>
            {
                "507010"
            }
            None if self.loses_a_chip() => "device 0 is lost",
            None => "injected fault",
        };
        let names_it = error.to_string().contains(cause);
        assert!(names_it && !error.reason().is_empty(), "an unclear error: {error:?}");
        self.errors.set(self.errors.get() + 1);
        self.disarm();
    }

    /// Does `work`. If the fault stops it, it must succeed when it is done again with the same
    /// objects. Only a chip that is lost or reset ends the flow.
    pub async fn step<T>(&self, mut work: impl AsyncFnMut() -> Result<T>) -> Result<T> {
        match work().await {
            Ok(value) => return Ok(value),
            Err(error) if self.loses_a_chip() => return Err(error),
            Err(error) => self.accept(&error),
        }
        // A chip that failed to open twice in a row is the daemon's to retry.
        within(TIMEOUT, "the chips' recovery", async || {
            self.client.devices().await.unwrap().iter().all(|chip| chip.error.is_none())
        })
        .await;
        work().await.inspect_err(|error| {
            assert!(self.is_a_reset_by_the_fault(error), "once the fault had ended: {error:?}")
        })
    }

    pub async fn buffer(&self, chip: u32, contents: &[u8]) -> Result<Buffer> {
        let (device, size) = (self.client.physical_device(chip), contents.len() as u64);
        let buffer = self.step(async || device.allocate_shareable(size).await).await?;
        self.step(async || buffer.write(0, contents.to_vec()).await).await?;
        Ok(buffer)
    }

    pub async fn holds(&self, buffer: &Buffer, expected: &[u8]) -> Result<()> {
        let seen = self.step(async || buffer.read(0, buffer.size()).await).await?;
        assert_same(&seen, expected, buffer);
        Ok(())
    }
}
