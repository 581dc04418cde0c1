//! Order on a stream, and events.

use npud_client::{Comparison, ErrorKind, Signal, Transfer, Wait};

use crate::support::*;

#[tokio::test]
async fn commands_run_in_order_under_random_latency_on_each_cann() {
    for cann in ["9.1", "8.1"] {
        let daemon = Setup::default()
            .env("NPUD_SIM_CANN", cann)
            .env("NPUD_SIM_LATENCY", "0us..100us")
            .start()
            .await;
        let client = daemon.client().await;
        let device = client.physical_device(0);
        let (kernels, stream) =
            (Kernels::load(&device).await, device.create_stream().await.unwrap());
        let (total, step) =
            (device.allocate(MIB).await.unwrap(), device.allocate(4).await.unwrap());
        let elsewhere = client.physical_device(1).allocate(8).await.unwrap();
        let mut reads = Vec::new();
        for round in 1..=200_u16 {
            stream.write(&step, floats(&[round.into()])).await.unwrap();
            stream
                .launch(kernels.add().arg(&total).arg(&total).arg(&step).arg(1_u64))
                .await
                .unwrap();
            stream.fill(&step, 4, 0xFF).await.unwrap();
            stream.copy(&[Transfer::new(&elsewhere, &total, 4)]).await.unwrap();
            // Large and small, on this chip and on the other.
            let (source, size) =
                [(&total, MIB), (&total, 4), (&elsewhere, 4)][usize::from(round % 3)];
            reads.push((round, stream.read(source, size).await.unwrap()));
        }
        for (round, read) in reads {
            assert_eq!(read.await.unwrap()[..4], floats(&[f32::from(round * (round + 1) / 2)]));
        }
        daemon.stop().await;
    }
}

#[tokio::test]
async fn more_launches_than_the_queue_or_the_credits_hold_do_not_block_the_worker() {
    let daemon = Daemon::start().await;
    let (client, other) = (daemon.client().await, daemon.client().await);
    let device = client.physical_device(0);
    let (kernels, stream) = (Kernels::load(&device).await, device.create_stream().await.unwrap());
    let counter = device.allocate(8).await.unwrap();
    counter.write(4, floats(&[1.0])).await.unwrap();
    let probe = other.physical_device(0).allocate(4).await.unwrap();
    stream.launch(kernels.sleep_ms(1000)).await.unwrap();
    let flood = async {
        for _ in 0..20_000 {
            stream
                .launch(kernels.add().arg(&counter).arg(&counter).arg(counter.at(4)).arg(1_u64))
                .await
                .unwrap();
        }
        stream.read(&counter, 4).await.unwrap().await.unwrap()
    };
    let meanwhile = async {
        tokio::time::sleep(millis(200)).await;
        probe.read(0, 4).await.unwrap();
        assert_eq!(
            counter.read(0, 4).await.unwrap(),
            floats(&[0.0]),
            "the answer waited for the kernel"
        );
    };
    assert_eq!(tokio::join!(flood, meanwhile).0, floats(&[20_000.0]));
    daemon.stop().await;
}

#[tokio::test]
async fn events_order_streams_and_measure_device_time() {
    let daemon = Daemon::start().await;
    let client = daemon.client().await;
    let (first, second) = (client.physical_device(0), client.physical_device(1));
    let (producer, consumer) =
        (first.create_stream().await.unwrap(), second.create_stream().await.unwrap());
    let (start, end) = (first.create_event().await.unwrap(), first.create_event().await.unwrap());
    let (kernels, buffer) = (Kernels::load(&first).await, first.allocate(1).await.unwrap());
    refusal(end.since(&start).await, ErrorKind::FailedPrecondition, "EVENT_NOT_COMPLETE");
    refusal(end.wait(Some(millis(10))).await, ErrorKind::DeadlineExceeded, "WAIT_TIMEOUT");
    for round in 1..=3 {
        producer.record(&start).await.unwrap();
        producer.launch(kernels.sleep_ms(30)).await.unwrap();
        producer.fill(&buffer, 1, round).await.unwrap();
        producer.record(&end).await.unwrap();
        consumer.wait_event(&end, None).await.unwrap();
        assert_eq!(consumer.read(&buffer, 1).await.unwrap().await.unwrap(), [round].as_slice());
        assert!(end.since(&start).await.unwrap() >= millis(30));
    }
    refusal(start.since(&end).await, ErrorKind::FailedPrecondition, "EVENTS_REVERSED");

    producer.launch(kernels.plain("fault")).await.unwrap();
    producer.record(&end).await.unwrap();
    consumer.wait_event(&end, None).await.unwrap();
    refusal(consumer.synchronize().await, ErrorKind::Aborted, "EVENT_FAILED");
    daemon.stop().await;
}

