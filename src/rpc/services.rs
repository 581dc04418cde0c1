//! Each RPC, as one call of the broker.

use futures_util::FutureExt;
use npud_proto::v1::command::Kind;
use npud_proto::v1::*;

use super::codec::{
    Chunk, Input, Output, Responses, charged_responses, chunks, decoded, encoded, responses,
};
use super::http2::Messages;
use super::routes::Route;
use crate::bounds::wire::Split;
use crate::broker::command;

/// Makes a function that returns a service's name and routes, from one expression for each RPC. The
/// expression can use the broker, the caller and the request.
macro_rules! service {
    ($service:ident, |$broker:ident, $caller:ident| {
        $(fn $method:ident($request:tt: $input:ty) -> $output:ty = $body:expr;)*
    }) => {
        fn $service() -> (&'static str, Vec<Route>) {
            let routes = vec![$(Route::new(
                stringify!($method),
                (<$input as Input>::IS_STREAM, <$output as Output>::IS_STREAM),
                |$caller, message, rest, (budget, priority)| async move {
                    #[allow(unused_variables)]
                    let $broker = $caller.broker;
                    let $request = <$input as Input>::decode(message, rest)?;
                    let output: $output = $body;
                    Output::encode(output, budget, priority)
                }.boxed(),
            )),*];
            ($service::SERVICE_NAME, routes)
        }
    };
}

pub fn all() -> Vec<(&'static str, Vec<Route>)> {
    vec![
        admin_service_server(),
        device_service_server(),
        event_service_server(),
        kernel_service_server(),
        lease_service_server(),
        memory_service_server(),
        program_service_server(),
        recording_service_server(),
        set_service_server(),
        share_service_server(),
        signal_service_server(),
        stream_service_server(),
        team_service_server(),
        trace_service_server(),
    ]
}

/// Makes the response of an RPC that returns no fields.
fn empty<Outcome, Empty: Default>(_: Outcome) -> Empty {
    Empty::default()
}

service!(admin_service_server, |broker, caller| {
    fn list_holders(_: ListHoldersRequest) -> ListHoldersResponse =
        ListHoldersResponse { holders: broker.admin.list_holders(&caller.call()?).await? };
    fn list_users(_: ListUsersRequest) -> ListUsersResponse =
        ListUsersResponse { users: broker.admin.list_users(&caller.call()?).await? };
    fn end_lease(request: EndLeaseRequest) -> EndLeaseResponse =
        broker.admin.kill_lease(&caller.call()?, request.lease).map(empty)?;
    fn drain(request: DrainRequest) -> DrainResponse =
        broker.admin.drain(&caller.call()?, request).await?;
    fn undrain(request: UndrainRequest) -> UndrainResponse =
        broker.admin.undrain(&caller.call()?, request.device).map(empty)?;
    fn reset(request: ResetRequest) -> ResetResponse =
        broker.admin.reset(&caller.call()?, request).await.map(empty)?;
    fn diagnose(_: DiagnoseRequest) -> DiagnoseResponse =
        DiagnoseResponse { findings: broker.admin.diagnose(&caller.call()?).await? };
    fn reload(_: ReloadRequest) -> ReloadResponse =
        broker.admin.reload(&caller.call()?).await?;
    fn get_metrics(_: GetMetricsRequest) -> GetMetricsResponse =
        GetMetricsResponse { text: broker.admin.metrics_for(&caller.call()?).await? };
});

service!(device_service_server, |broker, caller| {
    fn list_devices(_: ListDevicesRequest) -> ListDevicesResponse =
        ListDevicesResponse { devices: broker.admin.list_devices(&caller.peer).await };
    fn get_memory_info(request: GetMemoryInfoRequest) -> GetMemoryInfoResponse =
        GetMemoryInfoResponse { memory: Some(broker.admin.memory_info(&caller.call()?, request).await?) };
    fn list_groups(request: ListGroupsRequest) -> ListGroupsResponse =
        ListGroupsResponse { groups: broker.admin.list_groups(&caller.call()?, request.device).await? };
    fn select_group(request: SelectGroupRequest) -> SelectGroupResponse =
        broker.admin.select_group(&caller.call()?, request).await.map(empty)?;
});

service!(lease_service_server, |broker, caller| {
    fn hold(request: HoldRequest) -> Responses =
        responses(broker.leases.hold(caller.peer, request)?);
    fn release(_: ReleaseRequest) -> ReleaseResponse =
        caller.call().map(|call| broker.leases.release(&call)).map(empty)?;
    fn who_am_i(_: WhoAmIRequest) -> WhoAmIResponse =
        broker.admin.who_am_i(&caller.call()?);
    fn describe_caller(_: DescribeCallerRequest) -> DescribeCallerResponse =
        DescribeCallerResponse { identity: Some(broker.admin.describe_caller(&caller.peer)) };
});

