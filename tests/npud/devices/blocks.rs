//! Gathering and scattering blocks.

use npud_client::{Blocks, Client, ErrorKind};

use crate::support::*;

fn index(offset: u64) -> usize {
    usize::try_from(offset).unwrap()
}

/// Gathers every second block in reverse order, and scatters the blocks into the gaps.
async fn round_trips(client: &Client, chip: u32, block_bytes: u64, count: u64) {
    let (device, size) = (client.physical_device(0), 2 * count * block_bytes);
    let (stream, data) = (device.create_stream().await.unwrap(), pattern(count, size));
    let buffer = client.physical_device(chip).allocate(size + 1).await.unwrap();
    let mut host = device.allocate_host(size / 2 + 3).await.unwrap();
    host.select(3, index(size / 2)).unwrap();
    let device_offsets = Vec::from_iter((0..count).rev().map(|it| 2 * it * block_bytes));
    let host_offsets = Vec::from_iter((0..count).map(|it| it * block_bytes));
    let even = Blocks {
        device: buffer.at(1),
        block_bytes,
        device_offsets: &device_offsets,
        host_offsets: &host_offsets,
    };
    let odd = Blocks { device: buffer.at(1 + block_bytes), ..even };
    let chosen = || data.chunks(index(block_bytes)).step_by(2);
    for on_stream in [false, true] {
        buffer.write(1, data.clone()).await.unwrap();
        host.fill(0);
        if on_stream {
            host = stream.gather(even, host).await.unwrap().await.unwrap();
            host = stream.scatter(odd, host).await.unwrap().await.unwrap();
        } else {
            host = client.gather(even, host).await.unwrap();
            client.scatter(odd, &host).await.unwrap();
        }
        assert_same(&host, &Vec::from_iter(chosen().rev()).concat(), "the host");
        let doubled = Vec::from_iter(chosen().flat_map(|block| [block, block])).concat();
        assert_same(&buffer.read(1, size).await.unwrap(), &doubled, "the device");
    }
}

#[tokio::test]
async fn blocks_of_any_size_and_number_go_both_ways_on_each_profile() {
    on_each_profile(async |daemon| {
        let client = daemon.client().await;
        for (chip, block_bytes, count) in
            [(0, 7, 4200), (0, 2 * MIB + 1, 2), (1, 100, 9), (0, 1, 1)]
        {
            round_trips(&client, chip, block_bytes, count).await;
        }
    })
    .await;
}

#[tokio::test]
async fn blocks_travel_without_batches_without_registration_and_without_shared_memory() {
    let faults = ["aclrtMemcpyBatchAsync:1+:fail=207000", "aclrtHostRegister:1+:fail=207000"];
    let setups = faults.map(|fault| Setup::default().env("NPUD_SIM_FAULTS", fault));
    for setup in setups.into_iter().chain([Setup::default().args(&["--no-shared-memory"])]) {
        let daemon = setup.start().await;
        round_trips(&daemon.client().await, 0, 40_000, 70).await;
        daemon.stop().await;
    }
}

#[tokio::test]
async fn one_bad_block_refuses_all_of_them() {
    let daemon = Daemon::start().await;
    let client = daemon.client().await;
    let device = client.physical_device(0);
    let (buffer, mut host) =
        (device.allocate(64).await.unwrap(), device.allocate_host(32).await.unwrap());
    host.fill(1);
    let cases: [(&[u64], &[u64], _, _); 5] = [
        (&[0, 57], &[0, 8], ErrorKind::OutOfRange, "OUT_OF_BOUNDS"),
        (&[0, u64::MAX], &[0, 8], ErrorKind::OutOfRange, "OUT_OF_BOUNDS"),
        (&[0, 8], &[0, 25], ErrorKind::OutOfRange, "OUT_OF_BOUNDS"),
        (&[7, 0], &[0, 0], ErrorKind::InvalidArgument, "OVERLAP"),
        (&[0, 8], &[0], ErrorKind::InvalidArgument, "INVALID_FIELD"),
    ];
    for (device_offsets, host_offsets, kind, reason) in cases {
        let blocks = Blocks { device: buffer.at(0), block_bytes: 8, device_offsets, host_offsets };
        refusal(client.scatter(blocks, &host).await, kind, reason);
        refusal(client.scatter_from_slice(blocks, &host).await, kind, reason);
    }
    assert_eq!(buffer.read(0, 64).await.unwrap(), vec![0; 64]);
    daemon.stop().await;
}
