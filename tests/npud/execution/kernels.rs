//! Kernel objects: loading, checking, finding and unloading.

use std::fs::Permissions;
use std::os::unix::fs::{PermissionsExt, symlink};

use npud_client::{Argument, ErrorKind, Launch};
use npud_proto::v1::{self as pb, find_function_request::Key};

use crate::support::*;

#[tokio::test]
async fn functions_are_found_by_name_and_by_entry() {
    on_each_profile(async |daemon| {
        let device = daemon.client().await.physical_device(0);
        let object =
            npud_sim::kernel_object_naming(&["Gelu_7", "Matmul_12_mix_aic", "Matmul_12_mix_aiv"]);
        let module = device.load_module(object.clone(), None).await.unwrap();
        assert!(module.function_names().eq(["Gelu_7", "Matmul_12"]));
        let by_name = module.function("Matmul_12").unwrap();
        assert_eq!(module.function_by_entry(12).unwrap().handle(), by_name.handle());
        let error = refusal(module.function("Matmull_12"), ErrorKind::NotFound, "UNKNOWN_FUNCTION");
        assert!(error.to_string().contains("Matmul_12"), "{error}");
        refusal(module.function_by_entry(8), ErrorKind::NotFound, "UNKNOWN_FUNCTION");

        let mut service =
            pb::kernel_service_client::KernelServiceClient::new(daemon.channel().await);
        let load =
            pb::LoadModuleRequest { device: Some(0), binary: object.into(), ..Default::default() };
        let loaded = service.load_module(load).await.unwrap().into_inner();
        for key in [Key::Name("Matmul_12".to_owned()), Key::Entry(12)] {
            let find = pb::FindFunctionRequest { module: loaded.module, key: Some(key) };
            let found = service.find_function(find).await.unwrap().into_inner().function;
            assert_eq!(found.as_ref(), loaded.functions.last());
        }
    })
    .await;
}

