//! Each RPC, as one call of the broker.

use std::sync::LazyLock;

use futures_util::stream::{BoxStream, Stream, StreamExt, TryStreamExt};
use npud_proto::v1::command::Kind;
use npud_proto::v1::*;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status, Streaming};

use super::caller::Api;
use super::status::broken_stream;
use crate::error::Result;
use crate::metrics::Method;

type Responses<T> = BoxStream<'static, std::result::Result<T, Status>>;

fn requests<T>(stream: Streaming<T>) -> impl Stream<Item = Result<T>> {
    stream.map_err(broken_stream)
}

fn responses<T: Send + 'static>(receiver: mpsc::Receiver<Result<T>>) -> Responses<T> {
    ReceiverStream::new(receiver).map_err(Status::from).boxed()
}

/// Implements a service from one expression for each RPC, which has the caller and the request.
macro_rules! service {
    ($service:path {
        $(type $name:ident = $type:ty;)*
        $(fn $method:ident($caller:ident, $request:tt: $input:ty) -> $output:ty = $body:expr;)*
    }) => {
        #[tonic::async_trait]
        impl $service for Api {
            $(type $name = $type;)*
            $(async fn $method(&self, request: Request<$input>) -> std::result::Result<Response<$output>, Status> {
                static METHOD: LazyLock<Method> = LazyLock::new(|| Method::named(stringify!($method)));
                self.answer(&METHOD, request, |$caller, $request| async move { Ok($body) }).await
            })*
        }
    };
}

/// The response of an RPC that has nothing to say.
fn empty<Outcome, Empty: Default>(_: Outcome) -> Empty {
    Empty::default()
}

service!(admin_service_server::AdminService {
    fn list_holders(caller, _: ListHoldersRequest) -> ListHoldersResponse =
        ListHoldersResponse { holders: caller.call()?.list_holders().await };
    fn end_lease(caller, request: EndLeaseRequest) -> EndLeaseResponse =
        caller.call()?.kill_lease(request.lease).map(empty)?;
    fn drain(caller, request: DrainRequest) -> DrainResponse =
        caller.call()?.drain(request).await.map(empty)?;
    fn undrain(caller, request: UndrainRequest) -> UndrainResponse =
        caller.call()?.undrain(request.device).map(empty)?;
    fn reset(caller, request: ResetRequest) -> ResetResponse =
        caller.call()?.reset(request).await.map(empty)?;
    fn diagnose(caller, _: DiagnoseRequest) -> DiagnoseResponse =
        DiagnoseResponse { findings: caller.call()?.diagnose()? };
    fn get_metrics(caller, _: GetMetricsRequest) -> GetMetricsResponse =
        GetMetricsResponse { text: caller.call()?.metrics().await? };
});

service!(device_service_server::DeviceService {
    fn list_devices(caller, _: ListDevicesRequest) -> ListDevicesResponse =
        ListDevicesResponse { devices: caller.broker.list_devices(&caller.peer).await };
    fn get_memory_info(caller, request: GetMemoryInfoRequest) -> GetMemoryInfoResponse =
        GetMemoryInfoResponse { memory: Some(caller.call()?.memory_info(request).await?) };
    fn list_groups(caller, request: ListGroupsRequest) -> ListGroupsResponse =
        ListGroupsResponse { groups: caller.call()?.list_groups(request.device).await? };
    fn select_group(caller, request: SelectGroupRequest) -> SelectGroupResponse =
        caller.call()?.select_group(request).await.map(empty)?;
});

service!(lease_service_server::LeaseService {
    type HoldStream = Responses<HoldResponse>;
    fn hold(caller, request: HoldRequest) -> Self::HoldStream =
        responses(caller.broker.hold(caller.peer, request)?);
    fn release(caller, _: ReleaseRequest) -> ReleaseResponse =
        caller.call().map(|call| call.release()).map(empty)?;
    fn who_am_i(caller, _: WhoAmIRequest) -> WhoAmIResponse =
        caller.call()?.who_am_i();
});

service!(memory_service_server::MemoryService {
    fn allocate(caller, request: AllocateRequest) -> AllocateResponse =
        AllocateResponse { buffer: caller.call()?.allocate(request).await? };
    fn free(caller, request: FreeRequest) -> FreeResponse =
        caller.call()?.free(request.buffer).map(empty)?;
    fn describe_buffer(caller, request: DescribeBufferRequest) -> DescribeBufferResponse =
        DescribeBufferResponse { info: Some(caller.call()?.describe_buffer(request.buffer)?) };
    fn write(caller, request: WriteRequest) -> WriteResponse =
        caller.execute(Kind::Write(request)).await.map(empty)?;
    fn read(caller, request: ReadRequest) -> ReadResponse =
        ReadResponse { data: caller.execute(Kind::Read(request)).await?.into_data() };
    fn copy(caller, request: CopyRequest) -> CopyResponse =
        caller.execute(Kind::Copy(request)).await.map(empty)?;
    fn fill(caller, request: FillRequest) -> FillResponse =
        caller.execute(Kind::Fill(request)).await.map(empty)?;
    fn copy_host(caller, request: CopyHostRequest) -> CopyHostResponse =
        caller.execute(Kind::CopyHost(request)).await.map(empty)?;
});

