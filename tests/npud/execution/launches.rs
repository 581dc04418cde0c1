//! One launch over each of CANN's paths: its arguments, attributes, repeats and faults.

use npud_client::{
    Argument, Buffer, Client, Device, ErrorKind, Launch, LaunchAttributes, Module, TritonLayout,
};

use crate::support::*;

/// Each with whether it carries attributes.
const PATHS: [(&str, bool); 6] = [
    ("aclrtLaunchKernelWithHostArgs", true),
    ("rtKernelLaunch", false),
    ("aclrtLaunchKernelWithConfig", true),
    ("aclrtLaunchKernelV2", true),
    ("aclrtLaunchKernel", false),
    ("rtLaunch", false),
];

/// The kernels that report what they were given, and a buffer for them to do so in.
struct Probe {
    client: Client,
    device: Device,
    module: Module,
    out: Buffer,
}

impl Probe {
    async fn on(daemon: &Daemon) -> Self {
        let client = daemon.client().await;
        let device = client.physical_device(0);
        let module = device.load_module(npud_sim::probe_object(), None).await.unwrap();
        let out = device.allocate(4096).await.unwrap();
        Self { client, device, module, out }
    }

    fn launch(&self, name: &str, blocks: u32) -> Launch {
        Launch::new(&self.module.function(name).unwrap(), blocks)
    }

    async fn output(&self, launch: Launch, size: u64) -> Vec<u8> {
        self.out.fill(0, 4096, 0xEE).await.unwrap();
        self.client.launch(launch).await.unwrap();
        self.out.read(0, size).await.unwrap().to_vec()
    }
}

async fn on_each_path(test: impl AsyncFn(&Daemon, &str, bool)) {
    for (path, carries_attributes) in PATHS {
        // The others' functions fail, so a launch that succeeds took this path.
        let others = PATHS.iter().filter(|(other, _)| *other != path);
        let faults: Vec<_> = others.map(|(other, _)| format!("{other}:1+:fail=507000")).collect();
        let setup = Setup::default().env("NPUD_SIM_FAULTS", faults.join(","));
        let daemon = setup.args(&["--launch-path", path]).start().await;
        test(&daemon, path, carries_attributes).await;
        daemon.stop().await;
    }
}

/// 65 scalars, and the bytes that a C struct of them has.
fn mixed_arguments() -> (Vec<Argument>, Vec<u8>) {
    let (mut arguments, mut bytes) = (Vec::new(), Vec::new());
    for index in 0..65_i8 {
        macro_rules! both {
            ($value:expr) => {
                (Argument::from($value), $value.to_le_bytes().to_vec())
            };
        }
        let (argument, encoded) = match index % 10 {
            0 => both!(index.cast_unsigned() + 128),
            1 => both!(u64::MAX - index as u64),
            2 => both!(-i16::from(index)),
            3 => both!(f32::from(index) / 4.0),
            4 => both!(-index),
            5 => both!(u32::MAX - index as u32),
            6 => both!(u16::MAX - index as u16),
            7 => both!(f64::from(index) / 8.0),
            8 => both!(-i32::from(index)),
            _ => both!(-i64::from(index)),
        };
        arguments.push(argument);
        bytes.resize(bytes.len().next_multiple_of(encoded.len()), 0);
        bytes.extend(encoded);
    }
    (arguments, bytes)
}

#[tokio::test]
async fn every_path_delivers_the_same_65_arguments() {
    on_each_path(async |daemon, path, _| {
        let (probe, (arguments, expected)) = (Probe::on(daemon).await, mixed_arguments());
        for (name, sync) in [("echo_args", None), ("echo_mixed", Some(Argument::sync_address()))] {
            let function = probe.module.function(name).unwrap();
            assert_eq!(function.takes_sync_address(), sync.is_some());
            let lead = 16 + 8 * usize::from(sync.is_some());
            let size = (lead + expected.len()) as u64;
            let launch = Launch::new(&function, 65_535).args(sync).arg(&probe.out).arg(size);
            let seen = probe.output(launch.args(arguments.clone()), size).await;
            assert_same(&seen[lead..], &expected, (path, name));
        }
        for blocks in [0, 65_536] {
            let launch = probe.launch("echo_args", blocks).arg(&probe.out).arg(8_u64);
            let error = probe.client.launch(launch).await.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::InvalidArgument);
            assert!(error.to_string().contains("block_dim"), "{error}");
        }
    })
    .await;
}

