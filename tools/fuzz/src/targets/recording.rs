//! Records commands with any slots, and replays them with any values.

use npud_proto::v1::{self as pb, command::Kind};

use super::execution::{TIMEOUT, recover};
use crate::draw::Draw;
use crate::world::WORLD;
use crate::{RUNTIME, check_refusal};

/// Most commands cannot be recorded, and one such step would refuse the whole recording.
fn draw_steps(draw: &mut Draw<'_>) -> Vec<pb::Command> {
    let step = |kind| pb::Command { kind: Some(kind), external_id: 0 };
    let commands = draw.list(|it| it.command_on(0)).into_iter();
    let is_valid = |kind: &Kind| WORLD.resolve(kind.clone(), Some(&WORLD.chips[0])).is_ok();
    commands.filter(|kind| is_valid(kind) || draw.rarely()).map(step).collect()
}

fn draw_slot(draw: &mut Draw<'_>) -> pb::Slot {
    let [parameter, step, index] =
        [(); 3].map(|()| if draw.rarely() { draw.u32() } else { (draw.byte() % 4 / 3).into() });
    pb::Slot { parameter, step, operand: draw.variant(5), index }
}

pub fn check(input: &[u8]) -> bool {
    let (world, mut draw) = (&*WORLD, Draw(input));
    let commands = draw_steps(&mut draw);
    let slots = draw.maybe(|it| it.list(draw_slot)).unwrap_or_default();
    let parameters = slots.iter().map(|slot| u64::from(slot.parameter) + 1).max().unwrap_or(0);
    let request = pb::CreateRecordingRequest { device: Some(0), slots, commands };
    RUNTIME.block_on(async {
        let Ok(recording) = world.record(request).await.inspect_err(check_refusal) else {
            return false;
        };
        let stream = world.streams[0];
        for _ in 0..2 {
            let count = parameters + u64::from(draw.rarely());
            let values = (0..count).map(|_| draw.argument()).collect();
            let replay = Kind::Replay(pb::ReplayRequest { recording, values, stream });
            if let Ok(Err(error)) = tokio::time::timeout(TIMEOUT, world.execute(replay)).await {
                check_refusal(&error);
            }
            recover(stream).await;
        }
        world.destroy_recording(recording);
        world.check_no_damage().await;
        true
    })
}
