//! Each chip's own entry in the health service: `device/0` and so on.

use std::collections::HashMap;
use std::time::Duration;

use tonic_health::ServingStatus;
use tonic_health::server::HealthReporter;

use crate::broker::Broker;

const INTERVAL: Duration = Duration::from_secs(1);

pub struct ChipHealth {
    reporter: HealthReporter,
    /// Whether each chip was last reported as serving.
    reported: HashMap<u32, bool>,
}

impl ChipHealth {
    pub fn new(reporter: HealthReporter) -> Self {
        Self { reporter, reported: HashMap::new() }
    }

    pub async fn update(&mut self, broker: &Broker) {
        for device in broker.admin.devices_as_last_seen() {
            self.report(device.id, device.is_in_service()).await;
        }
    }

    /// This never returns.
    pub async fn follow(&mut self, broker: &Broker) {
        loop {
            tokio::time::sleep(INTERVAL).await;
            self.update(broker).await;
        }
    }

    pub async fn stop(&mut self) {
        for device in self.reported.clone().into_keys() {
            self.report(device, false).await;
        }
    }

    /// Watchers receive every report, so only changes are reported.
    async fn report(&mut self, device: u32, serving: bool) {
        if self.reported.insert(device, serving) != Some(serving) {
            let status = if serving { ServingStatus::Serving } else { ServingStatus::NotServing };
            self.reporter.set_service_status(format!("device/{device}"), status).await;
        }
    }
}
