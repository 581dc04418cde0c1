//! Kernel objects, and the conversion of Python's `Launch`.

use std::time::Duration;

use npud_client::{Argument, LaunchAttributes, TritonLayout};
use pyo3::prelude::*;

use crate::convert::command::Place;
use crate::convert::names::Seconds;
use crate::error::{Failure, Result};
use crate::runtime::call::Call;
use crate::runtime::session::Slot;

#[pyclass(frozen, module = "npud._native")]
pub struct Module(pub Slot<npud_client::Module>);

#[derive(FromPyObject)]
enum Key {
    Name(String),
    Entry(u64),
}

#[pyclass(frozen, module = "npud._native")]
pub struct Function {
    pub slot: Slot<npud_client::Function>,
    #[pyo3(get)]
    takes_sync_address: bool,
}

#[pymethods]
impl Module {
    fn function_names(&self) -> Result<Vec<String>> {
        Ok(self.0.get()?.function_names().map(str::to_owned).collect())
    }

    fn function(&self, key: Key) -> Result<Function> {
        let function = match key {
            Key::Name(name) => self.0.get()?.function(&name),
            Key::Entry(entry) => self.0.get()?.function_by_entry(entry),
        }?;
        Ok(Function {
            takes_sync_address: function.takes_sync_address(),
            slot: self.0.session()?.slot("module", function),
        })
    }

    fn close(&self) -> Call {
        self.0.discard()
    }
}

#[pymethods]
impl Function {
    fn close(&self) {
        self.slot.take();
    }
}

pub struct Tagged(pub Argument);

impl FromPyObject<'_, '_> for Tagged {
    type Error = PyErr;

    fn extract(value: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let (kind, value): (String, Bound<'_, PyAny>) = value.extract()?;
        Ok(Self(match &*kind {
            "address" => value.extract::<Place>()?.address().into(),
            "marked" => {
                let (Self(argument), parameter) = value.extract()?;
                argument.marked(parameter)
            }
            "null" => Argument::null(),
            "sync" => Argument::sync_address(),
            "tiling" => Argument::tiling(value.extract::<Vec<u8>>()?),
            "workspace" => Argument::workspace(value.extract()?),
            "raw" => {
                let (data, alignment): (Vec<u8>, u32) = value.extract()?;
                Argument::raw(data, alignment)
            }
            _ => return Err(Failure::invalid(format_args!("{kind:?} is no argument")).into()),
        }))
    }
}

#[derive(FromPyObject)]
struct Attributes {
    schedule_mode: Option<u32>,
    dynamic_ubuf_bytes: Option<u32>,
    engine_type: Option<u32>,
    block_dim_offset: Option<u32>,
    block_task_prefetch: Option<bool>,
    data_dump: Option<bool>,
    timeout_seconds: Option<u32>,
    timeout_microseconds: Option<u64>,
    profiling: Option<bool>,
}

impl From<Attributes> for LaunchAttributes {
    fn from(given: Attributes) -> Self {
        Self {
            schedule_mode: given.schedule_mode,
            dynamic_ubuf_bytes: given.dynamic_ubuf_bytes,
            engine_type: given.engine_type,
            block_dim_offset: given.block_dim_offset,
            block_task_prefetch: given.block_task_prefetch,
            data_dump: given.data_dump,
            timeout_seconds: given.timeout_seconds,
            timeout_microseconds: given.timeout_microseconds,
            profiling: given.profiling,
        }
    }
}

type Fields<'py> = (
    Bound<'py, Function>,
    String,
    Bound<'py, PyAny>,
    Vec<Tagged>,
    Option<Seconds>,
    u32,
    Option<Attributes>,
);

pub struct Launch(pub npud_client::Launch);

impl FromPyObject<'_, '_> for Launch {
    type Error = PyErr;

    fn extract(value: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let (function, layout, blocks, arguments, timeout, repeat, attributes): Fields<'_> =
            value.extract()?;
        let function = function.get().slot.get()?;
        let arguments = arguments.into_iter().map(|argument| argument.0);
        let mut launch = match &*layout {
            "akg" => npud_client::Launch::akg(&function, blocks.extract()?, arguments),
            "triton" => {
                let (grid, sync_address, locks, workspace_bytes, simt_only) = blocks.extract()?;
                let locks: Option<Place> = locks;
                let locks = locks.as_ref().map(Place::address);
                let layout = TritonLayout { grid, sync_address, locks, workspace_bytes, simt_only };
                npud_client::Launch::triton(&function, layout, arguments)
            }
            "packed" => npud_client::Launch::new(&function, blocks.extract()?).args(arguments),
            _ => return Err(Failure::invalid(format_args!("{layout:?} is no layout")).into()),
        };
        if repeat == 0 {
            return Err(Failure::invalid("a launch's repeat must be 1 or more").into());
        }
        if let Some(Seconds(timeout)) = timeout {
            launch = launch.timeout(timeout);
        }
        if let Some(attributes) = attributes {
            launch = launch.attributes(attributes.into());
        }
        Ok(Self(launch.repeat(repeat)))
    }
}

pub fn in_seconds(durations: Vec<Duration>) -> Vec<f64> {
    durations.iter().map(Duration::as_secs_f64).collect()
}