service!(kernel_service_server::KernelService {
    fn load_module(caller, request: LoadModuleRequest) -> LoadModuleResponse =
        caller.call()?.load_module(request).await?;
    fn upload_module(caller, chunks: Streaming<UploadModuleRequest>) -> UploadModuleResponse =
        caller.call()?.upload_module(requests(chunks)).await?;
    fn find_function(caller, request: FindFunctionRequest) -> FindFunctionResponse =
        FindFunctionResponse { function: Some(caller.call()?.find_function(request)?) };
    fn unload_module(caller, request: UnloadModuleRequest) -> UnloadModuleResponse =
        caller.call()?.unload_module(request.module).map(empty)?;
    fn launch(caller, request: LaunchRequest) -> LaunchResponse =
        caller.execute(Kind::Launch(request)).await?.into_timings();
});

service!(signal_service_server::SignalService {
    fn signal(caller, request: SignalRequest) -> SignalResponse =
        caller.execute(Kind::Signal(request)).await.map(empty)?;
    fn put_signal(caller, request: PutSignalRequest) -> PutSignalResponse =
        caller.execute(Kind::PutSignal(request)).await.map(empty)?;
    fn wait(caller, request: WaitRequest) -> WaitResponse =
        WaitResponse { value: caller.execute(Kind::Wait(request)).await?.into_word() };
    fn wait_many(caller, request: WaitManyRequest) -> WaitManyResponse =
        WaitManyResponse { satisfied: caller.execute(Kind::WaitMany(request)).await?.into_words() };
    fn test(caller, request: TestRequest) -> TestResponse =
        TestResponse { satisfied: caller.execute(Kind::Test(request)).await?.into_words() };
    fn fetch(caller, request: FetchRequest) -> FetchResponse =
        FetchResponse { value: caller.execute(Kind::Fetch(request)).await?.into_word() };
});

service!(team_service_server::TeamService {
    fn join_team(caller, request: JoinTeamRequest) -> JoinTeamResponse =
        caller.call()?.join_team(request).await?;
    fn leave_team(caller, request: LeaveTeamRequest) -> LeaveTeamResponse =
        caller.call()?.leave_team(request.team).map(empty)?;
    fn allocate_symmetric(caller, request: AllocateSymmetricRequest) -> AllocateSymmetricResponse =
        AllocateSymmetricResponse { offset_bytes: caller.call()?.allocate_symmetric(request).await? };
    fn free_symmetric(caller, request: FreeSymmetricRequest) -> FreeSymmetricResponse =
        caller.call()?.free_symmetric(request).await.map(empty)?;
    fn fence(caller, request: FenceRequest) -> FenceResponse =
        caller.execute(Kind::Fence(request)).await.map(empty)?;
    fn quiet(caller, request: QuietRequest) -> QuietResponse =
        caller.execute(Kind::Quiet(request)).await.map(empty)?;
    fn barrier(caller, request: BarrierRequest) -> BarrierResponse =
        caller.call()?.barrier(request).await.map(empty)?;
});

service!(event_service_server::EventService {
    fn create_event(caller, request: CreateEventRequest) -> CreateEventResponse =
        CreateEventResponse { event: caller.call()?.create_event(request).await? };
    fn destroy_event(caller, request: DestroyEventRequest) -> DestroyEventResponse =
        caller.call()?.destroy_event(request.event).map(empty)?;
    fn record_event(caller, request: RecordEventRequest) -> RecordEventResponse =
        caller.execute(Kind::RecordEvent(request)).await.map(empty)?;
    fn wait_event(caller, request: WaitEventRequest) -> WaitEventResponse =
        caller.execute(Kind::WaitEvent(request)).await.map(empty)?;
    fn elapsed_time(caller, request: ElapsedTimeRequest) -> ElapsedTimeResponse =
        ElapsedTimeResponse { elapsed: caller.call()?.elapsed_time(request).await?.try_into().ok() };
});

