//! Allocating, filling and copying.

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use npud_client::{ErrorKind, Transfer};
use npud_proto::v1::{self as pb, memory_service_client::MemoryServiceClient};

use crate::support::*;

#[tokio::test]
async fn new_memory_reads_as_zeros_after_another_client_dirtied_it() {
    on_both_back_ends(async |daemon| {
        let (first, second) =
            (daemon.client().await.physical_device(0), daemon.client().await.physical_device(0));
        for size in [1, 100, 4096, MIB + 1, 5 * MIB] {
            let dirty = first.allocate(size).await.unwrap();
            dirty.fill(0, size, 0xFF).await.unwrap();
            dirty.free().await.unwrap();
            let fresh = second.allocate(size).await.unwrap();
            assert!(fresh.read(0, size).await.unwrap().iter().all(|&byte| byte == 0), "{size}");
            fresh.free().await.unwrap();
        }
    })
    .await;
}

#[tokio::test]
async fn eight_full_chips_fit_and_one_byte_too_many_is_refused() {
    let daemon = Setup::default().args(&["--sim-devices", "8"]).start().await;
    let client = daemon.client().await;
    let mut buffers = Vec::new();
    for id in 0..8 {
        let buffer = client.physical_device(id).allocate(63 << 30).await.unwrap();
        assert_eq!(buffer.read(buffer.size() - 4, 4).await.unwrap(), [0; 4].as_slice());
        buffers.push(buffer);
    }
    for size in [2 << 30, 1 << 63, u64::MAX] {
        refusal(
            client.physical_device(7).allocate(size).await,
            ErrorKind::ResourceExhausted,
            "OUT_OF_MEMORY",
        );
        refusal(
            client.physical_device(7).allocate_shareable(size).await,
            ErrorKind::ResourceExhausted,
            "OUT_OF_MEMORY",
        );
    }
    buffers.pop().unwrap().free().await.unwrap();
    client.physical_device(7).allocate(63 << 30).await.unwrap();
    daemon.stop().await;
}

#[tokio::test]
async fn large_transfers_arrive_intact_while_the_daemons_memory_stays_flat() {
    on_both_back_ends(async |daemon| {
        let device = daemon.client().await.physical_device(0);
        let odd = device.allocate(4 * MIB + 2).await.unwrap();
        odd.write(1, pattern(1, 4 * MIB + 1)).await.unwrap();
        assert_same(
            &odd.read(1, 4 * MIB + 1).await.unwrap(),
            &pattern(1, 4 * MIB + 1),
            "4 MiB + 1",
        );

        const CHUNKS: usize = 1024;
        let source = Bytes::from(pattern(2, 2 * MIB));
        let chunk = move |index: usize| source.slice(index..index + (1 << 20));
        let (huge, before) = (device.allocate(1024 * MIB).await.unwrap(), daemon.anonymous_kib());
        let mut peak = 0;
        let transfers = async {
            huge.upload(0, huge.size(), stream::iter((0..CHUNKS).map(chunk.clone())))
                .await
                .unwrap();
            let mut chunks = huge.download(0, huge.size()).await.unwrap();
            for index in 0..CHUNKS {
                let mut expected = chunk(index);
                while !expected.is_empty() {
                    let seen = chunks.next().await.unwrap().unwrap();
                    assert_same(&seen, &expected.split_to(seen.len()), index);
                }
            }
            assert!(chunks.next().await.is_none());
        };
        let watch = async {
            loop {
                peak = peak.max(daemon.anonymous_kib());
                tokio::time::sleep(millis(20)).await;
            }
        };
        tokio::select! { () = transfers => {}, () = watch => {} }
        assert!(peak < before + 48 * 1024, "from {before} KiB to {peak} KiB");
    })
    .await;
}

