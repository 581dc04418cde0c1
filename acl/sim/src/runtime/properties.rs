//! What a program can ask about a chip and about CANN.

use npud_shim::{Result, ensure, failure};

use crate::Soc;
use crate::sim::Sim;

const SYSTEM: i32 = 0;
const SDID: i32 = 26;
const SERVER_ID: i32 = 27;
const SUPER_POD_ID: i32 = 29;

/// The names of `aclCANNPackageName`, in its order.
pub(crate) const PACKAGES: [&str; 8] =
    ["cann", "runtime", "compiler", "hccl", "toolkit", "opp", "opp_kernel", "driver"];

/// `aclCannAttr`: infinities and NaNs, bfloat16, and compiling at run time.
pub(crate) static CANN_ATTRIBUTES: [i32; 3] = [0, 1, 2];

impl Sim {
    /// The major, minor and release parts of a package's version.
    pub fn package_version(&self, package: &str) -> Result<[&'static str; 3]> {
        let known = PACKAGES.contains(&package.replace('-', "_").as_str());
        ensure!(known, INVALID_FILE, "the simulator has no package {package:?}");
        let cann = self.machine.cann;
        Ok(if package == "driver" { cann.driver_version() } else { cann.version() })
    }

    pub fn cann_attribute(&self, attribute: i32) -> Result<bool> {
        ensure!(CANN_ATTRIBUTES.contains(&attribute), INVALID_PARAM, "no attribute {attribute}");
        // The simulator has no compiler.
        Ok(attribute != 2 && self.machine.soc != Soc::Ascend310P)
    }

    /// A value of `aclrtDevAttr`.
    pub fn device_attribute(&self, visible_id: u32, attribute: u32) -> Result<i64> {
        let chip = self.devices.physical_id(visible_id)?;
        self.devices.check_present(chip)?;
        let soc = self.machine.soc;
        let value = match attribute {
            1 => soc.ai_cpus(),
            101 | 102 => soc.cube_cores(),
            201 => soc.vector_cores(),
            301 => return Ok((self.machine.memory as u64).cast_signed()),
            302 => soc.l2_bytes(),
            403 => self.device_info(visible_id, SYSTEM, SDID)?,
            404 => self.device_info(visible_id, SYSTEM, SERVER_ID)?,
            405 => self.device_info(visible_id, SYSTEM, SUPER_POD_ID)?,
            // A simulated chip is never a virtual NPU.
            501 => 0,
            601 => soc.architecture(),
            _ => return Err(failure!(RT_PARAM_INVALID, "attribute {attribute} is not simulated")),
        };
        Ok(value.into())
    }

    pub fn device_info(&self, visible_id: u32, module: i32, info: i32) -> Result<u32> {
        const AI_CORE: i32 = 4;
        const VECTOR_CORE: i32 = 7;
        const CORE_COUNT: i32 = 3;

        let chip = self.devices.physical_id(visible_id)?;
        self.devices.check_present(chip)?;
        let machine = &self.machine;
        match (module, info) {
            (SYSTEM, SDID) => Ok(machine.sdid(chip)),
            (SYSTEM, SERVER_ID) if machine.pod_dir.is_some() => Ok(machine.server()),
            (SYSTEM, SERVER_ID) => Ok(machine.soc.no_server_id()),
            (SYSTEM, SUPER_POD_ID) => Ok(self.host.pod_id()),
            (AI_CORE, CORE_COUNT) => Ok(machine.soc.cube_cores()),
            (VECTOR_CORE, CORE_COUNT) => Ok(machine.soc.vector_cores()),
            _ => Err(failure!(
                RT_PARAM_INVALID,
                "information {info} of module {module} is not simulated"
            )),
        }
    }
}
