//! A launch that has been converted once, so that a stream can queue it again in one short call.

use futures_util::FutureExt;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple};

use crate::objects::buffer::Buffer;
use crate::objects::launch::{Function, Launch};
use crate::objects::team::Team;
use crate::runtime::session::Slot;

#[pyclass(frozen, module = "npud._native")]
pub struct Prepared {
    launch: Slot<npud_client::Launch>,
    /// The objects that the launch was made from. Its list of arguments may have changed since.
    arguments: Vec<Py<PyAny>>,
}

#[pymethods]
impl Prepared {
    /// `bases` are the buffers and the teams that the launch points into. Closing any of them, or the
    /// function, also drops the converted launch.
    #[new]
    fn new(
        launch: Launch,
        arguments: Vec<Py<PyAny>>,
        function: &Function,
        bases: Vec<Bound<'_, PyAny>>,
    ) -> PyResult<Self> {
        let launch = function.slot.session()?.slot("launch", launch.0);
        function.slot.add_dependent(&launch)?;
        for base in bases {
            match base.cast::<Buffer>() {
                Ok(buffer) => buffer.get().slot.add_dependent(&launch)?,
                Err(_) => base.cast::<Team>()?.get().slot.add_dependent(&launch)?,
            }
        }
        Ok(Self { launch, arguments })
    }
}

impl Prepared {
    fn was_made_from(&self, arguments: &Bound<'_, PyAny>) -> bool {
        let own = self.arguments.iter().map(Py::as_ptr);
        match (arguments.cast::<PyList>(), arguments.cast::<PyTuple>()) {
            (Ok(list), _) => list.iter().map(|it| it.as_ptr()).eq(own),
            (_, Ok(tuple)) => tuple.iter_borrowed().map(|it| it.as_ptr()).eq(own),
            _ => false,
        }
    }
}

/// Queues Python's `launch` without waiting. Returns whether it was queued, or `None` if it has no
/// valid [`Prepared`].
pub fn launch_now(
    stream: &Slot<npud_client::Stream>,
    launch: &Bound<'_, PyAny>,
) -> PyResult<Option<bool>> {
    let py = launch.py();
    let prepared = launch.getattr(intern!(py, "_prepared"))?;
    let Ok(prepared) = prepared.cast::<Prepared>().map(Bound::get) else { return Ok(None) };
    let is_current = prepared.was_made_from(&launch.getattr(intern!(py, "arguments"))?);
    let (Ok(launch), true) = (prepared.launch.get(), is_current) else { return Ok(None) };
    let queued = stream.get()?.launch(launch).now_or_never();
    Ok(Some(queued.transpose().map_err(crate::error::Failure::from)?.is_some()))
}
