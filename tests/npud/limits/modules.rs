//! The sizes of a kernel object.

use npud_sim::kernel_object_naming;

use super::*;

fn object_with_functions(count: usize) -> Vec<u8> {
    let names: Vec<_> = (0..count).map(|index| format!("f{index}")).collect();
    kernel_object_naming(&names.iter().map(String::as_str).collect::<Vec<_>>())
}

/// The simulator's objects end in their section headers, and zeros make an unused one.
fn object_with_sections(count: usize) -> Vec<u8> {
    let mut object = object_with_functions(1);
    let present = u16::from_le_bytes([object[60], object[61]]);
    object[60..62].copy_from_slice(&count.to_le_bytes()[..2]);
    object.resize(object.len() + 64 * (count - usize::from(present)), 0);
    object
}

#[tokio::test]
async fn functions_sections_and_names_in_an_object() {
    let (daemon, _) = start(Setup::default()).await;
    let device = daemon.client().await.physical_device(0);
    let load = async |object| device.load_module(object, None).await;
    edge(4096, async |count| load(object_with_functions(count)).await).await;
    edge(16_384, async |count| load(object_with_sections(count)).await).await;
    let module = edge(512, async |size| load(kernel_object_naming(&[&text(size)])).await).await;
    module.function(&text(512)).unwrap();
    stop(daemon).await;
}

#[tokio::test]
#[ignore = "slow"]
async fn bytes_in_an_object() {
    let (daemon, _) = start(Setup::default()).await;
    let device = daemon.client().await.physical_device(0);
    edge(256 << 20, async |size| {
        let (start, mut object) = (object_with_functions(1), vec![0; size]);
        object[..start.len()].copy_from_slice(&start);
        device.load_module(object, None).await
    })
    .await;
    stop(daemon).await;
}

/// A module takes a handle, and each of its functions another.
#[tokio::test]
#[ignore = "slow"]
async fn handles_in_a_lease() {
    let (daemon, channel) = start(Setup::default()).await;
    let mut kernels = pb::kernel_service_client::KernelServiceClient::new(channel);
    let mut load = async |binary| {
        let request = pb::LoadModuleRequest { device: Some(0), binary, ..Default::default() };
        kernels.load_module(request).await
    };
    let object = bytes::Bytes::from(object_with_functions(4095));
    for _ in 0..255 {
        load(object.clone()).await.unwrap();
    }
    edge(1 << 20, async |count| load(object_with_functions(count - 255 * 4096 - 1).into()).await)
        .await;
    kill(daemon).await;
}
