//! The metrics, with the gauges that are read when they are asked for.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::SystemTime;

use npud_proto::v1::{DeviceState, HolderKind, Quota};
use prometheus::core::Collector;
use prometheus::{CounterVec, GaugeVec, Opts, TextEncoder};

use super::Admin;
use crate::broker::lease::Call;
use crate::broker::sets::ResidentSet;
use crate::error::Result;
use crate::expiry::Expiry;
use crate::metrics;
use crate::text::{printable, table};

#[rustfmt::skip]
const GAUGES: [(&str, &[&str], &str); 25] = [
    ("npud_build_info", &["version"], "Always 1"),
    ("npud_start_time_seconds", &[], "When the daemon started, in Unix time"),
    ("npud_reload_refused", &[], "1 if the daemon refused its file at the last reload"),
    ("npud_settings_needing_restart", &[], "Settings that had changed at the last reload, and wait for a restart"),
    ("npud_device_info", &["device", "soc", "simulated"], "Always 1"),
    ("npud_device_state", &["device", "state"], "1 for the state that the chip is in"),
    ("npud_device_drained", &["device"], "1 while the chip is drained"),
    ("npud_device_memory_total_bytes", &["device"], "The memory of an open chip"),
    ("npud_device_memory_free_bytes", &["device"], "What no process uses of it"),
    ("npud_device_outside_bytes", &["device"], "What other processes and the driver use of it"),
    ("npud_device_allocated_bytes", &["device"], "The daemon's buffers on the chip"),
    ("npud_keeper_held_bytes", &["device"], "The part of those buffers that a keeper holds"),
    ("npud_queued_commands", &["device"], "Commands that a worker has taken and not completed"),
    ("npud_held_bytes", &["device", "user", "kind"], "Those buffers, by who holds them"),
    ("npud_attached_bytes", &["device", "user"], "Buffers that processes have attached"),
    ("npud_streams", &["device", "user"], "Named streams"),
    ("npud_request_memory_bytes", &[], "The host memory that is charged to clients"),
    ("npud_leases", &["user"], "Leases"),
    ("npud_resident_sets", &["user"], "Resident sets"),
    ("npud_parked_bytes", &["user"], "The host memory that parked sets take"),
    ("npud_user_info", &["user", "name"], "Always 1"),
    ("npud_quota_used", &["user", "resource"], "What a user holds of a quota"),
    ("npud_quota_limit", &["user", "resource"], "The limit of that quota, if it has one"),
    ("npud_certificate_expiry_time_seconds", &["certificate"], "When it expires, in Unix time"),
    ("npud_certificate_expires_soon", &["certificate"], "1 if it is time to renew it"),
];

/// These grow, but are read only when they are asked for.
#[rustfmt::skip]
const COUNTERS: [(&str, &[&str], &str); 2] = [
    ("npud_device_busy_seconds_total", &["device"], "The time with work queued on the chip"),
    ("npud_user_busy_seconds_total", &["device", "user"], "The time with a user's work queued on the chip"),
];

const STATES: [DeviceState; 5] = [
    DeviceState::Closed,
    DeviceState::Open,
    DeviceState::Failed,
    DeviceState::Lost,
    DeviceState::Stuck,
];

impl Admin {
    pub async fn metrics_for(self: &Arc<Self>, call: &Call) -> Result<String> {
        call.peer.check_admin("read the metrics")?;
        let _turn = call.owner().take_turn().await;
        Ok(self.metrics().await)
    }

