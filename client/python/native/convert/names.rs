//! Converts Python values to names, grants and times.

use std::time::Duration;

use npud_client::{Access, Grantee, SharedUser};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyString, PyTuple};

use crate::convert::output::{Output, record};
use crate::error::{Failure, Result};

/// A time in seconds.
#[derive(Clone, Copy)]
pub struct Seconds(pub Duration);

impl FromPyObject<'_, '_> for Seconds {
    type Error = PyErr;

    fn extract(value: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let seconds: f64 = value.extract()?;
        if seconds.is_nan() || seconds < 0.0 {
            let message = format!("a time must be 0 or more seconds, not {seconds}");
            return Err(Failure::Invalid(message).into());
        }
        // The limit is longer than any run, but adding it to a clock cannot overflow.
        Ok(Self(Duration::from_secs_f64(seconds.min(u32::MAX.into()))))
    }
}

pub fn duration(seconds: Option<Seconds>) -> Option<Duration> {
    seconds.map(|seconds| seconds.0)
}

pub fn wrong_type(value: Borrowed<'_, '_, PyAny>, expected: &str) -> PyErr {
    match value.get_type().name() {
        Ok(name) => PyTypeError::new_err(format!("expected {expected}, not {name}")),
        Err(error) => error,
    }
}

/// Extracts the fields of one of the package's named tuples.
pub fn fields<'a, 'py, T>(value: Borrowed<'a, 'py, PyAny>, expected: &str) -> PyResult<T>
where
    T: FromPyObject<'a, 'py, Error = PyErr>,
{
    if value.is_instance_of::<PyTuple>() {
        value.extract()
    } else {
        Err(wrong_type(value, expected))
    }
}

/// A value of one of the API's enums: `container-root` is `SHARED_USER_CONTAINER_ROOT`.
pub fn variant<T>(prefix: &str, word: &str, find: fn(&str) -> Option<T>) -> Result<T> {
    find(&format!("{prefix}_{}", word.to_uppercase().replace('-', "_"))).ok_or_else(|| {
        let what = prefix.to_lowercase().replace('_', " ");
        Failure::invalid(format_args!("{word:?} is no known {what}"))
    })
}

#[derive(FromPyObject)]
enum Owner {
    Uid(u32),
    Named(String),
}

pub struct Name(pub npud_client::Name);

impl FromPyObject<'_, '_> for Name {
    type Error = PyErr;

    fn extract(value: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        if value.is_instance_of::<PyString>() {
            return Ok(Self(value.extract::<&str>()?.into()));
        }
        let (text, namespace, owner): (String, String, _) = fields(value, "a str or a Name")?;
        let mut name = npud_client::Name::new(namespace, text);
        match owner {
            Some(Owner::Uid(uid)) => name.owner_uid = Some(uid),
            Some(Owner::Named(user)) => match user.strip_prefix("cert:") {
                Some(common_name) if !common_name.is_empty() => {
                    name.owner_certificate = common_name.to_owned();
                }
                _ => {
                    name.set_owner_shared(variant("SHARED_USER", &user, SharedUser::from_str_name)?)
                }
            },
            None => {}
        }
        Ok(Self(name))
    }
}

pub fn describe_name(name: npud_client::Name) -> Output {
    let shared = name.owner_shared().as_str_name().trim_start_matches("SHARED_USER_");
    let named = match &*name.owner_certificate {
        "" => shared.to_lowercase().replace('_', "-"),
        common_name => format!("cert:{common_name}"),
    };
    record!(name: name, namespace, owner = name.owner_uid.map_or(Output::of(named), Output::of))
}

pub struct Grant {
    pub who: Grantee,
    access: Access,
}

impl FromPyObject<'_, '_> for Grant {
    type Error = PyErr;

    fn extract(value: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let (kind, id, access): (String, Bound<'_, PyAny>, String) = fields(value, "a Grant")?;
        let who = match &*kind {
            "user" => Grantee::Uid(id.extract()?),
            "group" => Grantee::Gid(id.extract()?),
            "lease" => Grantee::Lease(id.extract()?),
            _ => return Err(Failure::invalid(format_args!("{kind:?} is no known grantee")).into()),
        };
        Ok(Self { who, access: variant("ACCESS", &access, Access::from_str_name)? })
    }
}

impl From<Grant> for npud_client::Grant {
    fn from(Grant { who, access }: Grant) -> Self {
        Self::new(who, access)
    }
}

pub fn grants(grants: Vec<Grant>) -> Vec<npud_client::Grant> {
    grants.into_iter().map(Into::into).collect()
}
