//! The stable reason of each error. `tools/api_reference.py` makes the manual's table from this list.

use tonic::Code;

macro_rules! reasons {
    ($($variant:ident $name:literal $code:ident $(| $other_code:ident)? $meaning:literal;)*) => {
        /// Why a call failed. A later release may add reasons, but never renames or removes one.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Reason {
            $(#[doc = $meaning] $variant,)*
        }

        impl Reason {
            /// The name on the wire, such as `OUT_OF_BOUNDS`.
            pub fn as_str(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }

            /// Returns `None` for a name that this release does not know.
            pub fn from_name(name: &str) -> Option<Self> {
                match name { $($name => Some(Self::$variant),)* _ => None }
            }

            /// The usual gRPC code. A few reasons also occur with a second code.
            pub fn code(self) -> Code {
                match self { $(Self::$variant => Code::$code,)* }
            }
        }
    };
}

reasons! {
    UnknownHandle "UNKNOWN_HANDLE" NotFound "The handle is released, foreign or of another kind.";
    UnknownLease "UNKNOWN_LEASE" NotFound "The lease has ended, or belongs to another caller.";
    UnknownDevice "UNKNOWN_DEVICE" NotFound "The daemon serves no chip with that id.";
    UnknownName "UNKNOWN_NAME" NotFound "The caller can see no set or publication of that name.";
    UnknownFunction "UNKNOWN_FUNCTION" NotFound "The module has no such function.";
    UnknownGroup "UNKNOWN_GROUP" NotFound "The chip has no such compute group.";
    UnknownPe "UNKNOWN_PE" NotFound "The team has no such PE.";
    UnknownBlock "UNKNOWN_BLOCK" NotFound "No block of the symmetric heap starts at that offset.";
    UnknownProcess "UNKNOWN_PROCESS" NotFound "No process has that TGID.";
    DaemonRestarted "DAEMON_RESTARTED" NotFound "The call was for an earlier run of the daemon.";
    OutOfBounds "OUT_OF_BOUNDS" OutOfRange "The range passes the end of its buffer.";
    SizeOverstated "SIZE_OVERSTATED" OutOfRange "The IPC name covers fewer bytes than was stated.";
    MissingField "MISSING_FIELD" InvalidArgument "A required field is absent.";
    InvalidField "INVALID_FIELD" InvalidArgument "A field has a value that is not allowed.";
    MalformedMessage "MALFORMED_MESSAGE" InvalidArgument "The message cannot be decoded.";
    MisalignedWord "MISALIGNED_WORD" InvalidArgument "A signal word is not aligned to 4 bytes.";
    Overlap "OVERLAP" InvalidArgument "A range that a copy writes overlaps another of its ranges.";
    WrongDevice "WRONG_DEVICE" InvalidArgument "Two objects must be on the same chip, and are not.";
    BadKernelObject "BAD_KERNEL_OBJECT" InvalidArgument "The daemon or CANN refused the object.";
    BadSidecar "BAD_SIDECAR" InvalidArgument "The sidecar is malformed, or is for another object.";
    RequestIdReused "REQUEST_ID_REUSED" InvalidArgument "A different request has used the id.";
    RingCorrupt "RING_CORRUPT" InvalidArgument "The contents of a ring break its protocol.";
    NameTaken "NAME_TAKEN" AlreadyExists "Another set, draft or publication has the name.";
    IpcNameInUse "IPC_NAME_IN_USE" AlreadyExists "The daemon was already given the IPC name.";
    PeTaken "PE_TAKEN" AlreadyExists "That PE has already joined the team.";
    MissingRight "MISSING_RIGHT" PermissionDenied "The caller lacks a right.";
    NotGranted "NOT_GRANTED" PermissionDenied "The grant allows commands, but not attaching.";
    NotTheOwner "NOT_THE_OWNER" PermissionDenied "Only the owner may do this.";
    StreamFailed "STREAM_FAILED" FailedPrecondition "The stream has a failure to acknowledge.";
    StreamBound "STREAM_BOUND" FailedPrecondition "A `Submit` call is open on the stream.";
    StreamBusy "STREAM_BUSY" FailedPrecondition "A stream with unfinished commands cannot change its mode.";
    EventNotComplete "EVENT_NOT_COMPLETE" FailedPrecondition "No stream has passed the event yet.";
    EventsReversed "EVENTS_REVERSED" FailedPrecondition "The end was recorded before the start.";
    TeamMismatch "TEAM_MISMATCH" FailedPrecondition "The PEs state different team or heap sizes.";
    CollectiveMismatch "COLLECTIVE_MISMATCH" FailedPrecondition "The PEs made different calls.";
    RemoteWord "REMOTE_WORD" FailedPrecondition "The word is on another server of the super pod.";
    NotShareable "NOT_SHAREABLE" FailedPrecondition "The buffer was not allocated as shareable.";
    NoTgid "NO_TGID" FailedPrecondition "The caller is remote, or its process cannot be seen.";
    NotInHostPidNamespace "NOT_IN_HOST_PID_NAMESPACE" FailedPrecondition
        "The daemon runs outside the host's initial pid namespace, so it cannot share memory.";
    NoTimeLimit "NO_TIME_LIMIT" FailedPrecondition "A local attachment cannot be renewed.";
    LeaseNotHeld "LEASE_NOT_HELD" FailedPrecondition "Publishing needs a lease from `Hold`.";
    Published "PUBLISHED" FailedPrecondition "A publication must be withdrawn, not freed.";
    NotPublished "NOT_PUBLISHED" FailedPrecondition "Only a publication can be withdrawn.";
    OwnPublication "OWN_PUBLICATION" FailedPrecondition "A publisher cannot attach its own memory.";
    OffsetIgnored "OFFSET_IGNORED" FailedPrecondition
        "The publication does not start on a page, and the importer would ignore its offset.";
    OwnerRefused "OWNER_REFUSED" FailedPrecondition "The publisher failed to whitelist a process.";
    ImportRefused "IMPORT_REFUSED" FailedPrecondition "The driver would not open the IPC name.";
    NotCommitted "NOT_COMMITTED" FailedPrecondition "The set is still a draft.";
    Committed "COMMITTED" FailedPrecondition "The set is committed, and can only be evicted.";
    EmptySet "EMPTY_SET" FailedPrecondition "The draft has no buffer.";
    NotResident "NOT_RESIDENT" FailedPrecondition "A set holds only the daemon's own memory.";
    InASet "IN_A_SET" FailedPrecondition "The buffer belongs to a resident set.";
    Evicting "EVICTING" FailedPrecondition "The set, or the buffer's set, is being evicted or parked.";
    FingerprintMismatch "FINGERPRINT_MISMATCH" FailedPrecondition
        "The set has another fingerprint than the one that was demanded.";
    SetChanged "SET_CHANGED" FailedPrecondition
        "Tensors of the set have changed since its commit, so attaching it needs consent.";
    SetAttached "SET_ATTACHED" FailedPrecondition "A set cannot be parked while it is attached.";
    NotParked "NOT_PARKED" FailedPrecondition "Only a parked set can move to other chips.";
    DeviceInUse "DEVICE_IN_USE" FailedPrecondition "The chip is in use; a reset must be forced.";
    Resetting "RESETTING" FailedPrecondition "Another reset of the chip is running.";
    NotResumable "NOT_RESUMABLE" FailedPrecondition "The lease was not made as a resumable one.";
    BadConfiguration "BAD_CONFIGURATION" FailedPrecondition
        "The daemon refused its file at a reload, and keeps the old configuration.";
    TracingOff "TRACING_OFF" FailedPrecondition "The daemon runs with `--no-tracing`.";
    NoProfileDir "NO_PROFILE_DIR" FailedPrecondition "The daemon runs without `--profile-dir`.";
    ProfilerRunning "PROFILER_RUNNING" FailedPrecondition "The profiler is already running.";
    ProfileFolder "PROFILE_FOLDER" FailedPrecondition | AlreadyExists
        "The profiler's folder cannot be made; or it exists already.";
    OutOfMemory "OUT_OF_MEMORY" ResourceExhausted "There is not enough memory.";
    OutOfDeviceResources "OUT_OF_DEVICE_RESOURCES" ResourceExhausted
        "CANN has run out of streams, events or a similar resource.";
    HeapFull "HEAP_FULL" ResourceExhausted "The symmetric heap has no room for the block.";
    OverQuota "OVER_QUOTA" ResourceExhausted "The request would pass one of the user's quotas.";
    OverLimit "OVER_LIMIT" ResourceExhausted "The request would pass one of the daemon's limits.";
    KernelTimeout "KERNEL_TIMEOUT" DeadlineExceeded "A kernel ran for longer than its timeout.";
    WaitTimeout "WAIT_TIMEOUT" DeadlineExceeded "A wait, a barrier or a look-up timed out.";
    TeamIncomplete "TEAM_INCOMPLETE" DeadlineExceeded "Some PEs did not join the team in time.";
    OwnerSilent "OWNER_SILENT" DeadlineExceeded "The publisher did not answer in time.";
    StillInUse "STILL_IN_USE" DeadlineExceeded "The chip, set or publication still has users.";
    DeviceFault "DEVICE_FAULT" Aborted "A task failed on the device.";
    Dropped "DROPPED" Aborted "An earlier command on the same stream failed.";
    EventFailed "EVENT_FAILED" Aborted "The stream that was to record the event failed.";
    LeaseEnded "LEASE_ENDED" Aborted "The caller's lease ended during the call.";
    DeviceReset "DEVICE_RESET" Aborted
        "An admin's forced reset, or a reset after a fault of the whole chip, destroyed the object.";
    StreamDestroyed "STREAM_DESTROYED" Aborted "The stream was destroyed.";
    EventDestroyed "EVENT_DESTROYED" Aborted "The event was destroyed before it was recorded.";
    BufferFreed "BUFFER_FREED" Aborted | FailedPrecondition
        "The memory of an awaited word was freed; or a draft's buffer was freed before the commit.";
    OwnerGone "OWNER_GONE" Aborted "The process that owns the memory has ended or lost its lease.";
    KeeperGone "KEEPER_GONE" Aborted "The keeper that held the memory has ended.";
    PeGone "PE_GONE" Aborted "A PE of the team has left or died.";
    Revoked "REVOKED" Aborted "The owner revoked access, which destroyed the IPC name.";
    Evicted "EVICTED" Aborted "The set was evicted, or was replaced or parked during the call.";
    Undrained "UNDRAINED" Aborted "The chip was put back in service before it closed.";
    Cancelled "CANCELLED" Cancelled "The stream or the call was cancelled.";
    DeviceUnavailable "DEVICE_UNAVAILABLE" Unavailable "The chip is failed, lost or being reset.";
    DeviceStuck "DEVICE_STUCK" Unavailable "A call to the chip's driver has not returned.";
    DeviceDrained "DEVICE_DRAINED" Unavailable "The chip is drained, and takes nothing new.";
    KeeperUnavailable "KEEPER_UNAVAILABLE" Unavailable "The chip's keeper cannot be used.";
    Stopping "STOPPING" Unavailable "The daemon is stopping.";
    Unsupported "UNSUPPORTED" Unimplemented "This chip or this CANN cannot do it.";
    LaunchPath "LAUNCH_PATH" Unimplemented "The daemon's launch path cannot carry the launch.";
    NoGroups "NO_GROUPS" Unimplemented "The chip has no compute groups.";
    NoSuperPod "NO_SUPER_POD" Unimplemented "The chip is in no super pod.";
    NoSharedMemory "NO_SHARED_MEMORY" Unimplemented | ResourceExhausted
        "The daemon shares no host memory with this client; or it could not make the memory.";
    CannError "CANN_ERROR" Internal "CANN returned an error that has no reason of its own.";
    NoPeer "NO_PEER" Internal "The connection has no identity.";
    NoRandomness "NO_RANDOMNESS" Internal "The host gave no random bytes for a lease id.";
    InternalError "INTERNAL_ERROR" Internal "The daemon has a bug. Its log may say more.";

    // Only the client libraries give the reasons below.
    Unreachable "UNREACHABLE" Unavailable "The connection could not be made.";
    Disconnected "DISCONNECTED" Unavailable "The connection broke. An open call may have run.";
    BadAddress "BAD_ADDRESS" InvalidArgument "The daemon's address is malformed.";
    BadTlsFile "BAD_TLS_FILE" InvalidArgument "A PEM file cannot be used.";
    LocalCann "LOCAL_CANN" Internal "The client's own CANN failed.";
    Forked "FORKED" Internal "The client was used in a forked child.";
    UnexpectedResponse "UNEXPECTED_RESPONSE" Internal "The daemon's reply is incomplete.";
    Closed "CLOSED" FailedPrecondition "In Python or C, the object was closed.";
    FormatLost "FORMAT_LOST" Unimplemented "In Python, a tensor would lose its `npu_format`.";
}