#[tokio::test]
async fn every_path_carries_tiling_data_and_a_workspace() {
    on_each_path(async |daemon, path, _| {
        let probe = Probe::on(daemon).await;
        let stream = probe.device.create_stream().await.unwrap();
        // Queued together, so each launch needs a copy of its own.
        for piece in 0..40 {
            let tiling = Argument::tiling(pattern(piece, 100));
            let launch = probe.launch("copy_bytes", 1).arg(probe.out.at(piece * 100));
            stream.launch(launch.arg(tiling).arg(100_u64)).await.unwrap();
        }
        stream.synchronize().await.unwrap();
        let expected: Vec<_> = (0..40).flat_map(|piece| pattern(piece, 100)).collect();
        assert_same(&probe.out.read(0, 4000).await.unwrap(), &expected, path);

        let source = probe.device.allocate(3 * MIB).await.unwrap();
        let into_scratch = probe.launch("copy_bytes", 1).arg(Argument::workspace(3 * MIB));
        probe.client.launch(into_scratch.arg(&source).arg(3 * MIB)).await.unwrap();

        let launch = probe.launch("echo_args", 1).arg(&probe.out).arg(35_u64);
        let launch = launch.arg(Argument::null()).arg(1_u8).arg(Argument::raw(vec![7, 8, 9], 8));
        let seen = probe.output(launch, 35).await;
        assert_eq!(seen[16..], [0, 0, 0, 0, 0, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0, 7, 8, 9], "{path}");
    })
    .await;
}

#[tokio::test]
async fn attributes_are_passed_on_or_refused() {
    on_each_path(async |daemon, path, carries_attributes| {
        let probe = Probe::on(daemon).await;
        let launch =
            probe.launch("echo_attributes", 1).arg(&probe.out).attributes(LaunchAttributes {
                schedule_mode: Some(1),
                timeout_seconds: Some(300),
                ..Default::default()
            });
        if carries_attributes {
            let seen: Vec<u32> = bytemuck::pod_collect_to_vec(&probe.output(launch, 44).await);
            assert_eq!(seen, [2, 1, 1, 0, 0, 0, 7, 300, 0, 0, 0], "{path}");
        } else {
            let outcome = probe.client.launch(launch).await;
            let error = refusal(outcome, ErrorKind::Unimplemented, "LAUNCH_PATH");
            assert!(error.to_string().contains(path), "{error}");
        }
    })
    .await;
}

#[tokio::test]
async fn a_cann_without_the_profiling_attribute_refuses_only_a_launch_that_turns_it_on() {
    let daemon = Setup::default().env("NPUD_SIM_CANN", "8.5").start().await;
    let probe = Probe::on(&daemon).await;
    let launch = |profiling| {
        let attributes = LaunchAttributes { profiling: Some(profiling), ..Default::default() };
        probe.launch("echo_attributes", 1).arg(&probe.out).attributes(attributes)
    };
    assert_eq!(probe.output(launch(false), 4).await, [0; 4]);
    let outcome = probe.client.launch(launch(true)).await;
    let error = refusal(outcome, ErrorKind::Unimplemented, "LAUNCH_PATH");
    assert!(error.to_string().contains("`profiling`"), "{error}");
    daemon.stop().await;
}

#[tokio::test]
async fn akg_and_triton_kernels_get_their_layouts() {
    let daemon = Daemon::start().await;
    let probe = Probe::on(&daemon).await;
    let echo = probe.module.function("echo_args").unwrap();
    let lead = |size: u64| [Argument::from(&probe.out), size.into()];

    let slots = lead(32).into_iter().chain([5_u8.into(), 6_u32.into()]);
    let seen = probe.output(Launch::akg(&echo, 1, slots), 32).await;
    assert_eq!(bytemuck::pod_collect_to_vec::<u8, u64>(&seen)[2..], [5, 6]);

    let dynamic = Launch::akg(&echo, 1, lead(72)).akg_tensor(&probe.out, &[3, 4], &[4, 1]);
    let seen: Vec<u64> = bytemuck::pod_collect_to_vec(&probe.output(dynamic, 72).await);
    assert_eq!(seen[2..], [seen[0], seen[0], 0, 3, 4, 4, 1]);

    let layout = TritonLayout { grid: [2, 3, 4], simt_only: true, ..Default::default() };
    let own = lead(36).into_iter().chain([1_u8.into(), 9_u8.into()]);
    let seen = probe.output(Launch::triton(&echo, layout, own), 36).await;
    assert_eq!(bytemuck::pod_collect_to_vec::<u8, u32>(&seen)[4..], [1, 9, 2, 3, 4]);
    daemon.stop().await;
}

