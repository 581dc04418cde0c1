//! Failures, and the exceptions of `npud.errors` that they become.

use std::collections::BTreeMap;
use std::fmt::Display;

use npud_client::{FailedCommands, Reason};
use pyo3::prelude::*;

pub type Result<T> = std::result::Result<T, Failure>;

#[derive(Clone)]
pub enum Failure {
    Client(npud_client::Error),
    Invalid(String),
    Overlap(String),
    Closed(&'static str),
    Forked { parent: u32 },
}

impl Failure {
    pub fn invalid(message: impl Display) -> Self {
        Self::Invalid(message.to_string())
    }
}

impl From<npud_client::Error> for Failure {
    fn from(error: npud_client::Error) -> Self {
        Self::Client(error)
    }
}

/// Builds the exception object without raising it.
impl<'py> IntoPyObject<'py> for Failure {
    type Target = PyAny;
    type Output = Bound<'py, PyAny>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
        let (mut metadata, mut commands) = (BTreeMap::new(), None);
        let (kind, reason, message) = match &self {
            Self::Client(error) => {
                let counts =
                    |it: FailedCommands| (it.completed_through, it.submitted_through, it.command);
                (metadata, commands) = (error.metadata().clone(), error.commands().map(counts));
                (format!("{:?}", error.kind()), error.reason(), error.to_string())
            }
            Self::Invalid(message) => {
                ("InvalidArgument".into(), Reason::InvalidField.as_str(), message.clone())
            }
            Self::Overlap(message) => {
                ("InvalidArgument".into(), Reason::Overlap.as_str(), message.clone())
            }
            Self::Closed(what) => {
                ("Closed".into(), Reason::Closed.as_str(), format!("the {what} has been closed"))
            }
            Self::Forked { parent } => {
                let message = format!(
                    "this belongs to process {parent}, and cannot be used in a fork of it; \
                     call npud.connect() again in the child"
                );
                ("Forked".into(), Reason::Forked.as_str(), message)
            }
        };
        let details = (kind, message, reason, metadata, commands);
        py.import("npud.errors")?.call_method1("_from_native", details)
    }
}

impl From<Failure> for PyErr {
    fn from(failure: Failure) -> Self {
        Python::attach(|py| failure.into_pyobject(py).map_or_else(|error| error, Self::from_value))
    }
}
