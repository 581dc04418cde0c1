//! Kernel objects and their twins.

use object::{Object, ObjectSection};

use crate::support::abi::*;
use crate::support::harness::alone;

#[test]
fn the_object_has_the_real_format() {
    let bytes = npud_sim::kernel_object();
    assert_eq!(bytes[18..20], 0x1029_u16.to_le_bytes());
    let file = object::File::parse(&*bytes).unwrap();
    for name in ["add_f32", "nop", "sleep_us", "fault", "hang"] {
        assert!(file.symbol_by_name(name).is_some(), "{name}");
        let meta = file.section_by_name(&format!(".ascend.meta.{name}"));
        assert_eq!(meta.unwrap().data().unwrap(), [1, 0, 4, 0, 1, 0, 0, 0]);
    }
}

#[test]
fn add_f32_adds() {
    alone(&[], || {
        const COUNT: u16 = 50_001;
        let kernels = Kernels::on_device_0();
        let scaled = |by: f32| -> Vec<u8> {
            (0..COUNT).flat_map(|i| (f32::from(i) * by).to_le_bytes()).collect()
        };
        let len = usize::from(COUNT) * 4;
        let [out, a, b] = [len; 3].map(malloc);
        ok(write(a, &scaled(1.0)));
        ok(write(b, &scaled(0.5)));
        ok(kernels.launch(c"add_f32", &[out, a, b, COUNT.into()], 0));
        ok(aclrtSynchronizeStream(0));
        assert!(read(out, len).unwrap() == scaled(1.5));
    });
}

#[test]
fn bad_addresses_and_short_arguments_are_device_faults() {
    alone(&[], || {
        let kernels = Kernels::on_device_0();
        let (good, host) = (malloc(64), pinned(64));
        let launches: [&[usize]; 5] = [
            &[good, good, good, 17],
            &[good, good, good, usize::MAX],
            &[good, 0x1000, good, 1],
            &[host, good, good, 1],
            &[good, good, good],
        ];
        for args in launches {
            ok(kernels.launch(c"add_f32", args, 0));
            assert_eq!(aclrtSynchronizeStream(0), 507015, "{args:x?}");
            assert!(message().unwrap().contains("add_f32"));
        }
    });
}

#[test]
fn a_launch_with_no_twin_fails_and_says_so() {
    alone(&[], || {
        ok(aclrtSetDevice(0));
        let object = npud_sim::kernel_object_naming(&["Conv_1_mix_aic", "Conv_1_mix_aiv"]);
        assert_eq!(Kernels(load(&object).unwrap()).launch(c"Conv_1", &[0], 0), 207000);
        assert!(message().unwrap().contains("\"Conv_1\" has no host twin"));
    });
}

#[test]
fn a_module_serves_the_device_that_loaded_it() {
    alone(&[], || {
        let kernels = Kernels::on_device_0();
        ok(aclrtSetDevice(1));
        assert_eq!(kernels.launch(c"nop", &[0], 0), 107000);
    });
}