#[tokio::test]
async fn a_sidecar_must_be_its_objects() {
    use sha2::Digest;
    let daemon = Daemon::start().await;
    let (device, object) = (daemon.client().await.physical_device(0), npud_sim::kernel_object());
    let sidecar =
        |of: &[u8]| format!(r#"{{"sha256": "{}"}}"#, hex::encode(sha2::Sha256::digest(of)));
    device.load_module(object.clone(), Some(&sidecar(&object))).await.unwrap();
    let outcome = device.load_module(object, Some(&sidecar(b"another"))).await;
    let error = refusal(outcome, ErrorKind::InvalidArgument, "BAD_SIDECAR");
    assert!(error.to_string().contains("sha256"), "{error}");
    daemon.stop().await;
}

#[tokio::test]
async fn an_object_larger_than_a_request_is_streamed() {
    let daemon = Daemon::start().await;
    let (client, mut object) = (daemon.client().await, npud_sim::kernel_object());
    object.resize(9 << 20, 0);
    let module = client.physical_device(0).load_module(object, None).await.unwrap();
    client.launch(Launch::new(&module.function("nop").unwrap(), 1)).await.unwrap();
    let too_large = client.physical_device(0).load_module(vec![0; (256 << 20) + 1], None).await;
    assert!(too_large.unwrap_err().to_string().contains("268435456"));
    daemon.stop().await;
}

#[tokio::test]
async fn damaged_objects_never_crash_the_daemon() {
    let daemon = Daemon::start().await;
    let (client, whole) = (daemon.client().await, npud_sim::probe_object());
    let device = client.physical_device(0);
    for length in (1..whole.len()).step_by(7) {
        let outcome = device.load_module(whole[..length].to_vec(), None).await;
        refusal(outcome, ErrorKind::InvalidArgument, "BAD_KERNEL_OBJECT");
    }
    let mut refused = 0;
    for damage in pattern(5, 500 * 12).chunks(12) {
        let mut object = whole.clone();
        for hit in damage.chunks(3) {
            object[usize::from(u16::from_le_bytes([hit[0], hit[1]])) % whole.len()] = hit[2];
        }
        // Damage to code or padding cannot be seen.
        refused += u32::from(device.load_module(object, None).await.is_err());
    }
    assert!(refused > 50, "{refused}");
    client.launch(Kernels::load(&device).await.plain("nop")).await.unwrap();
    daemon.stop().await;
}

#[tokio::test]
async fn two_clients_with_one_function_name_each_run_their_own() {
    on_each_profile(async |daemon| {
        // A twin is found by name, so what tells the objects apart is which of them is still loaded.
        for leaver in [0, 1] {
            let mut loaded = Vec::new();
            for other in ["nop", "hang"] {
                let client = daemon.client().await;
                let object = npud_sim::kernel_object_naming(&[other, "echo_args"]);
                let module = client.physical_device(0).load_module(object, None).await.unwrap();
                loaded.push((client, module.function("echo_args").unwrap()));
            }
            loaded.swap(0, leaver);
            for (left, (client, echo)) in [1, 0].into_iter().zip(loaded) {
                let out = client.physical_device(0).allocate(16).await.unwrap();
                client.launch(Launch::new(&echo, 1).arg(&out).arg(16_u64)).await.unwrap();
                assert_eq!(out.read(8, 8).await.unwrap(), 16_u64.to_le_bytes()[..]);
                drop(echo);
                within(TIMEOUT, "the unload", async || daemon.live("module") == left).await;
            }
        }
    })
    .await;
}

#[tokio::test]
async fn a_plain_and_a_mixed_kernel_of_one_name_are_not_confused() {
    // Here the runtime inserts a word for the mixed one alone, so running the wrong one faults.
    let daemon =
        Setup::default().args(&["--launch-path", "aclrtLaunchKernelWithConfig"]).start().await;
    let mut launches = Vec::new();
    for names in [&["echo_mixed"][..], &["echo_mixed_mix_aic", "echo_mixed_mix_aiv"]] {
        let client = daemon.client().await;
        let device = client.physical_device(0);
        let module = device.load_module(npud_sim::kernel_object_naming(names), None).await.unwrap();
        let out = device.allocate(24).await.unwrap();
        let launch = Launch::new(&module.function("echo_mixed").unwrap(), 1);
        launches.push((client, launch.arg(Argument::sync_address()).arg(&out).arg(24_u64), out));
    }
    for (client, launch, out) in launches {
        client.launch(launch).await.unwrap();
        assert_eq!(out.read(16, 8).await.unwrap(), 24_u64.to_le_bytes()[..]);
    }
    daemon.stop().await;
}

async fn rounds_leave_nothing_behind(rounds: u32) {
    let daemon = Daemon::start().await;
    let round = async || {
        let client = daemon.client().await;
        client.launch(Kernels::load(&client.physical_device(0)).await.plain("nop")).await.unwrap();
    };
    let settled = async || {
        within(TIMEOUT, "the unloads", async || daemon.live("module") == 0).await;
        daemon.anonymous_kib()
    };
    for _ in 0..100 {
        round().await;
    }
    let before = settled().await;
    for _ in 0..rounds {
        round().await;
    }
    let after = settled().await;
    assert!(after < before + 4096, "{before} KiB became {after}");
    // The chip keeps one of its own, and up to 32 for the next clients.
    for kind in ["stream", "context"] {
        within(TIMEOUT, kind, async || daemon.live(kind) <= 33).await;
    }
    daemon.stop().await;
}

#[tokio::test]
async fn rounds_of_load_launch_and_disconnect_leave_nothing_behind() {
    rounds_leave_nothing_behind(200).await;
}

#[tokio::test]
#[ignore = "slow"]
async fn ten_thousand_rounds_leave_nothing_behind() {
    rounds_leave_nothing_behind(10_000).await;
}

pub fn npy(header: &str, data: &[u8]) -> Vec<u8> {
    [b"\x93NUMPY\x01\x00\x76\x00", format!("{header:<117}\n").as_bytes(), data].concat()
}

#[tokio::test]
async fn the_command_line_lists_and_runs_kernels() {
    let daemon = Daemon::start().await;
    std::fs::write(daemon.path("k.o"), npud_sim::kernel_object()).unwrap();
    let listing = daemon.cli(&["kernels", "k.o"]).await;
    assert!(String::from_utf8_lossy(&listing.stdout).contains("add_f32"), "{listing:?}");

    let header = "{'descr': '<f4', 'fortran_order': False, 'shape': (2, 2), }";
    let data = floats(&[1.0, 2.0, 3.0, 4.0]);
    std::fs::write(daemon.path("a.npy"), npy(header, &data)).unwrap();
    let add = async |b| {
        daemon.cli(&["run", "k.o", "add_f32", "out:c.npy:f32:2x2", "a.npy", b, "u64:4"]).await
    };
    assert!(!add("absent.npy").await.status.success() && !daemon.path("c.npy").exists());
    assert!(add("a.npy").await.status.success());
    let saved = npyz::NpyFile::new(std::fs::File::open(daemon.path("c.npy")).unwrap()).unwrap();
    assert_eq!(saved.shape(), [2, 2]);
    assert_eq!(saved.into_vec::<f32>().unwrap(), [2.0, 4.0, 6.0, 8.0]);

    // Saving over a file keeps its mode, and the links to it.
    std::fs::set_permissions(daemon.path("a.npy"), Permissions::from_mode(0o600)).unwrap();
    symlink("a.npy", daemon.path("link.npy")).unwrap();
    daemon.cli(&["run", "k.o", "add_f32", "inout:link.npy", "a.npy", "a.npy", "u64:4"]).await;
    assert_eq!(
        std::fs::read(daemon.path("a.npy")).unwrap(),
        std::fs::read(daemon.path("c.npy")).unwrap()
    );
    assert_eq!(daemon.path("a.npy").metadata().unwrap().permissions().mode() & 0o777, 0o600);
    daemon.stop().await;
}

#[tokio::test]
async fn the_command_line_refuses_a_sidecar_or_a_tiling_file_past_its_limit() {
    let daemon = Daemon::start().await;
    std::fs::write(daemon.path("k.o"), npud_sim::kernel_object()).unwrap();
    std::fs::File::create(daemon.path("large")).unwrap().set_len(5 * MIB).unwrap();
    let sidecar = daemon.error_output(&["kernels", "k.o", "--sidecar", "large"]).await;
    says(&sidecar, &["large: ", "limit of 4194304"]);
    let tiling = daemon.error_output(&["run", "k.o", "nop", "tiling:large"]).await;
    says(&tiling, &["large: ", "limit of 32768"]);
    daemon.stop().await;
}
