//! Calls about a whole chip: its memory, its compute groups, and CANN's profiler.

use std::ffi::CString;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path};
use std::sync::Arc;
use std::{fs, io};

use npud_acl::{ComputeGroup, MemoryInfo};
use npud_proto::v1 as pb;

use super::Call;
use super::fields::{quoted, required};
use super::handles::Object;
use crate::device::Profiler;
use crate::error::{Code, Error, Result};
use crate::limits;

const PIPE_UTILIZATION: u32 = 1;
const NO_METRICS: u32 = 255;
/// The ACL and runtime calls, task times and core metrics, as AKG asks for.
const DEFAULT_DATA_KINDS: u64 = 0x107;

impl Call {
    pub async fn memory_info(&self, request: pb::GetMemoryInfoRequest) -> Result<pb::DeviceMemory> {
        let chip = self.chip(request.device)?;
        let kind = (request.kind() as u32).checked_sub(1);
        let kind = kind.ok_or_else(|| {
            Error::invalid("kind", format_args!("is {}, which is no MemoryKind", request.kind))
        })?;
        let MemoryInfo { free_bytes, total_bytes } = chip.open().await?.memory_info(kind).await?;
        Ok(pb::DeviceMemory { free_bytes, total_bytes })
    }

    pub async fn list_groups(&self, device: Option<u32>) -> Result<Vec<pb::ComputeGroup>> {
        let chip = self.chip(device)?;
        let groups = chip.open().await?.compute_groups().await?;
        let selected = *chip.selected_group.lock();
        let describe =
            |ComputeGroup { id, ai_cores, vector_cores, ai_cpus, sdma_engines, active_streams }| {
                pb::ComputeGroup {
                    id,
                    ai_cores,
                    vector_cores,
                    ai_cpus,
                    sdma_engines,
                    active_streams,
                    selected: selected == Some(id),
                }
            };
        Ok(groups.into_iter().map(describe).collect())
    }

    pub async fn select_group(&self, request: pb::SelectGroupRequest) -> Result<()> {
        let chip = self.chip_to_manage(request.device, "select a compute group")?;
        let group = required(request.group, "group")?;
        chip.open().await?.select_group(group).await?;
        self.peer.audit_admin("select group", format_args!("group {group} on device {}", chip.id));
        Ok(())
    }

    pub async fn start_profiler(
        &self,
        request: pb::StartProfilerRequest,
    ) -> Result<pb::StartProfilerResponse> {
        self.peer.check_admin("run the profiler")?;
        let root = self.broker.settings.profile_dir.as_ref().ok_or_else(|| {
            Code::FailedPrecondition
                .because("NO_PROFILE_DIR", "the daemon was started without --profile-dir")
        })?;
        limits::NAME_BYTES.check(request.folder.len())?;
        let is_one_name = matches!(
            Path::new(&request.folder).components().collect::<Vec<_>>()[..],
            [Component::Normal(_)]
        );
        if !is_one_name || request.folder.contains(char::is_control) {
            return Err(Error::invalid(
                "folder",
                format_args!("is {}, not the name of one folder", quoted(&request.folder)),
            ));
        }
        let metrics = request.core_metrics.unwrap_or(PIPE_UTILIZATION);
        if metrics > 8 && metrics != NO_METRICS {
            return Err(Error::invalid(
                "core_metrics",
                format_args!("is {metrics}, not 0 to 8, or {NO_METRICS}"),
            ));
        }
        let mut chips = Vec::new();
        for device in request.devices.into_iter().collect::<std::collections::BTreeSet<_>>() {
            chips.push(self.broker.host.chip(Some(device))?.open().await?);
        }
        let exclusive = self.broker.profiling.clone().try_acquire_owned();
        let exclusive = exclusive.map_err(|_| {
            Code::FailedPrecondition.because("PROFILER_RUNNING", "the profiler is running already")
        })?;

        // A folder that is new cannot be a link to somewhere else.
        let path = root.join(&request.folder);
        fs::create_dir(&path).map_err(|error| {
            let code = if error.kind() == io::ErrorKind::AlreadyExists {
                Code::AlreadyExists
            } else {
                Code::FailedPrecondition
            };
            code.because("PROFILE_FOLDER", format!("could not make {}: {error}", path.display()))
        })?;
        let folder = CString::new(path.as_os_str().as_bytes()).unwrap_or_default();
        let started = Profiler::start(
            chips,
            folder,
            metrics,
            request.data_kinds.unwrap_or(DEFAULT_DATA_KINDS),
            exclusive,
        )
        .await;
        let profiler = started.inspect_err(|_| drop(fs::remove_dir(&path)))?;
        self.peer.audit_admin("start profiler", format_args!("into {}", quoted(&request.folder)));
        Ok(pb::StartProfilerResponse {
            profiler: self.add(Object::Profiler(Arc::new(profiler)))?,
            path: path.display().to_string(),
        })
    }

    pub async fn stop_profiler(&self, handle: u64) -> Result<()> {
        let profiler = self.take("profiler", handle, |object| match object {
            Object::Profiler(profiler) => Some(profiler.clone()),
            _ => None,
        });
        let profiler = profiler?;
        self.peer.audit_admin("stop profiler", format_args!("profiler {handle}"));
        profiler.stop().await
    }
}
