//! The launch paths: what each delivers, adds and refuses.

use std::ffi::CStr;
use std::ptr::{self, null_mut};

use npud_sim::{inspect, kernel_object_naming, probe_object};
use object::{Object, ObjectSection};

use crate::support::abi::*;
use crate::support::harness::{alone, host_dir, on_new_thread, violating};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Path {
    Device,
    DeviceV2,
    Handle,
    HostArgs,
    Stub,
    Call,
}

const PATHS: [Path; 6] =
    [Path::Device, Path::DeviceV2, Path::Handle, Path::HostArgs, Path::Stub, Path::Call];

fn bytes(words: &[usize]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

fn upload(bytes: &[u8]) -> Ptr {
    let memory = malloc(bytes.len());
    ok(write(memory, bytes));
    memory
}

fn append(args: Ptr, value: &[u8]) -> Result<Ptr, i32> {
    attempt(|out| aclrtKernelArgsAppend(args, address(value), value.len(), out))
}

fn handle(function: Ptr, parameters: &[&[u8]]) -> Ptr {
    let args = get(|out| aclrtKernelArgsInit(function, out));
    for parameter in parameters {
        append(args, parameter).unwrap();
    }
    args
}

/// Registers the function as its own stub, once.
fn stub(kernels: Kernels, name: &CStr) -> Ptr {
    let stub = kernels.function(name);
    let code = rtFunctionRegister(kernels.0, stub, name.as_ptr(), name.as_ptr(), 0);
    assert!(matches!(code, 0 | 507028));
    stub
}

impl Path {
    fn launch(self, function: Ptr, blocks: u32, args: &[u8], config: Ptr, stream: Ptr) -> i32 {
        let (host, len) = (address(args), args.len());
        let short = len.try_into().unwrap();
        match self {
            Self::Device => aclrtLaunchKernel(function, blocks, upload(args), len, stream),
            Self::DeviceV2 => {
                aclrtLaunchKernelV2(function, blocks, upload(args), len, config, stream)
            }
            Self::Handle => {
                let args = handle(function, &[args]);
                ok(aclrtKernelArgsFinalize(args));
                aclrtLaunchKernelWithConfig(function, blocks, stream, config, args, 0)
            }
            Self::HostArgs => {
                aclrtLaunchKernelWithHostArgs(function, blocks, stream, config, host, len, 0, 0)
            }
            Self::Stub => rtKernelLaunch(function, blocks, host, short, 0, stream),
            Self::Call => {
                ok(rtConfigureCall(blocks, 0, stream));
                ok(rtSetupArgument(host + 4, short - 4, 4));
                ok(rtSetupArgument(host, 4, 0));
                rtLaunch(function)
            }
        }
    }

    /// Gives the outcome of the kernel itself.
    fn run(self, function: Ptr, args: &[u8]) -> i32 {
        ok(self.launch(function, 1, args, 0, 0));
        aclrtSynchronizeStream(0)
    }
}

#[test]
fn every_path_delivers_the_same_bytes_and_only_the_handle_adds_any() {
    alone(&[], || {
        ok(aclrtSetDevice(0));
        let kernels = Kernels(load(&probe_object()).unwrap());
        let (plain, mixed) = (stub(kernels, c"echo_args"), stub(kernels, c"echo_mixed"));
        let sync = get(|out| rtGetC2cCtrlAddr(out, &mut 0));
        assert_eq!(sync, get(|out| aclrtGetHardwareSyncAddr(out)));
        for path in PATHS {
            let (out, adds) = (malloc(64), path == Path::Handle);
            let args = [bytes(&[out, 19]), vec![1, 2, 3]].concat();
            ok(path.run(plain, &args));
            assert_eq!(read(out, 19).unwrap(), args, "{path:?}");

            let args = bytes(&[sync, out, 24]);
            ok(path.run(mixed, &args[if adds { 8 } else { 0 }..]));
            assert_eq!(read(out, 24).unwrap(), args, "{path:?}");
            assert_eq!(path.run(mixed, &bytes(&[sync + 8, out, 24])), 507015);

            assert_eq!(path.run(plain, &bytes(&[out, 24])), if adds { 0 } else { 507015 });
            assert_eq!(path.run(plain, &bytes(&[out, 25])), 507015);
        }
    });
}

#[test]
fn metadata_decides_whether_the_sync_address_is_inserted() {
    let with = |symbol: &str, meta_of: &str, record: [u8; 8]| {
        let mut object = kernel_object_naming(&[symbol, "x"]);
        let file = object::File::parse(&*object).unwrap();
        let section = file.section_by_name(&format!(".ascend.meta.{meta_of}")).unwrap();
        let at = usize::try_from(section.file_range().unwrap().0).unwrap();
        object[at..at + 8].copy_from_slice(&record);
        // The section of `x` becomes the object's own.
        let name = object.windows(14).position(|name| name == b".ascend.meta.x").unwrap();
        object[name + 12] = 0;
        Kernels(load(&object).unwrap())
    };
    alone(&[], || {
        ok(aclrtSetDevice(0));
        let out = malloc(8);
        let flagged = with("echo_mixed", "echo_mixed", [2, 0, 4, 0, 1, 0, 0, 0]);
        ok(Path::Handle.run(flagged.function(c"echo_mixed"), &bytes(&[out, 8])));
        let patched = with("echo_args_mix_aic", "x", [4, 0, 4, 0, 2, 0, 0, 0]);
        ok(Path::Handle.run(patched.function(c"echo_args"), &bytes(&[out, 8])));
        assert_eq!(read(out, 8).unwrap(), bytes(&[out]));
    });
}

#[test]
fn a_950_has_no_sync_address_and_inserts_none() {
    alone(&[("NPUD_SIM_SOC", "950")], || {
        ok(aclrtSetDevice(0));
        assert_eq!(rtGetC2cCtrlAddr(&mut 0, &mut 0), 207000);
        assert_eq!(aclrtGetHardwareSyncAddr(&mut 0), 207000);
        let kernels = Kernels(load(&kernel_object_naming(&["echo_args_mix_aic"])).unwrap());
        ok(Path::Handle.run(kernels.function(c"echo_args"), &bytes(&[malloc(8), 8])));
    });
}

#[test]
fn every_path_checks_blocks_and_context() {
    violating(&["block-count"; 4], &[], || {
        let nop = stub(Kernels::on_device_0(), c"nop");
        let stream = new_stream();
        let codes = |blocks| PATHS.map(|path| path.launch(nop, blocks, &[0; 8], 0, stream));
        assert_eq!(codes(0), [107000, 107000, 100000, 107000, 107000, 107000]);
        assert_eq!(codes(65_535), [0; 6]);
        assert_eq!(codes(65_536), [0, 0, 0, 0, 107000, 107000]);
        new_context(0);
        assert_eq!(codes(1), [107003; 6]);
        assert_eq!(aclrtLaunchKernel(0, 1, malloc(8), 8, 0), 100000);
        assert_eq!(aclrtLaunchKernel(nop, 1, 0, 8, 0), 100000);
        assert_eq!(aclrtLaunchKernel(nop, 1, malloc(8), 0, 0), 107000);
    });
}

#[test]
fn every_path_takes_an_injected_fault() {
    alone(&[], || {
        let nop = stub(Kernels::on_device_0(), c"nop");
        let names = [
            "aclrtLaunchKernel",
            "aclrtLaunchKernelV2",
            "aclrtLaunchKernelWithConfig",
            "aclrtLaunchKernelWithHostArgs",
            "rtKernelLaunch",
            "rtLaunch",
        ];
        for (path, name) in PATHS.into_iter().zip(names) {
            inspect::inject(&host_dir(), std::process::id(), &format!("{name}:1:fault")).unwrap();
            assert_eq!([path.run(nop, &[0; 8]), path.run(nop, &[0; 8])], [507015, 0]);
        }
    });
}

#[test]
fn device_arguments_are_read_when_the_kernel_runs() {
    alone(&[], || {
        let kernels = Kernels::on_device_0();
        let (echo, out, args) = (kernels.function(c"echo_args"), malloc(16), malloc(16));
        let (host, staged) = (bytes(&[out, 16]), pinned(16));
        ok(write(staged, &host));
        ok(kernels.launch(c"sleep_us", &[20_000], 0));
        ok(copy_async(args, staged, 16, 0));
        ok(aclrtLaunchKernel(echo, 1, args, 16, 0));
        ok(aclrtSynchronizeStream(0));
        assert_eq!(read(out, 16).unwrap(), host);
        for pointer in [address(&host), staged] {
            ok(aclrtLaunchKernel(echo, 1, pointer, 16, 0));
            assert_eq!(aclrtSynchronizeStream(0), 507015);
        }
    });
}

#[test]
fn freeing_under_a_launch_is_seen_on_every_path() {
    violating(&["free-in-use"; 8], &[], || {
        let kernels = Kernels::on_device_0();
        let (nop, stream) = (stub(kernels, c"nop"), kernels.hung_stream());
        let [stale, fresh] = [8; 2].map(malloc);
        for (path, used) in PATHS.map(|path| (path, pages(4096))) {
            ok(path.launch(nop, 1, &bytes(&[used]), 0, stream));
            ok(aclrtFree(used));
        }
        // The upload that is queued ahead counts, not what it will overwrite.
        let (args, staged) = (upload(&bytes(&[stale])), upload(&bytes(&[fresh])));
        ok(copy_async(args, staged, 8, stream));
        ok(aclrtLaunchKernel(nop, 1, args, 8, stream));
        ok(aclrtFree(stale));
        assert_eq!(inspect::violations(&host_dir()).unwrap().len(), 6);
        ok(aclrtFree(fresh));
        ok(aclrtFree(args));
    });
}

#[test]
fn a_handle_pads_each_parameter_and_has_limits() {
    alone(&[], || {
        let (echo, out) = (Kernels::on_device_0().function(c"echo_args"), malloc(32));
        let args = handle(echo, &[&bytes(&[out, 26]), &[1], &[2, 3]]);
        let launch = |reserved| aclrtLaunchKernelWithConfig(echo, 1, 0, 0, args, reserved);
        assert_eq!(launch(0), 107000);
        ok(aclrtKernelArgsFinalize(args));
        assert_eq!((append(args, &[1]), launch(1)), (Err(207000), 100000));
        ok(launch(0));
        ok(aclrtSynchronizeStream(0));
        assert_eq!(
            read(out + 16, 10).unwrap(),
            [1, 0xA5, 0xA5, 0xA5, 0xA5, 0xA5, 0xA5, 0xA5, 2, 3]
        );

        assert_eq!(handle(echo, &[&[0][..]; 128]), args);
        assert_eq!((append(args, &[1]), append(args, &[])), (Err(107000), Err(100000)));
        assert_eq!(append(handle(echo, &[]), &[0; 65_537]), Err(107000));
        assert_eq!(aclrtKernelArgsFinalize(handle(echo, &[&[0; 65_529]])), 107000);
        ok(aclrtKernelArgsFinalize(handle(echo, &[&[0; 65_528]])));
        assert_ne!(on_new_thread(|| handle(echo, &[])), args);
    });
}

#[test]
fn a_twin_reads_placeholder_data_through_its_address() {
    violating(&["placeholder-overrun"], &[], || {
        let (copy, out) = (Kernels::on_device_0().function(c"copy_bytes"), malloc(16));
        let launch = |len, placeholder: [u32; 2]| {
            let args = [out, 0, len, 77];
            aclrtLaunchKernelWithHostArgs(
                copy,
                1,
                0,
                0,
                address(&args),
                32,
                address(&placeholder),
                1,
            )
        };
        ok(launch(8, [8, 24]));
        ok(aclrtSynchronizeStream(0));
        assert_eq!(read(out, 8).unwrap(), bytes(&[77]));
        ok(launch(9, [8, 24]));
        assert_eq!(aclrtSynchronizeStream(0), 507015);
        assert_eq!([[32, 24], [8, 32], [28, 0]].map(|at| launch(0, at)), [107000, 107000, 0]);

        let args = handle(copy, &[]);
        let buffer = |of| attempt(|out| aclrtKernelArgsGetPlaceHolderBuffer(args, of, 3, out));
        let plain = append(args, &bytes(&[out])).unwrap();
        let placeholder = get(|out| aclrtKernelArgsAppendPlaceHolder(args, out));
        append(args, &bytes(&[3])).unwrap();
        assert_eq!(buffer(plain), Err(107000));
        ok(write(buffer(placeholder).unwrap(), b"abc"));
        assert_eq!(append(args, &[1]), Err(207000));
        ok(aclrtKernelArgsFinalize(args));
        assert_eq!(buffer(placeholder), Err(207000));
        ok(aclrtLaunchKernelWithConfig(copy, 1, 0, 0, args, 0));
        ok(aclrtSynchronizeStream(0));
        assert_eq!(read(out, 3).unwrap(), b"abc");
    });
}

#[test]
fn a_configured_call_belongs_to_its_thread_and_is_used_once() {
    alone(&[], || {
        let nop = stub(Kernels::on_device_0(), c"nop");
        let value = [0_u8; 8];
        let set = |offset| rtSetupArgument(address(&value), 8, offset);
        ok(rtConfigureCall(1, 0, 0));
        assert_eq!([set(2616), set(2617), rtSetupArgument(0, 8, 0)], [0, 107000, 107000]);
        assert_eq!(on_new_thread(|| rtLaunch(nop)), 107000);
        assert_eq!([rtLaunch(nop), rtLaunch(nop)], [0, 107000]);
        assert_eq!(rtGetC2cCtrlAddr(null_mut(), &mut 0), 107000);
    });
}

fn with_attributes(path: Path, function: Ptr, out: Ptr, attributes: &[[u32; 5]]) -> i32 {
    let config = LaunchConfig(attributes.as_ptr(), attributes.len());
    path.launch(function, 1, &bytes(&[out]), ptr::from_ref(&config).expose_provenance(), 0)
}

#[test]
fn attributes_are_checked_and_reach_the_twin() {
    alone(&[], || {
        let echo = Kernels::on_device_0().function(c"echo_attributes");
        let entry = |id, value| [id, value, 0, 0, 0];
        for path in [Path::DeviceV2, Path::Handle, Path::HostArgs] {
            let out = malloc(44);
            let launch = |attributes: &[_]| with_attributes(path, echo, out, attributes);
            ok(launch(&[entry(1, 1), entry(8, 500)]));
            ok(aclrtSynchronizeStream(0));
            let expected = [2, 1, 1, 0, 0, 0, 8, 500, 0, 0, 0].map(u32::to_le_bytes);
            assert_eq!(read(out, 44).unwrap(), expected.as_flattened());
            for (id, value) in [(0, 0), (10, 0), (1, 2), (5, 2), (6, 2), (9, 2)] {
                assert_eq!(launch(&[entry(id, value)]), 107000);
            }
            assert_eq!(launch(&[entry(7, 1), entry(8, 1)]), 107000);
        }
    });
}

#[test]
fn a_mixed_kernel_on_a_310p_needs_two_attributes() {
    alone(&[("NPUD_SIM_SOC", "310P")], || {
        ok(aclrtSetDevice(0));
        let nop = Kernels(load(&kernel_object_naming(&["nop_mix_aic"])).unwrap()).function(c"nop");
        let both = [[3, 0, 0, 0, 0], [4, 0, 0, 0, 0]];
        let codes = [0, 1, 2].map(|count| with_attributes(Path::HostArgs, nop, 0, &both[..count]));
        assert_eq!(codes, [107000, 107000, 0]);
    });
}
