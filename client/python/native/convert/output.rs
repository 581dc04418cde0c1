//! Results that are made without the GIL, and become Python objects later.

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;

type Convert = dyn FnOnce(Python<'_>) -> PyResult<Py<PyAny>> + Send;

pub struct Output(Box<Convert>);

pub trait Outcome: for<'py> IntoPyObject<'py> + Send + 'static {}

impl<T: for<'py> IntoPyObject<'py> + Send + 'static> Outcome for T {}

impl Output {
    pub fn of(value: impl Outcome) -> Self {
        Self(Box::new(|py| value.into_py_any(py)))
    }
}

impl<'py> IntoPyObject<'py> for Output {
    type Target = PyAny;
    type Output = Bound<'py, PyAny>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
        Ok((self.0)(py)?.into_bound(py))
    }
}

/// Builds the dict for a Python dataclass, from fields of `$source` or from the given values.
macro_rules! record {
    (@value $source:ident $field:ident) => { $source.$field };
    (@value $source:ident $field:ident $value:expr) => { $value };
    ($source:ident: $($field:ident $(= $value:expr)?),* $(,)?) => {
        $crate::convert::output::Output::of(std::collections::BTreeMap::from([$((
            stringify!($field),
            $crate::convert::output::Output::of($crate::convert::output::record!(@value $source $field $($value)?)),
        )),*]))
    };
}

pub(crate) use record;