service!(memory_service_server, |broker, caller| {
    fn allocate(request: AllocateRequest) -> AllocateResponse =
        AllocateResponse { buffer: broker.allocate(&caller.call()?, request).await? };
    fn free(request: FreeRequest) -> FreeResponse =
        broker.memory.free(&caller.call()?, request.buffer).map(empty)?;
    fn describe_buffer(request: DescribeBufferRequest) -> DescribeBufferResponse =
        DescribeBufferResponse { info: Some(broker.memory.describe(&caller.call()?, request.buffer)?) };
    fn write(request: WriteRequest) -> WriteResponse =
        caller.execute(Kind::Write(request)).await.map(empty)?;
    fn read(request: ReadRequest) -> Chunk =
        Chunk(caller.execute(Kind::Read(request)).await?.into_data());
    fn copy(request: CopyRequest) -> CopyResponse =
        caller.execute(Kind::Copy(request)).await.map(empty)?;
    fn fill(request: FillRequest) -> FillResponse =
        caller.execute(Kind::Fill(request)).await.map(empty)?;
    fn upload(chunks: Messages) -> UploadResponse =
        command::upload(&caller.call()?, decoded(chunks)).await.map(empty)?;
    fn download(request: DownloadRequest) -> Responses =
        chunks(command::download(caller.call()?, request).await?, request.size_bytes);
    fn copy_host(request: CopyHostRequest) -> CopyHostResponse =
        caller.execute(Kind::CopyHost(request)).await.map(empty)?;
    fn copy_blocks(request: CopyBlocksRequest) -> CopyBlocksResponse =
        caller.execute(Kind::CopyBlocks(request)).await.map(empty)?;
});

service!(kernel_service_server, |broker, caller| {
    fn load_module(request: LoadModuleRequest) -> LoadModuleResponse =
        broker.kernels.load(&caller.call()?, request).await?;
    fn upload_module(chunks: Messages) -> UploadModuleResponse =
        broker.kernels.upload(&caller.call()?, decoded(chunks)).await?;
    fn find_function(request: FindFunctionRequest) -> FindFunctionResponse =
        FindFunctionResponse { function: Some(broker.kernels.find_function(&caller.call()?, request)?) };
    fn unload_module(request: UnloadModuleRequest) -> UnloadModuleResponse =
        broker.kernels.unload(&caller.call()?, request.module).map(empty)?;
    fn launch(request: LaunchRequest) -> LaunchResponse =
        caller.execute(Kind::Launch(request)).await?.into_timings();
});

service!(recording_service_server, |broker, caller| {
    fn create_recording(request: Split<CreateRecordingRequest>) -> CreateRecordingResponse =
        CreateRecordingResponse { recording: broker.commands.create_recording(&caller.call()?, request).await? };
    fn destroy_recording(request: DestroyRecordingRequest) -> DestroyRecordingResponse =
        command::destroy_recording(&caller.call()?, request.recording).map(empty)?;
    fn replay(request: ReplayRequest) -> ReplayResponse =
        caller.execute(Kind::Replay(request)).await.map(empty)?;
});

service!(signal_service_server, |broker, caller| {
    fn signal(request: SignalRequest) -> SignalResponse =
        caller.execute(Kind::Signal(request)).await.map(empty)?;
    fn put_signal(request: PutSignalRequest) -> PutSignalResponse =
        caller.execute(Kind::PutSignal(request)).await.map(empty)?;
    fn wait(request: WaitRequest) -> WaitResponse =
        WaitResponse { value: caller.execute(Kind::Wait(request)).await?.into_word() };
    fn wait_many(request: WaitManyRequest) -> WaitManyResponse =
        WaitManyResponse { satisfied: caller.execute(Kind::WaitMany(request)).await?.into_words() };
    fn test(request: TestRequest) -> TestResponse =
        TestResponse { satisfied: caller.execute(Kind::Test(request)).await?.into_words() };
    fn fetch(request: FetchRequest) -> FetchResponse =
        FetchResponse { value: caller.execute(Kind::Fetch(request)).await?.into_word() };
});

