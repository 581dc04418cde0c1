//! Commands that run. Whatever the resolver lets through, the chips' workers must survive.

use std::time::Duration;

use futures_util::future::join_all;
use npud_proto::v1::{self as pb, command::Kind};

use super::draw::Draw;
use super::world::WORLD;
use super::{RUNTIME, check_refusal};

/// A wait may have no end.
const PATIENCE: Duration = Duration::from_millis(10);

pub fn check(input: &[u8]) -> bool {
    let (world, commands) = (&*WORLD, Draw(input).list(Draw::command));
    RUNTIME.block_on(async {
        let mut any_ran = false;
        for command in commands {
            let read_size = if let Kind::Read(read) = &command { read.size_bytes } else { 0 };
            match tokio::time::timeout(PATIENCE, world.client.execute(command)).await {
                Ok(Ok(output)) => {
                    assert_eq!(output.into_data().len() as u64, read_size);
                    any_ran = true;
                }
                Ok(Err(error)) => check_refusal(&error),
                Err(_) => {}
            }
        }
        join_all(world.streams.iter().copied().map(settle)).await;
        world.check_unharmed().await;
        any_ran
    })
}

/// Leaves the stream idle, and with no failure.
async fn settle(stream: u64) {
    let client = &WORLD.client;
    let synchronize = || client.execute(Kind::Synchronize(pb::SynchronizeRequest { stream }));
    if !matches!(tokio::time::timeout(PATIENCE, synchronize()).await, Ok(Ok(_))) {
        client.cancel_stream(stream).await.unwrap();
        client.acknowledge(stream).await.unwrap();
        synchronize().await.expect("a stream works again once it is acknowledged");
    }
}
