//! Each kind of bad request gets its code, and changes nothing.

use futures_util::stream;
use npud_client::ErrorKind::*;
use npud_proto::v1::kernel_service_client::KernelServiceClient;
use npud_proto::v1::memory_service_client::MemoryServiceClient;
use npud_proto::v1::share_service_client::ShareServiceClient;
use npud_proto::v1::signal_service_client::SignalServiceClient;
use npud_proto::v1::*;

use crate::support::{self, Daemon, MIB, pattern};

const SIZE: u64 = 3 * MIB;

macro_rules! refused {
    ($call:expr, $kind:expr, $reason:expr) => {
        support::refusal($call.await.map_err(Into::into), $kind, $reason)
    };
}

fn at(buffer: u64, offset: u64) -> Option<Address> {
    Some(Address::new(buffer, offset))
}

/// Runs `test` with a buffer, and checks that the buffer is as it was afterwards.
async fn with_buffer(test: impl AsyncFnOnce(tonic::transport::Channel, u64)) {
    let daemon = Daemon::start().await;
    let mut memory = MemoryServiceClient::new(daemon.channel().await);
    let allocate = AllocateRequest { device: Some(0), size_bytes: SIZE, shareable: false };
    let buffer = memory.allocate(allocate).await.unwrap().into_inner().buffer;
    memory
        .write(WriteRequest { dst: at(buffer, 0), data: pattern(1, MIB).into(), stream: 0 })
        .await
        .unwrap();
    test(daemon.channel().await, buffer).await;
    let kept =
        memory.read(ReadRequest { src: at(buffer, 0), size_bytes: MIB, stream: 0 }).await.unwrap();
    support::assert_same(&kept.into_inner().data, &pattern(1, MIB), "the buffer");
    let whole_pages = SIZE.next_multiple_of(2 * MIB);
    assert_eq!(support::allocated(&daemon.client().await.physical_device(0)).await, whole_pages);
    daemon.stop().await;
}

#[tokio::test]
async fn bad_memory_requests() {
    with_buffer(async |channel, buffer| {
        let mut memory = MemoryServiceClient::new(channel.clone());
        let allocate =
            |device, size_bytes| AllocateRequest { device, size_bytes, shareable: false };
        refused!(memory.allocate(allocate(None, 1)), InvalidArgument, "MISSING_FIELD");
        refused!(memory.allocate(allocate(Some(0), 0)), InvalidArgument, "INVALID_FIELD");
        refused!(memory.allocate(allocate(Some(2), 1)), NotFound, "UNKNOWN_DEVICE");
        refused!(memory.free(FreeRequest { buffer: buffer + 1000 }), NotFound, "UNKNOWN_HANDLE");

        let write = |dst, size| WriteRequest { dst, data: pattern(2, size).into(), stream: 0 };
        refused!(memory.write(write(None, 1)), InvalidArgument, "MISSING_FIELD");
        refused!(
            memory.write(write(Some(Address::default()), 1)),
            InvalidArgument,
            "MISSING_FIELD"
        );
        refused!(memory.write(write(at(buffer, u64::MAX), 2)), OutOfRange, "OUT_OF_BOUNDS");
        refused!(memory.write(write(at(buffer, 0), 2 * MIB + 1)), ResourceExhausted, "OVER_LIMIT");
        refused!(memory.write(write(at(buffer, 0), 5 * MIB)), ResourceExhausted, "OVER_LIMIT");
        refused!(
            memory.write(WriteRequest { stream: buffer, ..write(at(buffer, 0), 1) }),
            NotFound,
            "UNKNOWN_HANDLE"
        );

        let read =
            |offset, size_bytes| ReadRequest { src: at(buffer, offset), size_bytes, stream: 0 };
        assert_eq!(
            refused!(memory.read(read(SIZE, 1)), OutOfRange, "OUT_OF_BOUNDS").metadata()["limit"],
            SIZE.to_string()
        );
        refused!(memory.read(read(1, u64::MAX)), OutOfRange, "OUT_OF_BOUNDS");
        refused!(memory.read(read(0, 2 * MIB + 1)), ResourceExhausted, "OVER_LIMIT");
        refused!(
            memory.download(DownloadRequest { src: at(buffer, 1), size_bytes: SIZE }),
            OutOfRange,
            "OUT_OF_BOUNDS"
        );

        let upload = |size_bytes| {
            stream::iter([UploadRequest {
                dst: at(buffer, 0),
                size_bytes,
                data: pattern(2, 8).into(),
            }])
        };
        refused!(memory.upload(upload(SIZE + 1)), OutOfRange, "OUT_OF_BOUNDS");
        refused!(memory.upload(upload(7)), InvalidArgument, "INVALID_FIELD");
        for size in [2 * MIB + 1, 5 * MIB] {
            let data = pattern(2, size).into();
            let chunk = UploadRequest { dst: at(buffer, 0), size_bytes: SIZE, data };
            refused!(memory.upload(stream::iter([chunk])), ResourceExhausted, "OVER_LIMIT");
        }
        refused!(memory.upload(stream::empty()), InvalidArgument, "MISSING_FIELD");

        let copy = |transfers: &[(u64, u64, u64)]| CopyRequest {
            transfers: transfers
                .iter()
                .map(|&(to, from, size_bytes)| Transfer {
                    dst: at(buffer, to),
                    src: at(buffer, from),
                    size_bytes,
                    ..Default::default()
                })
                .collect(),
            ..Default::default()
        };
        refused!(memory.copy(copy(&[])), InvalidArgument, "MISSING_FIELD");
        refused!(memory.copy(copy(&[(0, 64, 64), (SIZE, 64, 1)])), OutOfRange, "OUT_OF_BOUNDS");
        for overlapping in [
            &[(0, 63, 64)][..],
            &[(0, 0, 1)],
            &[(0, 500, 64), (63, 500, 1)],
            &[(MIB, 0, 900), (MIB + 900, 1, 1), (800, 999, 1)],
        ] {
            refused!(memory.copy(copy(overlapping)), InvalidArgument, "OVERLAP");
        }
        memory.copy(copy(&[(MIB, 0, 64), (MIB + 64, 32, 64)])).await.expect("sources may overlap");
        refused!(memory.copy(copy(&vec![(0, 0, 0); 65_537])), ResourceExhausted, "OVER_LIMIT");

        let mut shares = ShareServiceClient::new(channel);
        refused!(
            shares.attach(AttachRequest { buffer, ..Default::default() }),
            FailedPrecondition,
            "NOT_SHAREABLE"
        );
        refused!(shares.detach(DetachRequest { attachment: buffer }), NotFound, "UNKNOWN_HANDLE");
    })
    .await;
}

