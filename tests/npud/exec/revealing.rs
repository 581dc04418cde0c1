//! The daemon's side of raw addresses.

use std::time::Duration;

use npud_client::{AskCannRequest, CannQuestion, ErrorKind, Launch, Recorder};

use crate::support::{Daemon, TIMEOUT, refusal, within};

#[tokio::test]
async fn a_revealed_buffer_stays_until_the_earlier_launches_and_replays_have_ended() {
    let daemon = Daemon::start().await;
    let device = daemon.client().await.physical_device(0);
    let module = device.load_module(npud_sim::kernel_object(), None).await.unwrap();
    let hang = Launch::new(&module.function("hang").unwrap(), 1).arg(0_u64);
    let (stream, event) =
        (device.create_stream().await.unwrap(), device.create_event().await.unwrap());
    let allocated = async || device.info().await.unwrap().allocated_bytes;
    for as_replay in [false, true] {
        let mut buffers = vec![];
        for _ in 0..3 {
            buffers.push(device.allocate(4096).await.unwrap());
            assert_ne!(buffers.last().unwrap().reveal_address().await.unwrap(), 0);
        }
        let mut steps = Recorder::default();
        steps.launch(hang.clone());
        let recording = device.record(steps).await.unwrap();
        match as_replay {
            true => stream.replay(&recording, []).await.unwrap(),
            false => stream.launch(hang.clone()).await.unwrap(),
        }
        stream.record(&event).await.unwrap();
        within(TIMEOUT, "the launch", async || device.info().await.unwrap().queued_commands >= 2)
            .await;
        for buffer in buffers {
            buffer.free().await.unwrap();
        }
        assert!(event.wait(Some(Duration::ZERO)).await.is_err());
        assert_eq!(allocated().await, 3 * 4096);
        stream.cancel().await;
        stream.acknowledge();
        within(TIMEOUT, "the release", async || allocated().await == 0).await;
    }
    daemon.stop().await;
}

#[tokio::test]
async fn a_block_that_a_kernel_wrote_by_its_address_is_zeroed_before_its_reuse() {
    let daemon = Daemon::start().await;
    let client = daemon.client().await;
    let device = client.physical_device(0);
    let module = device.load_module(npud_sim::probe_object(), None).await.unwrap();
    let buffer = device.allocate(16).await.unwrap();
    let address = buffer.reveal_address().await.unwrap();
    let echo = Launch::new(&module.function("echo_args").unwrap(), 1).args([address, 16]);
    client.launch(echo).await.unwrap();
    assert_eq!(buffer.read(0, 8).await.unwrap()[..], address.to_le_bytes());
    buffer.free().await.unwrap();
    assert_eq!(device.allocate(16).await.unwrap().read(0, 16).await.unwrap()[..], [0; 16]);
    daemon.stop().await;
}

#[tokio::test]
async fn wrong_requests_are_refused() {
    let daemon = Daemon::start().await;
    let device = daemon.client().await.physical_device(0);
    let invalid = |outcome| drop(refusal(outcome, ErrorKind::InvalidArgument, "INVALID_FIELD"));
    invalid(device.allocate_shareable(8).await.unwrap().reveal_address().await.map(drop));
    invalid(device.enable_peer_access(&device).await);
    invalid(device.ask_cann(AskCannRequest::default()).await.map(drop));
    let question = CannQuestion::PackageText.into();
    let path = AskCannRequest { question, name: "../runtime".to_owned(), ..Default::default() };
    invalid(device.ask_cann(path).await.map(drop));
    let (event, stream) =
        (device.create_event().await.unwrap(), device.create_stream().await.unwrap());
    stream.wait_event(&event, None).await.unwrap();
    within(TIMEOUT, "the wait", async || device.info().await.unwrap().queued_commands == 1).await;
    refusal(stream.set_fault_mode(Some(true)).await, ErrorKind::FailedPrecondition, "STREAM_BUSY");
    refusal(event.time().await, ErrorKind::FailedPrecondition, "EVENT_NOT_COMPLETE");
    daemon.stop().await;
}