#[tokio::test]
async fn copies_work_at_any_alignment_within_a_chip_between_peers_and_between_strangers() {
    // Chips 0 and 1 are peers. Chip 8 is in another group of eight.
    let daemon = Setup::default().args(&["--sim-devices", "9"]).start().await;
    let client = daemon.client().await;
    const SIZE: u64 = 18 * MIB;
    let (source, data) =
        (client.physical_device(0).allocate(SIZE).await.unwrap(), pattern(3, SIZE));
    source.write(0, data.clone()).await.unwrap();
    let bystander = client.physical_device(2).create_stream().await.unwrap();
    for chip in [0, 1, 8] {
        let target = client.physical_device(chip).allocate(SIZE).await.unwrap();
        let puller = client.physical_device(chip).create_stream().await.unwrap();
        for (to, from, size) in [
            (0, 0, 17 * MIB),
            (64, 128, 1),
            (1, 0, 5 * MIB + 3),
            (7, 71, 2 * MIB),
            (63, 127, 1),
            (9, 9, 0),
        ] {
            for stream in [None, Some(&puller), Some(&bystander)] {
                target.fill(0, to + size + 1, 0xEE).await.unwrap();
                let transfers = [Transfer::new(target.at(to), source.at(from), size)];
                match stream {
                    Some(stream) => {
                        stream.copy(&transfers).await.and(stream.synchronize().await).unwrap()
                    }
                    None => client.copy(&transfers).await.unwrap(),
                }
                let [to, from, size] =
                    [to, from, size].map(|value| usize::try_from(value).unwrap());
                let expected = [&vec![0xEE; to], &data[from..from + size], &[0xEE]].concat();
                assert_same(
                    &target.read(0, expected.len() as u64).await.unwrap(),
                    &expected,
                    (chip, to, from, size),
                );
            }
        }
    }
    daemon.stop().await;
}

#[tokio::test]
async fn one_copy_carries_more_transfers_than_the_device_queue_holds() {
    let daemon = Setup::default().env("NPUD_SIM_LATENCY", "0us..20us").start().await;
    let client = daemon.client().await;
    const PIECES: u64 = 5000;
    let mut buffers = Vec::new();
    for chip in [0, 0, 1, 1] {
        buffers.push(client.physical_device(chip).allocate(PIECES * 64).await.unwrap());
    }
    let mut transfers = Vec::new();
    for (seed, pair) in (0..).zip(buffers.chunks(2)) {
        pair[0].write(0, pattern(seed, PIECES * 64)).await.unwrap();
        transfers.extend((0..PIECES).map(|index| {
            Transfer::new(pair[1].at(64 * (PIECES - 1 - index)), pair[0].at(64 * index), 64)
        }));
    }
    client.copy(&transfers).await.unwrap();
    for (seed, pair) in (0..).zip(buffers.chunks(2)) {
        let reversed: Vec<u8> =
            pattern(seed, PIECES * 64).chunks(64).rev().flatten().copied().collect();
        assert_same(&pair[1].read(0, PIECES * 64).await.unwrap(), &reversed, seed);
    }
    daemon.stop().await;
}

#[tokio::test]
async fn a_fill_sets_its_range_and_nothing_else() {
    let daemon = Daemon::start().await;
    let buffer = daemon.client().await.physical_device(0).allocate(260 * MIB).await.unwrap();
    for (value, size) in [(1, 1), (2, 1000), (3, MIB), (4, 257 * MIB)] {
        buffer.fill(3, size, value).await.unwrap();
        assert_eq!(buffer.read(2, 2).await.unwrap(), [0, value].as_slice());
        assert_eq!(buffer.read(2 + size, 2).await.unwrap(), [value, 0].as_slice());
    }
    daemon.stop().await;
}

