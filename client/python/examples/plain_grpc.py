"""npud with grpcio alone, and no npud package. From the repository's root:

pip install grpcio grpcio-tools
mkdir /tmp/stubs
python -m grpc_tools.protoc -I proto --python_out=/tmp/stubs --grpc_python_out=/tmp/stubs \
    proto/npud/v1/*.proto
npud serve --sim --socket /tmp/npud.sock &
NPUD_SOCKET=/tmp/npud.sock PYTHONPATH=/tmp/stubs python client/python/examples/plain_grpc.py
"""

import os
import struct

import grpc
from npud.v1 import common_pb2, lease_pb2, lease_pb2_grpc, memory_pb2, memory_pb2_grpc


def main() -> None:
    socket = os.path.abspath(os.environ.get("NPUD_SOCKET") or "/run/npud/npud.sock")
    # Otherwise grpcio sends the socket's path as the authority, and the daemon resets each call.
    options = [("grpc.default_authority", "localhost")]
    with grpc.insecure_channel(f"unix://{socket}", options) as channel:
        # The lease and its objects are released when this call ends, or this process exits.
        hold = lease_pb2_grpc.LeaseServiceStub(channel).Hold(lease_pb2.HoldRequest())
        lease = [("npud-lease", str(next(hold).lease))]

        memory = memory_pb2_grpc.MemoryServiceStub(channel)
        allocate = memory_pb2.AllocateRequest(device=0, size_bytes=12)
        start = common_pb2.Address(buffer=memory.Allocate(allocate, metadata=lease).buffer)
        floats = struct.pack("<3f", 1, 2, 3)
        memory.Write(memory_pb2.WriteRequest(dst=start, data=floats), metadata=lease)
        read = memory.Read(memory_pb2.ReadRequest(src=start, size_bytes=12), metadata=lease)
        print("read back", struct.unpack("<3f", read.data))
        hold.cancel()


if __name__ == "__main__":
    main()