service!(team_service_server, |broker, caller| {
    fn join_team(request: JoinTeamRequest) -> JoinTeamResponse =
        broker.commands.join_team(&caller.call()?, request).await?;
    fn leave_team(request: LeaveTeamRequest) -> LeaveTeamResponse =
        broker.commands.leave_team(&caller.call()?, request.team).map(empty)?;
    fn allocate_symmetric(request: AllocateSymmetricRequest) -> AllocateSymmetricResponse =
        AllocateSymmetricResponse { offset_bytes: command::allocate_symmetric(&caller.call()?, request).await? };
    fn free_symmetric(request: FreeSymmetricRequest) -> FreeSymmetricResponse =
        command::free_symmetric(&caller.call()?, request).await.map(empty)?;
    fn fence(request: FenceRequest) -> FenceResponse =
        caller.execute(Kind::Fence(request)).await.map(empty)?;
    fn quiet(request: QuietRequest) -> QuietResponse =
        caller.execute(Kind::Quiet(request)).await.map(empty)?;
    fn barrier(request: BarrierRequest) -> BarrierResponse =
        command::barrier(&caller.call()?, request).await.map(empty)?;
});

service!(event_service_server, |broker, caller| {
    fn create_event(request: CreateEventRequest) -> CreateEventResponse =
        CreateEventResponse { event: broker.commands.create_event(&caller.call()?, request).await? };
    fn destroy_event(request: DestroyEventRequest) -> DestroyEventResponse =
        command::destroy_event(&caller.call()?, request.event).map(empty)?;
    fn record_event(request: RecordEventRequest) -> RecordEventResponse =
        caller.execute(Kind::RecordEvent(request)).await.map(empty)?;
    fn wait_event(request: WaitEventRequest) -> WaitEventResponse =
        caller.execute(Kind::WaitEvent(request)).await.map(empty)?;
    fn elapsed_time(request: ElapsedTimeRequest) -> ElapsedTimeResponse =
        ElapsedTimeResponse { elapsed: command::elapsed_time(&caller.call()?, request)?.try_into().ok() };
});

service!(program_service_server, |broker, caller| {
    fn reveal_address(request: RevealAddressRequest) -> RevealAddressResponse =
        RevealAddressResponse { device_address: broker.kernels.reveal_address(&caller.call()?, request.buffer)? };
    fn enable_peer_access(request: EnablePeerAccessRequest) -> EnablePeerAccessResponse =
        broker.kernels.enable_peer_access(&caller.call()?, request).await.map(empty)?;
    fn get_event_time(request: GetEventTimeRequest) -> GetEventTimeResponse =
        GetEventTimeResponse { time: broker.kernels.event_time(&caller.call()?, request.event)?.try_into().ok() };
    fn set_fault_mode(request: SetFaultModeRequest) -> SetFaultModeResponse =
        SetFaultModeResponse { passed_fault: command::set_fault_mode(&caller.call()?, request).await? };
    fn ask_cann(request: AskCannRequest) -> AskCannResponse =
        broker.kernels.ask_cann(&caller.call()?, request).await?;
});

service!(stream_service_server, |broker, caller| {
    fn create_stream(request: CreateStreamRequest) -> CreateStreamResponse =
        CreateStreamResponse { stream: broker.commands.create_stream(&caller.call()?, request).await? };
    fn describe_stream(request: DescribeStreamRequest) -> DescribeStreamResponse =
        command::describe_stream(&caller.call()?, request.stream).await?;
    fn destroy_stream(request: DestroyStreamRequest) -> DestroyStreamResponse =
        command::destroy_stream(&caller.call()?, request.stream).map(empty)?;
    fn synchronize(request: SynchronizeRequest) -> SynchronizeResponse =
        caller.execute(Kind::Synchronize(request)).await.map(empty)?;
    fn cancel_stream(request: CancelStreamRequest) -> CancelStreamResponse =
        command::cancel_stream(&caller.call()?, request.stream).await.map(empty)?;
    fn acknowledge(request: AcknowledgeRequest) -> AcknowledgeResponse =
        AcknowledgeResponse { error: command::acknowledge(&caller.call()?, request.stream).await?.as_ref().map(Into::into) };
    fn submit(batches: Messages) -> Responses =
        charged_responses(command::submit(caller.call()?, encoded(batches)), |(report, _)| report);
});