#[tokio::test]
async fn a_buffer_freed_under_a_copy_or_a_launch_goes_only_afterwards() {
    on_both_back_ends(async |daemon| {
        // The client crate would hold the free back, so this goes under it.
        let client = daemon.client().await;
        let (device, lease) = (client.physical_device(0), client.identity().lease);
        let mut memory = MemoryServiceClient::new(daemon.channel().await);
        let (kernels, stream) =
            (Kernels::load(&device).await, device.create_stream().await.unwrap());
        let [copied, added, result] = [(); 3].map(|()| device.allocate(64));
        let (copied, added, result) = tokio::try_join!(copied, added, result).unwrap();
        copied.write(0, floats(&[1.0, 2.0])).await.unwrap();
        added.write(0, floats(&[10.0, 20.0])).await.unwrap();

        let reached = stream.read(&result, 1).await.unwrap();
        stream.launch(kernels.sleep_ms(1000)).await.unwrap();
        stream.copy(&[Transfer::new(&result, &copied, 8)]).await.unwrap();
        stream
            .launch(kernels.add().arg(&result).arg(&result).arg(&added).arg(2_u64))
            .await
            .unwrap();
        reached.await.unwrap();
        for buffer in [&copied, &added] {
            let request = bare::under(lease, pb::FreeRequest { buffer: buffer.handle() });
            memory.free(request).await.unwrap();
            refusal(buffer.read(0, 1).await, ErrorKind::NotFound, "UNKNOWN_HANDLE");
        }
        assert_eq!(allocated(&device).await, 3 * 64);
        stream.synchronize().await.unwrap();
        assert_eq!(allocated(&device).await, 64);
        assert_eq!(result.read(0, 8).await.unwrap(), floats(&[11.0, 22.0]));
    })
    .await;
}

/// npud frames these two calls itself, so a client that tonic generated checks that from outside.
#[tokio::test]
async fn a_generated_client_uploads_and_downloads_chunks_of_every_size() {
    let daemon = Daemon::start().await;
    let mut memory = MemoryServiceClient::new(daemon.channel().await);
    let sizes = [0, 1, 20_000, 2 * MIB, 0, 3, MIB + 1];
    let size_bytes = sizes.iter().sum();
    let request = pb::AllocateRequest { device: Some(0), size_bytes, ..Default::default() };
    let buffer = memory.allocate(request).await.unwrap().into_inner().buffer;
    let (start, data) = (Some(pb::Address::new(buffer, 0)), Bytes::from(pattern(1, size_bytes)));

    let mut rest = data.clone();
    let mut chunks = sizes.map(|size| pb::UploadRequest {
        data: rest.split_to(usize::try_from(size).unwrap()),
        ..Default::default()
    });
    (chunks[0].dst, chunks[0].size_bytes) = (start, size_bytes);
    memory.upload(stream::iter(chunks)).await.unwrap();

    for size_bytes in [size_bytes, 1, 0] {
        let chunks = memory.download(pb::DownloadRequest { src: start, size_bytes }).await.unwrap();
        let seen: Vec<_> = chunks.into_inner().map(|chunk| chunk.unwrap().data).collect().await;
        assert_same(&seen.concat(), &data[..usize::try_from(size_bytes).unwrap()], size_bytes);
    }
    memory.free(pb::FreeRequest { buffer }).await.unwrap();
    daemon.stop().await;
}

#[tokio::test]
async fn an_upload_of_tiny_pieces_arrives_and_a_compressed_one_is_refused_whole() {
    let daemon = Daemon::start().await;
    let buffer = daemon.client().await.physical_device(0).allocate(2 * MIB).await.unwrap();
    let data = Bytes::from(pattern(1, buffer.size()));
    let pieces: Vec<_> = data.chunks(8).map(|piece| data.slice_ref(piece)).collect();
    buffer.upload(0, buffer.size(), stream::iter(pieces)).await.unwrap();
    assert_same(&buffer.read(0, buffer.size()).await.unwrap(), &data, "the pieces");

    let mut request = tonic::Request::new(stream::empty::<pb::UploadRequest>());
    request.metadata_mut().insert("grpc-encoding", "gzip".parse().unwrap());
    let refusal = MemoryServiceClient::new(daemon.channel().await).upload(request).await;
    assert_eq!(refusal.unwrap_err().code(), tonic::Code::Unimplemented);
    daemon.stop().await;
}