#[tokio::test]
async fn cancelling_ends_a_wait_or_a_kernel_and_the_stream_recovers() {
    let daemon = Daemon::start().await;
    let device = daemon.client().await.physical_device(0);
    let (kernels, stream) = (Kernels::load(&device).await, device.create_stream().await.unwrap());
    let word = device.allocate(4).await.unwrap();
    for blocked_by_kernel in [false, true] {
        if blocked_by_kernel {
            stream.launch(kernels.plain("hang")).await.unwrap();
        } else {
            drop(stream.wait(Wait::until(&word, Comparison::Eq, 1)).await.unwrap());
        }
        stream.signal(Signal::set(&word, 9)).await.unwrap();
        stays_pending(stream.synchronize()).await;
        stream.cancel().await;
        refusal(stream.synchronize().await, ErrorKind::Cancelled, "CANCELLED");
        assert!(stream.acknowledge().is_some());
        stream.launch(kernels.plain("nop")).await.unwrap();
        assert_eq!(stream.read(&word, 4).await.unwrap().await.unwrap(), [0; 4].as_slice());
    }
    daemon.stop().await;
}

#[tokio::test]
async fn arguments_are_packed_at_their_natural_alignment() {
    let daemon = Daemon::start().await;
    let client = daemon.client().await;
    let device = client.physical_device(0);
    let (kernels, vector) = (Kernels::load(&device).await, device.allocate(12).await.unwrap());
    vector.write(0, floats(&[1.0; 3])).await.unwrap();
    // Two 32-bit values make up the kernel's 64-bit count, and so do one and the padding behind it.
    let add = kernels.add().arg(&vector).arg(&vector).arg(&vector);
    client.launch(add.clone().arg(2).arg(0.0_f32)).await.unwrap();
    client.launch(add.arg(1).arg(u64::MAX)).await.unwrap();
    assert_eq!(vector.read(0, 12).await.unwrap(), floats(&[4.0, 2.0, 1.0]));
    daemon.stop().await;
}

#[tokio::test]
async fn a_cancel_does_not_overtake_an_acknowledgement() {
    let daemon = Daemon::start().await;
    let device = daemon.client().await.physical_device(0);
    let (kernels, stream) = (Kernels::load(&device).await, device.create_stream().await.unwrap());
    for _ in 0..5 {
        stream.launch(kernels.plain("hang")).await.unwrap();
        tokio::time::timeout(TIMEOUT, stream.cancel()).await.unwrap();
        stream.acknowledge();
    }
    daemon.stop().await;
}

#[tokio::test]
async fn an_event_outlives_its_streams_and_keeps_none_of_their_contexts() {
    let daemon = Daemon::start().await;
    let device = daemon.client().await.physical_device(0);
    let (kernels, event) = (Kernels::load(&device).await, device.create_event().await.unwrap());
    let dropped = device.create_stream().await.unwrap();
    dropped.launch(kernels.plain("hang")).await.unwrap();
    stays_pending(dropped.synchronize()).await;
    dropped.record(&event).await.unwrap();
    drop(dropped);
    refusal(event.wait(Some(TIMEOUT)).await, ErrorKind::Aborted, "EVENT_FAILED");

    let stream = device.create_stream().await.unwrap();
    stream.record(&event).await.unwrap();
    event.wait(Some(TIMEOUT)).await.unwrap();
    stream.launch(kernels.plain("fault")).await.unwrap();
    stream.failure().await;
    within(TIMEOUT, "the contexts' end", async || daemon.live("context") == 1).await;
    assert_eq!(event.since(&event).await.unwrap(), millis(0));
    daemon.stop().await;
}