service!(share_service_server, |broker, caller| {
    fn attach(request: AttachRequest) -> AttachResponse =
        broker.shares.attach(caller.attach_options, &caller.call()?, request).await?;
    fn detach(request: DetachRequest) -> DetachResponse =
        broker.shares.detach(&caller.peer, request.attachment)?.await.map(empty)?;
    fn renew_attachment(request: RenewAttachmentRequest) -> RenewAttachmentResponse =
        broker.shares.renew_attachment(&caller.peer, request)?.await.map(empty)?;
    fn check_attachment(request: CheckAttachmentRequest) -> CheckAttachmentResponse =
        broker.shares.check_attachment(&caller.peer, request.attachment)?;
    fn grant(request: GrantRequest) -> GrantResponse =
        broker.grant(&caller.call()?, request).await?;
    fn revoke(request: RevokeRequest) -> RevokeResponse =
        broker.revoke(&caller.call()?, request).await?;
    fn publish(request: PublishRequest) -> PublishResponse =
        PublishResponse { buffer: broker.shares.publish(&caller.call()?, request, 0).await? };
    fn publish_range(request: PublishRangeRequest) -> PublishRangeResponse =
        PublishRangeResponse { buffer: broker.shares.publish_range(&caller.call()?, request).await? };
    fn answer_whitelist(request: AnswerWhitelistRequest) -> AnswerWhitelistResponse =
        broker.shares.answer_whitelist(&caller.call()?, request).map(empty)?;
    fn withdraw(request: WithdrawRequest) -> WithdrawResponse =
        broker.shares.withdraw(&caller.call()?, request).await.map(empty)?;
    fn lookup(request: LookupRequest) -> LookupResponse =
        LookupResponse { info: Some(broker.shares.lookup(&caller.call()?, request).await?) };
    fn import(request: ImportRequest) -> ImportResponse =
        ImportResponse { buffer: broker.shares.import(&caller.call()?, request).await? };
});

service!(set_service_server, |broker, caller| {
    fn create_set(request: CreateSetRequest) -> CreateSetResponse =
        CreateSetResponse { set: broker.sets.create(&caller.call()?, request).await? };
    fn begin_set(request: BeginSetRequest) -> BeginSetResponse =
        BeginSetResponse { set: broker.sets.begin(&caller.call()?, request).await? };
    fn add_hashes(request: AddHashesRequest) -> AddHashesResponse =
        broker.sets.add_hashes(&caller.call()?, request).map(empty)?;
    fn extend_set(request: Split<ExtendSetRequest>) -> ExtendSetResponse =
        broker.sets.extend(&caller.call()?, request).map(empty)?;
    fn commit_set(request: CommitSetRequest) -> CommitSetResponse =
        broker.sets.commit(&caller.call()?, request).await.map(empty)?;
    fn discard_set(request: DiscardSetRequest) -> DiscardSetResponse =
        broker.sets.discard(&caller.call()?, request.set).map(empty)?;
    fn lookup_set(request: LookupSetRequest) -> LookupSetResponse =
        broker.sets.lookup(&caller.call()?, request).await?;
    fn find_set(request: FindSetRequest) -> FindSetResponse =
        broker.sets.find(&caller.call()?, request).await?;
    fn read_manifest(request: ReadManifestRequest) -> ReadManifestResponse =
        broker.sets.read_manifest(&caller.call()?, &request)?;
    fn list_sets(request: ListSetsRequest) -> ListSetsResponse =
        ListSetsResponse { sets: broker.sets.list(&caller.call()?, &request.namespace).await };
    fn evict_set(request: EvictSetRequest) -> EvictSetResponse =
        broker.sets.evict(&caller.call()?, request).await.map(empty)?;
    fn verify_set(request: VerifySetRequest) -> VerifySetResponse =
        broker.sets.verify(&caller.call()?, request).await?;
    fn park_set(request: ParkSetRequest) -> ParkSetResponse =
        ParkSetResponse { summary: Some(broker.sets.park(&caller.call()?, request).await?) };
    fn restore_set(request: RestoreSetRequest) -> RestoreSetResponse =
        RestoreSetResponse { summary: Some(broker.sets.restore(&caller.call()?, request).await?) };
});

service!(trace_service_server, |broker, caller| {
    fn subscribe(request: SubscribeRequest) -> Responses =
        responses(broker.admin.subscribe(caller.call()?, request)?);
    fn mark(request: MarkRequest) -> MarkResponse =
        caller.execute(Kind::Mark(request)).await.map(empty)?;
    fn start_profiler(request: StartProfilerRequest) -> StartProfilerResponse =
        broker.admin.start_profiler(&caller.call()?, request).await?;
    fn stop_profiler(request: StopProfilerRequest) -> StopProfilerResponse =
        broker.admin.stop_profiler(&caller.call()?, request.profiler).await.map(empty)?;
});
