//! The sizes of a recording.

use futures_util::future::try_join_all;
use npud_client::{Argument, Recorder};

use super::*;
use crate::support::Kernels;

#[tokio::test]
async fn steps_parameters_slots_and_buffers_in_a_recording() {
    let (daemon, _) = start(Setup::default()).await;
    let client = daemon.client().await;
    let device = client.physical_device(0);
    let (kernels, buffer) = (Kernels::load(&device).await, device.allocate(4).await.unwrap());
    let record = async |count, add: &dyn Fn(&mut Recorder, usize)| {
        let mut steps = Recorder::default();
        (0..count).for_each(|index| add(&mut steps, index));
        device.record(steps).await
    };
    let nop = || kernels.plain("nop");
    let marked = |parameter| Argument::from(0_u8).marked(narrow(parameter));

    let plain =
        edge(16_384, async |it| record(it, &|steps, _| _ = steps.launch(nop())).await).await;
    client.replay(&plain, []).await.unwrap();
    let with_parameter = |steps: &mut Recorder, index| _ = steps.launch(nop().arg(marked(index)));
    let recording = edge(1024, async |count| record(count, &with_parameter).await).await;
    client.replay(&recording, vec![1_u8.into(); 1024]).await.unwrap();
    let late = |steps: &mut Recorder, _| _ = steps.fill(buffer.at(0).marked(0), 4, 1);
    let recording = edge(1024, async |count| record(count, &late).await).await;
    client.replay(&recording, [(&buffer).into()]).await.unwrap();
    edge(65_536, async |count: usize| {
        let slots = |index: usize| vec![marked(0); (count - index * 1024).min(1024)];
        record(count.div_ceil(1024), &|steps, index| _ = steps.launch(nop().args(slots(index))))
            .await
    })
    .await;

    let buffers = try_join_all((0..4097).map(|_| device.allocate(1))).await.unwrap();
    let with_buffer =
        |steps: &mut Recorder, index: usize| _ = steps.launch(nop().arg(&buffers[index]));
    let recording = edge(4096, async |count| record(count, &with_buffer).await).await;
    client.replay(&recording, []).await.unwrap();
    stop(daemon).await;
}