service!(stream_service_server::StreamService {
    type SubmitStream = Responses<SubmitResponse>;
    fn create_stream(caller, request: CreateStreamRequest) -> CreateStreamResponse =
        CreateStreamResponse { stream: caller.call()?.create_stream(request).await? };
    fn describe_stream(caller, request: DescribeStreamRequest) -> DescribeStreamResponse =
        caller.call()?.describe_stream(request.stream).await?;
    fn destroy_stream(caller, request: DestroyStreamRequest) -> DestroyStreamResponse =
        caller.call()?.destroy_stream(request.stream).map(empty)?;
    fn synchronize(caller, request: SynchronizeRequest) -> SynchronizeResponse =
        caller.execute(Kind::Synchronize(request)).await.map(empty)?;
    fn cancel_stream(caller, request: CancelStreamRequest) -> CancelStreamResponse =
        caller.call()?.cancel_stream(request.stream).await.map(empty)?;
    fn acknowledge(caller, request: AcknowledgeRequest) -> AcknowledgeResponse =
        AcknowledgeResponse { error: caller.call()?.acknowledge(request.stream).await?.as_ref().map(Into::into) };
    fn submit(caller, batches: Streaming<SubmitRequest>) -> Self::SubmitStream =
        responses(caller.call()?.submit(requests(batches)));
});

service!(share_service_server::ShareService {
    fn attach(caller, request: AttachRequest) -> AttachResponse =
        caller.call()?.attach(request).await?;
    fn detach(caller, request: DetachRequest) -> DetachResponse =
        caller.broker.detach(&caller.peer, request.attachment).map(empty)?;
    fn renew_attachment(caller, request: RenewAttachmentRequest) -> RenewAttachmentResponse =
        caller.broker.renew_attachment(&caller.peer, request).map(empty)?;
    fn grant(caller, request: GrantRequest) -> GrantResponse =
        caller.call()?.grant(request).await?;
    fn revoke(caller, request: RevokeRequest) -> RevokeResponse =
        caller.call()?.revoke(request).await?;
    fn publish(caller, request: PublishRequest) -> PublishResponse =
        PublishResponse { buffer: caller.call()?.publish(request).await? };
    fn answer_whitelist(caller, request: AnswerWhitelistRequest) -> AnswerWhitelistResponse =
        caller.call()?.answer_whitelist(request).map(empty)?;
    fn withdraw(caller, request: WithdrawRequest) -> WithdrawResponse =
        caller.call()?.withdraw(request).await.map(empty)?;
    fn lookup(caller, request: LookupRequest) -> LookupResponse =
        LookupResponse { info: Some(caller.call()?.lookup(request).await?) };
    fn import(caller, request: ImportRequest) -> ImportResponse =
        ImportResponse { buffer: caller.call()?.import(request).await? };
});

service!(set_service_server::SetService {
    fn create_set(caller, request: CreateSetRequest) -> CreateSetResponse =
        CreateSetResponse { set: caller.call()?.create_set(request).await? };
    fn extend_set(caller, request: ExtendSetRequest) -> ExtendSetResponse =
        caller.call()?.extend_set(request).map(empty)?;
    fn commit_set(caller, request: CommitSetRequest) -> CommitSetResponse =
        caller.call()?.commit_set(request).await.map(empty)?;
    fn discard_set(caller, request: DiscardSetRequest) -> DiscardSetResponse =
        caller.call()?.discard_set(request.set).map(empty)?;
    fn lookup_set(caller, request: LookupSetRequest) -> LookupSetResponse =
        caller.call()?.lookup_set(request).await?;
    fn read_manifest(caller, request: ReadManifestRequest) -> ReadManifestResponse =
        caller.call()?.read_manifest(&request)?;
    fn list_sets(caller, request: ListSetsRequest) -> ListSetsResponse =
        ListSetsResponse { sets: caller.call()?.list_sets(&request.namespace) };
    fn evict_set(caller, request: EvictSetRequest) -> EvictSetResponse =
        caller.call()?.evict_set(request).await.map(empty)?;
});

service!(trace_service_server::TraceService {
    type SubscribeStream = Responses<SubscribeResponse>;
    fn subscribe(caller, request: SubscribeRequest) -> Self::SubscribeStream =
        responses(caller.call()?.subscribe(request)?);
    fn mark(caller, request: MarkRequest) -> MarkResponse =
        caller.execute(Kind::Mark(request)).await.map(empty)?;
    fn start_profiler(caller, request: StartProfilerRequest) -> StartProfilerResponse =
        caller.call()?.start_profiler(request).await?;
    fn stop_profiler(caller, request: StopProfilerRequest) -> StopProfilerResponse =
        caller.call()?.stop_profiler(request.profiler).await.map(empty)?;
});