#[tokio::test]
async fn bad_signal_requests() {
    with_buffer(async |channel, buffer| {
        let mut signals = SignalServiceClient::new(channel);
        let update = |offset, op| Some(SignalUpdate { word: at(buffer, offset), op, value: 1 });
        for (update, kind, reason) in [
            (None, InvalidArgument, "MISSING_FIELD"),
            (update(2, 1), InvalidArgument, "MISALIGNED_WORD"),
            (update(SIZE, 1), OutOfRange, "OUT_OF_BOUNDS"),
            (update(0, 0), InvalidArgument, "INVALID_FIELD"),
            (update(0, 9), InvalidArgument, "INVALID_FIELD"),
        ] {
            refused!(signals.signal(SignalRequest { update, ..Default::default() }), kind, reason);
            let transfers = vec![Transfer {
                dst: at(buffer, 64),
                src: at(buffer, 128),
                size_bytes: 64,
                ..Default::default()
            }];
            refused!(
                signals.put_signal(PutSignalRequest { transfers, update, ..Default::default() }),
                kind,
                reason
            );
        }
        let transfers = vec![Transfer {
            dst: at(buffer, 0),
            src: at(buffer, 128),
            size_bytes: 64,
            ..Default::default()
        }];
        refused!(
            signals.put_signal(PutSignalRequest {
                transfers,
                update: update(60, 1),
                ..Default::default()
            }),
            InvalidArgument,
            "OVERLAP"
        );

        let wait = |comparison, seconds| WaitRequest {
            word: at(buffer, 0),
            comparison,
            timeout: Some(prost_types::Duration { seconds, nanos: 0 }),
            ..Default::default()
        };
        for request in [wait(0, 1), wait(7, 1), wait(1, -1)] {
            refused!(signals.wait(request), InvalidArgument, "INVALID_FIELD");
        }
        signals.wait(wait(Comparison::Ne.into(), i64::MAX)).await.expect("a huge timeout is none");
    })
    .await;
}

#[tokio::test]
async fn bad_kernel_requests() {
    with_buffer(async |channel, buffer| {
        let mut kernels = KernelServiceClient::new(channel.clone());
        let object = npud_sim::kernel_object();
        let load = |device, binary: &[u8], sidecar: &str| LoadModuleRequest {
            device: Some(device),
            binary: binary.to_vec().into(),
            sidecar_json: sidecar.to_owned(),
        };
        let for_x86 = [&object[..18], &[62, 0], &object[20..]].concat();
        for binary in [&for_x86, &object[..object.len() / 2], &[0x5A; 4096]] {
            refused!(
                kernels.load_module(load(0, binary, "")),
                InvalidArgument,
                "BAD_KERNEL_OBJECT"
            );
        }
        for sidecar in ["{", r#"{"magic": "RT_DEV_BINARY_MAGIC_PLAIN"}"#] {
            refused!(
                kernels.load_module(load(0, &object, sidecar)),
                InvalidArgument,
                "BAD_SIDECAR"
            );
        }

        let loaded = kernels.load_module(load(1, &object, "")).await.unwrap().into_inner();
        let function =
            loaded.functions.iter().find(|function| function.name == "nop").unwrap().function;
        let launch = |function, block_dim, values: &[Option<argument::Value>]| LaunchRequest {
            function,
            block_dim,
            arguments: values.iter().cloned().map(|value| Argument { value }).collect(),
            ..Default::default()
        };
        const NUMBER: Option<argument::Value> = Some(argument::Value::U64(0));
        refused!(kernels.launch(launch(function, 0, &[NUMBER])), InvalidArgument, "INVALID_FIELD");
        refused!(
            kernels.launch(launch(function, 65_536, &[NUMBER])),
            InvalidArgument,
            "INVALID_FIELD"
        );
        refused!(kernels.launch(launch(function, 1, &[None])), InvalidArgument, "MISSING_FIELD");
        refused!(
            kernels.launch(launch(function, 1, &[NUMBER; 513])),
            ResourceExhausted,
            "OVER_LIMIT"
        );
        refused!(
            kernels.launch(launch(function, 1, &[at(buffer, 0).map(argument::Value::Address)])),
            InvalidArgument,
            "WRONG_DEVICE"
        );
        refused!(kernels.launch(launch(buffer, 1, &[NUMBER])), NotFound, "UNKNOWN_HANDLE");
        refused!(
            MemoryServiceClient::new(channel).free(FreeRequest { buffer: function }),
            NotFound,
            "UNKNOWN_HANDLE"
        );
        kernels.launch(launch(function, 65_535, &[NUMBER; 512])).await.unwrap();

        kernels.unload_module(UnloadModuleRequest { module: loaded.module }).await.unwrap();
        refused!(kernels.launch(launch(function, 1, &[NUMBER])), NotFound, "UNKNOWN_HANDLE");
    })
    .await;
}
