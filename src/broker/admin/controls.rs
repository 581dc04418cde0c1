//! Calls about a whole chip: its memory, its compute groups, and CANN's profiler.

use std::collections::BTreeSet;
use std::ffi::CString;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path};
use std::{fs, io};

use npud_acl::{ComputeGroup, MemoryInfo, ProfilerConfig};
use npud_proto::v1 as pb;

use super::Admin;
use crate::broker::fields::{quoted, required};
use crate::broker::lease::{Call, Ending, Holding, Object};
use crate::device::Profiler;
use crate::error::{Because, Code, Error, Reason, Result};
use crate::limits;

impl Admin {
    pub async fn memory_info(
        &self,
        call: &Call,
        request: pb::GetMemoryInfoRequest,
    ) -> Result<pb::DeviceMemory> {
        let chip = call.peer.chip(&self.host, request.device)?;
        if request.kind() == pb::MemoryKind::Unspecified {
            return Err(Error::invalid(
                "kind",
                format!("is {}, which is no MemoryKind", request.kind),
            ));
        }
        let MemoryInfo { free_bytes, total_bytes } =
            chip.open(call.owner()).await?.memory_info(request.kind()).await?;
        Ok(pb::DeviceMemory { free_bytes, total_bytes })
    }

    pub async fn list_groups(
        &self,
        call: &Call,
        device: Option<u32>,
    ) -> Result<Vec<pb::ComputeGroup>> {
        let chip = call.peer.chip(&self.host, device)?;
        let groups = chip.open(call.owner()).await?.compute_groups().await?;
        let selected = *chip.selected_group.lock();
        let describe = |group: ComputeGroup| pb::ComputeGroup {
            id: group.id,
            ai_cores: group.ai_cores,
            vector_cores: group.vector_cores,
            ai_cpus: group.ai_cpus,
            sdma_engines: group.sdma_engines,
            active_streams: group.active_streams,
            selected: selected == Some(group.id),
        };
        Ok(groups.into_iter().map(describe).collect())
    }

    pub async fn select_group(&self, call: &Call, request: pb::SelectGroupRequest) -> Result<()> {
        let chip =
            call.peer.chip_to_manage(&self.host, request.device, "select a compute group")?;
        let group = required(request.group, "group")?;
        chip.open(call.owner()).await?.select_group(group).await?;
        call.peer.audit_admin("select group", format_args!("group {group} on device {}", chip.id));
        Ok(())
    }

    pub async fn start_profiler(
        &self,
        call: &Call,
        request: pb::StartProfilerRequest,
    ) -> Result<pb::StartProfilerResponse> {
        call.peer.check_admin("run the profiler")?;
        let root = self.folders.profile_dir.as_ref().ok_or_else(|| {
            Reason::NoProfileDir.because("the daemon was started without --profile-dir")
        })?;
        limits::NAME_BYTES.check(request.folder.len())?;
        let parts: Vec<_> = Path::new(&request.folder).components().collect();
        if !matches!(parts[..], [Component::Normal(_)]) || request.folder.contains(char::is_control)
        {
            return Err(Error::not_one_of(
                "folder",
                quoted(&request.folder),
                "the name of one folder",
            ));
        }
        let metrics = request.core_metrics.unwrap_or(ProfilerConfig::DEFAULT.metrics);
        let (last, none) = (ProfilerConfig::LAST_METRICS, ProfilerConfig::NO_METRICS);
        if metrics > last && metrics != none {
            return Err(Error::not_one_of(
                "core_metrics",
                metrics,
                &format!("0 to {last}, or {none}"),
            ));
        }
        let data = request.data_kinds.unwrap_or(ProfilerConfig::DEFAULT.data);
        let mut chips = Vec::new();
        for device in BTreeSet::from_iter(request.devices) {
            chips.push(self.host.chip(Some(device))?.open(call.owner()).await?);
        }
        let running = |_| Reason::ProfilerRunning.because("the profiler is running already");
        let exclusive = self.profiling.clone().try_acquire_owned().map_err(running)?;

        // A newly made folder cannot be a link to another place.
        let path = root.join(&request.folder);
        fs::create_dir(&path).map_err(|cause| {
            let error = Reason::ProfileFolder
                .because(format!("could not make {}: {cause}", path.display()));
            let exists = cause.kind() == io::ErrorKind::AlreadyExists;
            if exists { error.with_code(Code::AlreadyExists) } else { error }
        })?;
        let folder = CString::new(path.as_os_str().as_bytes()).unwrap_or_default();
        let started = Profiler::start(chips, folder, ProfilerConfig { metrics, data }, exclusive);
        let profiler = started.await.inspect_err(|_| drop(fs::remove_dir(&path)))?;
        call.peer.audit_admin("start profiler", format_args!("into {}", quoted(&request.folder)));
        let profiler = call.add(|_| profiler)?;
        Ok(pb::StartProfilerResponse { profiler, path: path.display().to_string() })
    }

    pub async fn stop_profiler(&self, call: &Call, handle: u64) -> Result<()> {
        let profiler = call.release::<Profiler>(handle)?;
        call.peer.audit_admin("stop profiler", format_args!("profiler {handle}"));
        profiler.stop().await
    }
}

impl Object for Profiler {
    fn kind() -> &'static str {
        "profiler"
    }

    fn is_on(&self, device: u32) -> bool {
        self.devices.contains(&device)
    }

    fn holding(&self) -> Holding<'_> {
        Holding::Nothing
    }

    /// `StopProfiler` waits for the stop itself. In the other cases, dropping the capture stops it.
    fn end(&self, _: Ending<'_>) {}
}
