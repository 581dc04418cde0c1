//! Runs commands. The chips' workers must survive every command that the resolver accepts.

use std::time::Duration;

use futures_util::future::join_all;
use npud_proto::v1::{self as pb, command::Kind};

use crate::draw::Draw;
use crate::world::WORLD;
use crate::{RUNTIME, check_refusal};

/// A wait may never complete.
pub const TIMEOUT: Duration = Duration::from_millis(10);

pub fn check(input: &[u8]) -> bool {
    let (world, commands) = (&*WORLD, Draw(input).list(Draw::command));
    RUNTIME.block_on(async {
        let mut any_ran = false;
        for command in commands {
            let read_size = if let Kind::Read(read) = &command { read.size_bytes } else { 0 };
            match tokio::time::timeout(TIMEOUT, world.execute(command)).await {
                Ok(Ok(data)) => {
                    assert_eq!(data.len() as u64, read_size);
                    any_ran = true;
                }
                Ok(Err(error)) => check_refusal(&error),
                Err(_) => {}
            }
        }
        join_all(world.streams.iter().copied().map(recover)).await;
        world.check_no_damage().await;
        any_ran
    })
}

/// Leaves the stream idle, and with no failure.
pub async fn recover(stream: u64) {
    let synchronize = || WORLD.execute(Kind::Synchronize(pb::SynchronizeRequest { stream }));
    if !matches!(tokio::time::timeout(TIMEOUT, synchronize()).await, Ok(Ok(_))) {
        WORLD.cancel_and_acknowledge(stream).await;
        synchronize().await.expect("a stream works again once it is acknowledged");
    }
}