#[tokio::test]
async fn a_launch_repeats_and_the_device_times_each_run() {
    on_each_profile(async |daemon| {
        let client = daemon.client().await;
        let device = client.physical_device(0);
        let (kernels, sums) = (Kernels::load(&device).await, device.allocate(8).await.unwrap());
        sums.write(0, floats(&[0.0, 1.0])).await.unwrap();
        // More than a device queue holds.
        let add = kernels.add().arg(&sums).arg(&sums).arg(sums.at(4)).arg(1_u64);
        client.launch(add.repeat(5000)).await.unwrap();
        assert_eq!(sums.read(0, 4).await.unwrap(), floats(&[5000.0]));

        let times = client.time(kernels.sleep_ms(3).repeat(4)).await.unwrap();
        assert!(times.len() == 4 && times.iter().all(|&time| time >= millis(3)), "{times:?}");
        let hang = || kernels.plain("hang").timeout(millis(30));
        refusal(client.time(hang()).await, ErrorKind::DeadlineExceeded, "KERNEL_TIMEOUT");
        refusal(
            client.launch(hang().repeat(5000)).await,
            ErrorKind::DeadlineExceeded,
            "KERNEL_TIMEOUT",
        );
        let too_many = client.time(kernels.plain("nop").repeat(1001)).await.unwrap_err();
        assert!(too_many.to_string().contains("1000"), "{too_many}");
    })
    .await;
}

#[tokio::test]
async fn a_fault_reaches_its_own_client_alone_who_keeps_its_buffers() {
    on_each_path(async |daemon, path, _| {
        let (culprit, bystander) = (Probe::on(daemon).await, Probe::on(daemon).await);
        let (own, other) =
            (Kernels::load(&culprit.device).await, Kernels::load(&bystander.device).await);
        culprit.out.write(0, pattern(1, 64)).await.unwrap();
        let stream = culprit.device.create_stream().await.unwrap();
        let busy = bystander.device.create_stream().await.unwrap();
        busy.launch(other.sleep_ms(30)).await.unwrap();
        busy.write(&bystander.out, pattern(2, 64)).await.unwrap();

        stream.launch(own.plain("fault")).await.unwrap();
        let error = stream.failure().await;
        assert!(error.to_string().contains("507015"), "{path}: {error}");
        assert_eq!(stream.acknowledge().unwrap().reason(), error.reason());
        stream.launch(own.plain("nop")).await.unwrap();
        assert_eq!(stream.read(&culprit.out, 64).await.unwrap().await.unwrap(), pattern(1, 64));
        assert_eq!(busy.read(&bystander.out, 64).await.unwrap().await.unwrap(), pattern(2, 64));
    })
    .await;
}

/// Each expected value is what the vendor's runtime did with such an object.
#[tokio::test]
async fn a_function_has_the_name_and_the_sync_address_that_cann_gives_it() {
    let record = |kind: u8, value: u8| vec![kind, 0, 4, 0, value, 0, 0, 0];
    let vector_alone =
        ([record(1, 4), record(2, 1)].concat(), [record(1, 3), record(2, 0)].concat());
    let synced_at_load =
        vec![(b"meta.zz".to_vec(), b"meta\0zz".to_vec()), (record(1, 1), record(4, 2))];
    let cases = [
        (&["echo_mix_aic_mixed", "echo_mix_aiv_mixed"][..], vec![], "echo_mixed", true),
        (&["echo_mixed_mix_aic", "g_sysFftsAddr"], vec![], "echo_mixed", true),
        (&["echo_args_mix_aiv"], vec![vector_alone], "echo_args", false),
        (&["echo_args_mix_aic", "zz"], synced_at_load, "echo_args", false),
    ];
    let path = ["--launch-path", "aclrtLaunchKernelWithConfig"];
    let daemon = Setup::default().args(&path).start().await;
    let probe = Probe::on(&daemon).await;
    for (symbols, changes, name, takes_sync_address) in cases {
        let mut object = npud_sim::kernel_object_naming(symbols);
        for (old, new) in changes {
            let at = object.windows(old.len()).position(|bytes| bytes == old).unwrap();
            object[at..][..new.len()].copy_from_slice(&new);
        }
        let module = probe.device.load_module(object, None).await.unwrap();
        let function = module.function(name).unwrap();
        assert_eq!(function.takes_sync_address(), takes_sync_address, "{symbols:?}");
        let size = 24 + 8 * u64::from(takes_sync_address);
        let launch =
            Launch::new(&function, 1).args(takes_sync_address.then(Argument::sync_address));
        let seen = probe.output(launch.arg(&probe.out).arg(size).arg(77_u64), size).await;
        assert!(seen.ends_with(&77_u64.to_le_bytes()), "{symbols:?}");
    }
    drop(probe);
    daemon.stop().await;
}
