//! Compute groups: the parts into which a 310P's cores can be divided.

use crate::error::report_release;
use crate::{Context, Error, Result};

#[derive(Clone, Copy, Debug)]
pub struct ComputeGroup {
    pub id: u32,
    pub ai_cores: u32,
    pub vector_cores: u32,
    pub ai_cpus: u32,
    pub sdma_engines: u32,
    pub active_streams: u32,
}

impl Context {
    /// This uses CANN's accessor functions, because their structure grew after CANN 8.1.
    pub fn compute_groups(&self) -> Result<Vec<ComputeGroup>> {
        let (acl, mut count) = (self.enter()?, 0);
        // SAFETY: the output is a live local.
        unsafe { call!(acl, aclrtGetGroupCount(&mut count)) }?;
        if count == 0 {
            return Ok(Vec::new());
        }
        let create = function!(acl, aclrtCreateGroupInfo)?;
        // SAFETY: it takes no arguments.
        let info = unsafe { create() };
        if info.is_null() {
            return Err(Error::Unusable("aclrtCreateGroupInfo gave nothing"));
        }
        let describe = |index| {
            let read = |attribute| {
                let (mut value, mut written) = (0_u32, 0);
                // SAFETY: `info` is live, and `value` has the stated 4 bytes.
                unsafe {
                    call!(
                        acl,
                        aclrtGetGroupInfoDetail(
                            info,
                            index,
                            attribute,
                            (&raw mut value).cast(),
                            4,
                            &mut written
                        )
                    )
                }?;
                Ok(value)
            };
            let (ai_cores, vector_cores, ai_cpus) = (read(0)?, read(1)?, read(2)?);
            Ok(ComputeGroup {
                ai_cores,
                vector_cores,
                ai_cpus,
                sdma_engines: read(3)?,
                active_streams: read(4)?,
                id: read(5)?,
            })
        };
        // SAFETY: `info` is live until it is destroyed, once.
        unsafe {
            let groups = call!(acl, aclrtGetAllGroupInfo(info))
                .and_then(|()| (0..count.cast_signed()).map(describe).collect());
            report_release(call!(acl, aclrtDestroyGroupInfo(info)));
            groups
        }
    }

    /// The selection applies to the whole chip, until this process closes the chip.
    pub fn select_compute_group(&self, id: u32) -> Result<()> {
        let acl = self.enter()?;
        // SAFETY: no pointers.
        unsafe { call!(acl, aclrtSetGroup(id.cast_signed())) }
    }
}
