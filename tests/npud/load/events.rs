//! A chip has few events and streams. No client can use them up, and each limit can be reached.

use futures_util::{StreamExt, stream};
use npud_client::{ErrorKind, Transfer};

use crate::support::*;

/// This chip has only 1,024 events.
async fn small_chip() -> Daemon {
    Setup::default().env("NPUD_SIM_SOC", "310P").start().await
}

#[tokio::test]
async fn recorded_events_hold_none_of_the_chips() {
    let daemon = small_chip().await;
    let (rude, polite) = (daemon.client().await.physical_device(0), daemon.client().await);
    let (stream, mut events) = (rude.create_stream().await.unwrap(), Vec::new());
    for _ in 0..1100 {
        events.push(rude.create_event().await.unwrap());
        stream.record(&events[events.len() - 1]).await.unwrap();
    }
    stream.synchronize().await.unwrap();
    let whole = events[1099].since(&events[0]).await.unwrap();
    assert!(events[550].since(&events[0]).await.unwrap() <= whole && !whole.is_zero());

    let device = polite.physical_device(0);
    assert_serves(&device).await;
    let (buffer, stream) =
        (device.allocate(64 * MIB).await.unwrap(), device.create_stream().await.unwrap());
    stream.copy(&[Transfer::new(&buffer, buffer.at(32 * MIB), 32 * MIB)]).await.unwrap();
    stream.synchronize().await.unwrap();
    daemon.stop().await;
}

#[tokio::test]
async fn a_small_chip_times_the_most_repeats() {
    let daemon = small_chip().await;
    let client = daemon.client().await;
    let kernels = Kernels::load(&client.physical_device(0)).await;
    assert_eq!(client.time(kernels.plain("nop").repeat(1000)).await.unwrap().len(), 1000);
    daemon.stop().await;
}

#[tokio::test]
async fn all_the_streams_of_a_small_chip_work_at_once_and_leave_room_for_calls_with_no_stream() {
    const MOST: usize = 472;
    let daemon = small_chip().await;
    let (rude, polite) = (daemon.client().await.physical_device(0), daemon.client().await);
    let kernels = Kernels::load(&rude).await;
    let make = async |_| {
        let stream = rude.create_stream().await.unwrap();
        let times = stream.time(kernels.plain("nop").repeat(3)).await.unwrap();
        assert_eq!(times.await.unwrap().len(), 3);
        stream
    };
    let _streams: Vec<_> = stream::iter(0..MOST).map(make).buffer_unordered(16).collect().await;
    let error = refusal(rude.create_stream().await, ErrorKind::ResourceExhausted, "OVER_LIMIT");
    assert_eq!(error.metadata()["limit"], MOST.to_string());
    assert_serves(&polite.physical_device(0)).await;
    polite.launch(Kernels::load(&polite.physical_device(0)).await.plain("nop")).await.unwrap();
    daemon.stop().await;
}
