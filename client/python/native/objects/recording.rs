//! Recordings, and the conversion of their steps.

use npud_client::{Argument, Recorder};
use pyo3::prelude::*;

use crate::convert::command::{self, Condition, Place, Signal, Transfer};
use crate::convert::names::Seconds;
use crate::error::{Failure, Result};
use crate::objects::launch::{Launch, Tagged};
use crate::runtime::call::Call;
use crate::runtime::session::Slot;

#[pyclass(frozen, module = "npud._native")]
pub struct Recording(pub Slot<npud_client::Recording>);

#[pymethods]
impl Recording {
    fn close(&self) -> Call {
        self.0.discard()
    }
}

impl Recording {
    pub fn with_values(
        &self,
        values: Vec<Tagged>,
    ) -> Result<(npud_client::Recording, impl Iterator<Item = Argument> + Send + use<>)> {
        Ok((self.0.get()?, values.into_iter().map(|value| value.0)))
    }
}

/// Each step is its kind, and a tuple of its fields.
pub fn recorder(steps: Vec<(String, Bound<'_, PyAny>)>) -> PyResult<Recorder> {
    let mut recorder = Recorder::default();
    for (kind, fields) in steps {
        add_step(&mut recorder, &kind, &fields)?;
    }
    Ok(recorder)
}

fn add_step(recorder: &mut Recorder, kind: &str, fields: &Bound<'_, PyAny>) -> PyResult<()> {
    match kind {
        "launch" => recorder.launch(fields.extract::<Launch>()?.0),
        "fill" => {
            let (dst, size, value): (Place, _, _) = fields.extract()?;
            recorder.fill(dst.address(), size, value)
        }
        "put" => {
            let (transfers, signal, parameter): (Vec<Transfer>, Option<Signal>, Option<u32>) =
                fields.extract()?;
            let marked =
                |it| parameter.into_iter().fold(Signal::get(it), npud_client::Signal::marked);
            match (&command::transfers(&transfers)[..], signal.as_ref().map(marked)) {
                (transfers, None) => recorder.copy(transfers),
                ([], Some(signal)) => recorder.signal(signal),
                (transfers, Some(signal)) => recorder.put_signal(transfers, signal),
            }
        }
        "wait" => {
            let (condition, timeout, parameter): (Condition, Option<Seconds>, Option<u32>) =
                fields.extract()?;
            recorder
                .wait(parameter.into_iter().fold(condition.get(timeout), npud_client::Wait::marked))
        }
        _ => return Err(Failure::invalid(format_args!("{kind:?} is no step")).into()),
    };
    Ok(())
}
