"""Tensors in and out of npud, the per-node daemon for Ascend NPUs.

    with npud.connect() as client:
        client.put_set("model", model.state_dict(), device=0)

    # In any later process, with no copy:
    weights = npud.connect().attach_set("model").torch()

`connect_async` gives the same methods as coroutines, and `npud.testing` a simulated daemon.
"""

import pkgutil as _pkgutil

from ._calls import Asyncio, Blocking
from ._client import Client, Identity
from ._connect import Tls, connect, connect_async
from ._device import Device, DeviceInfo, KeeperInfo, MemoryInfo
from ._drafts._draft import Draft
from ._memory._buffer import Address, Attachment, Buffer
from ._memory._host import HostBuffer
from ._memory._local import LocalMemory, Mapping
from ._memory._publication import Publication
from ._names import Grant, Name
from ._operating._admin import ComputeGroup, Finding, Holder, LocalProcess, Quota, Usage
from ._operating._tracing import Profiler, Subscription, TraceRecord
from ._packing import RawTensor, TensorInfo
from ._sets import AttachedSet, ResidentSet, SetInfo, Verification
from ._tensors._tensor import Tensor
from ._work._commands import Comparison, Condition, Signal, Transfer
from ._work._kernels import Argument, Function, Launch, LaunchAttributes, Module, TritonGrid
from ._work._recording import Recorder, Recording
from ._work._stream import Event, Pending, Stream
from ._work._team import Symmetric, Team
from .errors import (
    AbortedError,
    AlreadyExistsError,
    CancelledError,
    ClosedError,
    DeadlineExceededError,
    Error,
    FailedCommands,
    FailedPreconditionError,
    ForkedError,
    InternalError,
    InvalidArgumentError,
    LocalRuntimeError,
    NotFoundError,
    OutOfRangeError,
    PermissionDeniedError,
    ResourceExhaustedError,
    UnavailableError,
    UnimplementedError,
)

# protoc puts the API's stubs in a folder `npud/v1`, which this package would otherwise hide.
__path__ = _pkgutil.extend_path(__path__, __name__)

__all__ = [
    "AbortedError",
    "Address",
    "AlreadyExistsError",
    "Argument",
    "Asyncio",
    "AttachedSet",
    "Attachment",
    "Blocking",
    "Buffer",
    "CancelledError",
    "Client",
    "ClosedError",
    "Comparison",
    "ComputeGroup",
    "Condition",
    "DeadlineExceededError",
    "Device",
    "DeviceInfo",
    "Draft",
    "Error",
    "Event",
    "FailedCommands",
    "FailedPreconditionError",
    "Finding",
    "ForkedError",
    "Function",
    "Grant",
    "Holder",
    "HostBuffer",
    "Identity",
    "InternalError",
    "InvalidArgumentError",
    "KeeperInfo",
    "Launch",
    "LaunchAttributes",
    "LocalMemory",
    "LocalProcess",
    "LocalRuntimeError",
    "Mapping",
    "MemoryInfo",
    "Module",
    "Name",
    "NotFoundError",
    "OutOfRangeError",
    "Pending",
    "PermissionDeniedError",
    "Profiler",
    "Publication",
    "Quota",
    "RawTensor",
    "Recorder",
    "Recording",
    "ResidentSet",
    "ResourceExhaustedError",
    "SetInfo",
    "Signal",
    "Stream",
    "Subscription",
    "Symmetric",
    "Team",
    "Tensor",
    "TensorInfo",
    "Tls",
    "TraceRecord",
    "Transfer",
    "TritonGrid",
    "UnavailableError",
    "UnimplementedError",
    "Usage",
    "Verification",
    "connect",
    "connect_async",
]
