//! The operator's calls, compute groups and tracing.

use std::sync::Arc;

use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use npud_client::{Holder, ProfilerOptions, RecordKind, TraceBatch, TraceFilter, TraceRecord};
use pyo3::prelude::*;
use tokio::sync::Mutex;

use crate::convert::names::{Seconds, duration, variant};
use crate::convert::output::{Output, record};
use crate::error::{Failure, Result};
use crate::objects::client::Client;
use crate::runtime::call::Call;
use crate::runtime::session::Slot;

/// The reverse of [`variant`].
fn word(prefix: &str, name: &str) -> String {
    name.trim_start_matches(prefix).to_lowercase().replace('_', "-")
}

fn describe_holder(holder: Holder) -> Output {
    let kind = word("HOLDER_KIND_", holder.kind().as_str_name());
    let process = holder.process.map(|it| record!(it: pid, command, container, cgroup));
    let seconds = holder.start_time.map(|time| time.seconds as f64 + f64::from(time.nanos) / 1e9);
    let usage = holder.usage.into_iter();
    let usage =
        usage.map(|it| record!(it: device, held_bytes, attached_bytes, published_bytes, streams));
    record!(holder: kind = kind, lease, user, name, process = process, start_time = seconds,
        usage = usage.collect::<Vec<_>>(), handles, queued_commands, completed_commands, address,
        keeper_bare_tgids)
}

fn describe_record(it: TraceRecord) -> Output {
    let kind = word("RECORD_KIND_", it.kind().as_str_name());
    let mark = (it.mark != 0).then(|| word("MARK_KIND_", it.mark().as_str_name()));
    record!(it: kind = kind, name, correlation_id, command_number, external_id, lease, uid, device,
        stream, code, reason, queued_ns, submitted_ns, completed_ns, size_bytes, allocated_bytes,
        words, mark = mark, mark_id)
}

#[pyclass(frozen, module = "npud._native")]
pub struct Admin(Slot<npud_client::Client>);

#[pymethods]
impl Admin {
    #[new]
    fn new(client: &Client) -> Self {
        Self(client.0.clone())
    }

    fn quotas(&self) -> Result<Call> {
        self.0.call(async |client| {
            let quotas = client.who_am_i().await?.quotas.into_iter();
            Ok(quotas.map(|it| (it.resource, it.used, it.limit)).collect::<Vec<_>>())
        })
    }

    fn holders(&self) -> Result<Call> {
        self.0.call(async |client| {
            Ok(client.holders().await?.into_iter().map(describe_holder).collect::<Vec<_>>())
        })
    }

    fn end_lease(&self, lease: u64) -> Result<Call> {
        self.0.call(async move |client| Ok(client.end_lease(lease).await?))
    }

    fn diagnose(&self) -> Result<Call> {
        self.0.call(async |client| {
            let findings = client.diagnose().await?.into_iter().map(|it| {
                let verdict = word("VERDICT_", it.verdict().as_str_name());
                record!(it: check, verdict = verdict, detail, remedy)
            });
            Ok(findings.collect::<Vec<_>>())
        })
    }

    fn metrics(&self) -> Result<Call> {
        self.0.call(async |client| Ok(client.metrics().await?))
    }

    fn drain(&self, device: u32, wait: Option<Seconds>) -> Result<Call> {
        self.0.call(async move |client| {
            Ok(client.physical_device(device).drain(duration(wait)).await?)
        })
    }

    fn undrain(&self, device: u32) -> Result<Call> {
        self.0.call(async move |client| Ok(client.physical_device(device).undrain().await?))
    }

    fn reset(&self, device: u32, force: bool) -> Result<Call> {
        self.0.call(async move |client| Ok(client.physical_device(device).reset(force).await?))
    }

    fn compute_groups(&self, device: u32) -> Result<Call> {
        self.0.call(async move |client| {
            let groups = client.physical_device(device).compute_groups().await?.into_iter();
            let groups = groups.map(|it| record!(it: id, ai_cores, vector_cores, ai_cpus, sdma_engines, active_streams, selected));
            Ok(groups.collect::<Vec<_>>())
        })
    }

    fn select_compute_group(&self, device: u32, group: u32) -> Result<Call> {
        self.0.call(async move |client| {
            Ok(client.physical_device(device).select_compute_group(group).await?)
        })
    }

    fn subscribe(
        &self,
        kinds: Vec<String>,
        devices: Vec<u32>,
        leases: Vec<u64>,
        exact_times: bool,
    ) -> Result<Call> {
        let number =
            |kind: &String| variant("RECORD_KIND", kind, RecordKind::from_str_name).map(i32::from);
        let kinds = kinds.iter().map(number).collect::<Result<_>>()?;
        self.0.make(async move |client, session| {
            let batches =
                client.subscribe(TraceFilter { kinds, devices, leases, exact_times }).await?;
            Ok(Subscription(session.slot("subscription", Arc::new(Mutex::new(batches.boxed())))))
        })
    }

    fn start_profiler(
        &self,
        devices: Vec<u32>,
        folder: String,
        core_metrics: Option<u32>,
        data_kinds: Option<u64>,
    ) -> Result<Call> {
        let options = ProfilerOptions { devices, folder, core_metrics, data_kinds };
        self.0.make(async |client, session| {
            Ok(Profiler(session.slot("profiler", Arc::new(client.start_profiler(options).await?))))
        })
    }
}

type Batches = BoxStream<'static, npud_client::Result<TraceBatch>>;

#[pyclass(frozen, module = "npud._native")]
pub struct Subscription(Slot<Arc<Mutex<Batches>>>);

#[pymethods]
impl Subscription {
    /// The result is the next records, and how many were lost before them. A timeout gives none.
    fn read(&self, timeout: Option<Seconds>) -> Result<Call> {
        self.0.call(async move |batches| {
            let next = async { batches.lock().await.next().await };
            let batch = match duration(timeout) {
                Some(limit) => tokio::time::timeout(limit, next)
                    .await
                    .unwrap_or(Some(Ok(TraceBatch::default()))),
                None => next.await,
            };
            let TraceBatch { records, dropped } =
                batch.ok_or(Failure::Closed("subscription"))??;
            Ok((records.into_iter().map(describe_record).collect::<Vec<_>>(), dropped))
        })
    }

    fn close(&self) -> Call {
        self.0.discard()
    }
}

#[pyclass(frozen, module = "npud._native")]
pub struct Profiler(Slot<Arc<npud_client::Profiler>>);

#[pymethods]
impl Profiler {
    fn stop(&self) -> Result<Call> {
        self.0.make(|profiler, _| {
            self.0.take();
            async {
                Ok(Arc::into_inner(profiler).ok_or(Failure::Closed("profiler"))?.stop().await?)
            }
        })
    }

    fn close(&self) -> Call {
        self.0.close(async |profiler| match Arc::into_inner(profiler) {
            Some(profiler) => profiler.stop().await.map(drop),
            None => Ok(()),
        })
    }
}
