//! Notifies, and words of device memory that streams write and wait for.

use npud_shim::{Handle, ensure};

use crate::ffi::{ACL, Out, nonzero, output};

exports!(
    fn aclrtCreateNotify(sim: &Sim, notify: Out<'_, Handle>, flags: u64) -> Result {
        output(notify, ACL, || sim.create_notify(flags))
    }

    fn aclrtDestroyNotify(sim: &Sim, notify: Handle) -> Result {
        sim.notifies.remove(nonzero(notify, ACL)?).map(drop)
    }

    fn aclrtRecordNotify(sim: &Sim, notify: Handle, stream: Handle) -> Result {
        sim.record_notify(nonzero(notify, ACL)?, stream)
    }

    fn aclrtWaitAndResetNotify(sim: &Sim, notify: Handle, stream: Handle, seconds: u32) -> Result {
        sim.wait_for_notify(nonzero(notify, ACL)?, stream, seconds)
    }

    fn aclrtValueWrite(
        sim: &Sim,
        address: usize,
        value: u64,
        flags: u32,
        stream: Handle,
    ) -> Result {
        nonzero(address, ACL)?;
        ensure!(flags == 0, RT_PARAM_INVALID, "the flags are reserved");
        sim.write_value(address, value, stream)
    }

    fn aclrtValueWait(sim: &Sim, address: usize, value: u64, kind: u32, stream: Handle) -> Result {
        sim.wait_for_value(nonzero(address, ACL)?, value, kind, stream)
    }
);