    /// Returns Prometheus's text format. The gauges are rebuilt, so a user who has left has no series.
    pub async fn metrics(self: &Arc<Self>) -> String {
        let gauges: HashMap<_, _> = GAUGES
            .into_iter()
            .filter_map(|(name, labels, help)| {
                Some((name, GaugeVec::new(Opts::new(name, help), labels).ok()?))
            })
            .collect();
        let add = |name: &str, labels: &[&str], value: u64| {
            gauges[name].with_label_values(labels).add(value as f64);
        };
        let counters: HashMap<_, _> = COUNTERS
            .into_iter()
            .filter_map(|(name, labels, help)| {
                Some((name, CounterVec::new(Opts::new(name, help), labels).ok()?))
            })
            .collect();
        let count = |name: &str, labels: &[&str], time| {
            counters[name].with_label_values(labels).inc_by(table::seconds(time));
        };
        add("npud_build_info", &[env!("CARGO_PKG_VERSION")], 1);
        add("npud_start_time_seconds", &[], unix_seconds(self.leases.handles.started));
        add("npud_request_memory_bytes", &[], self.leases.budgets.daemon.used() as u64);
        let mut certificates = self.caller_certificates();
        if let Some(state) = self.configuration().map(|it| it.state()) {
            add("npud_reload_refused", &[], state.is_refused.into());
            add("npud_settings_needing_restart", &[], state.settings_needing_restart as u64);
            certificates.extend(state.certificates);
        }
        for expiry @ Expiry { name, validity } in &certificates {
            let name = &*printable(name);
            add("npud_certificate_expiry_time_seconds", &[name], unix_seconds(validity.end));
            add("npud_certificate_expires_soon", &[name], expiry.is_near().into());
        }
        for usage in self.users().await.unwrap_or_default() {
            let user = &*printable(&usage.user);
            let name = if usage.user_name.is_empty() { user } else { &printable(&usage.user_name) };
            add("npud_user_info", &[user, name], 1);
            for Quota { resource, used, limit } in usage.quotas {
                add("npud_quota_used", &[user, &resource], used);
                limit.inspect(|&limit| add("npud_quota_limit", &[user, &resource], limit));
            }
            for busy in usage.busy {
                count(
                    "npud_user_busy_seconds_total",
                    &[&busy.device.to_string(), user],
                    busy.busy_time,
                );
            }
        }
        for device in self.devices_as_last_seen() {
            let id = &*device.id.to_string();
            add("npud_device_info", &[id, &device.soc_name, &device.simulated.to_string()], 1);
            for state in STATES {
                add("npud_device_state", &[id, state.word()], (state == device.state()).into());
            }
            add("npud_device_drained", &[id], device.drained.into());
            add("npud_device_allocated_bytes", &[id], device.allocated_bytes);
            device.keeper.iter().for_each(|it| add("npud_keeper_held_bytes", &[id], it.held_bytes));
            add("npud_queued_commands", &[id], device.queued_commands);
            count("npud_device_busy_seconds_total", &[id], device.busy_time);
            device.outside_bytes.inspect(|&bytes| add("npud_device_outside_bytes", &[id], bytes));
            if let Some(memory) = device.memory {
                add("npud_device_memory_total_bytes", &[id], memory.total_bytes);
                add("npud_device_memory_free_bytes", &[id], memory.free_bytes);
            }
        }
        for holder in self.usage_report().await.unwrap_or_default() {
            let (kind, user) = (holder.summary.kind(), &*printable(&holder.summary.user));
            match kind {
                HolderKind::Lease => add("npud_leases", &[user], 1),
                HolderKind::Set => add("npud_resident_sets", &[user], 1),
                _ => {}
            }
            for usage in holder.usage.values() {
                let id = &*usage.device.to_string();
                add("npud_held_bytes", &[id, user, kind.word()], usage.held_bytes);
                add("npud_attached_bytes", &[id, user], usage.attached_bytes);
                add("npud_streams", &[id, user], usage.streams.into());
            }
        }
        self.leases.handles.for_each(|_, entry| {
            if let Some(set) = entry.as_kind::<ResidentSet>() {
                let user = set.name.owner.to_string();
                add("npud_parked_bytes", &[&printable(&user)], set.parked_bytes());
            }
        });
        let mut families = metrics::gather();
        families.extend(gauges.values().flat_map(Collector::collect));
        families.extend(counters.values().flat_map(Collector::collect));
        families.retain(|family| !family.get_metric().is_empty());
        families.sort_by(|one, other| one.name().cmp(other.name()));
        TextEncoder::new().encode_to_string(&families).unwrap_or_default()
    }
}

fn unix_seconds(time: SystemTime) -> u64 {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs()
}
