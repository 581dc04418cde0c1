//! Statuses, and each thread's last error.

use std::any::Any;
use std::cell::RefCell;
use std::ffi::{CStr, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr;

use npud_client::{ErrorKind, Reason};

use super::arguments::Text;

pub(crate) type Result<T> = std::result::Result<T, Error>;

/// The kind of a call's outcome. A later release may add kinds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(i32)]
pub enum npud_status {
    NPUD_OK = 0,
    /// A name, a buffer or a device is unknown, or belongs to someone else.
    NPUD_NOT_FOUND = 1,
    NPUD_ALREADY_EXISTS = 2,
    /// A range or an index passes the end.
    NPUD_OUT_OF_RANGE = 3,
    NPUD_INVALID_ARGUMENT = 4,
    NPUD_PERMISSION_DENIED = 5,
    /// The object is in the wrong state.
    NPUD_FAILED_PRECONDITION = 6,
    /// Memory has run out, or a limit was reached.
    NPUD_RESOURCE_EXHAUSTED = 7,
    NPUD_DEADLINE_EXCEEDED = 8,
    /// The device faulted, or a peer has died.
    NPUD_ABORTED = 9,
    /// The call was ended early, for example because another thread closed its handle.
    NPUD_CANCELLED = 10,
    /// The daemon or the chip cannot be reached.
    NPUD_UNAVAILABLE = 11,
    /// This chip, this CANN or this release cannot do it.
    NPUD_UNIMPLEMENTED = 12,
    /// This process's own CANN failed, or the call came from a forked child.
    NPUD_LOCAL_RUNTIME = 13,
    NPUD_INTERNAL = 14,
    /// Attached memory is no longer valid. Stop using it, and close its handle.
    NPUD_MEMORY_LOST = 15,
}

use npud_status::*;

#[derive(Debug)]
pub(crate) struct Error {
    pub status: npud_status,
    reason: Text,
    message: Text,
    details: Vec<(String, Text)>,
}

impl Error {
    pub fn new(status: npud_status, reason: Reason, message: impl AsRef<str>) -> Self {
        let (reason, message) = (Text::new(reason.as_str()), Text::new(message.as_ref()));
        Self { status, reason, message, details: Vec::new() }
    }

    pub fn invalid(message: impl AsRef<str>) -> Self {
        Self::new(NPUD_INVALID_ARGUMENT, Reason::InvalidField, message)
    }

    pub fn of_panic(payload: Box<dyn Any + Send>) -> Self {
        let text = payload.downcast_ref::<String>().map(String::as_str);
        let text = text.or_else(|| payload.downcast_ref::<&str>().copied()).unwrap_or("a panic");
        Self::new(NPUD_INTERNAL, Reason::InternalError, format!("libnpud has a bug: {text}"))
    }

    pub fn of_loss(cause: npud_client::Error) -> Self {
        Self { status: NPUD_MEMORY_LOST, ..cause.into() }
    }
}

impl From<npud_client::Error> for Error {
    fn from(error: npud_client::Error) -> Self {
        let status = match error.kind() {
            ErrorKind::NotFound => NPUD_NOT_FOUND,
            ErrorKind::AlreadyExists => NPUD_ALREADY_EXISTS,
            ErrorKind::OutOfRange => NPUD_OUT_OF_RANGE,
            ErrorKind::InvalidArgument => NPUD_INVALID_ARGUMENT,
            ErrorKind::PermissionDenied => NPUD_PERMISSION_DENIED,
            ErrorKind::FailedPrecondition => NPUD_FAILED_PRECONDITION,
            ErrorKind::ResourceExhausted => NPUD_RESOURCE_EXHAUSTED,
            ErrorKind::DeadlineExceeded => NPUD_DEADLINE_EXCEEDED,
            ErrorKind::Aborted => NPUD_ABORTED,
            ErrorKind::Cancelled => NPUD_CANCELLED,
            ErrorKind::Unavailable => NPUD_UNAVAILABLE,
            ErrorKind::Unimplemented => NPUD_UNIMPLEMENTED,
            ErrorKind::LocalRuntime => NPUD_LOCAL_RUNTIME,
            _ => NPUD_INTERNAL,
        };
        let details = error.metadata().iter().map(|(key, value)| (key.clone(), Text::new(value)));
        let (reason, message) = (Text::new(error.reason()), Text::new(&error.to_string()));
        Self { status, reason, message, details: details.collect() }
    }
}

thread_local! {
    static LAST: RefCell<Option<Error>> = const { RefCell::new(None) };
}

/// Runs the body of an exported function, and lets no panic reach C.
pub(crate) fn report(body: impl FnOnce() -> Result<()>) -> npud_status {
    let outcome = catch_unwind(AssertUnwindSafe(body)).map_err(Error::of_panic).flatten();
    let Err(error) = outcome else { return NPUD_OK };
    let status = error.status;
    // The slot is gone if the thread is ending.
    let _ = LAST.try_with(|last| last.replace(Some(error)));
    status
}

fn from_last_error(pick: impl FnOnce(&Error) -> Option<&Text>) -> Option<*const c_char> {
    LAST.try_with(|last| last.borrow().as_ref().and_then(pick).map(Text::as_ptr)).ok()?
}

/// Says why this thread's last failed call failed, or is empty if no call has failed. The text,
/// the reason and the details stay valid until another call of this thread fails, or the thread ends.
#[unsafe(no_mangle)]
pub extern "C" fn npud_error_message() -> *const c_char {
    from_last_error(|error| Some(&error.message)).unwrap_or(c"".as_ptr())
}

/// The stable reason of that error, such as "FINGERPRINT_MISMATCH". It is empty if there is none.
#[unsafe(no_mangle)]
pub extern "C" fn npud_error_reason() -> *const c_char {
    from_last_error(|error| Some(&error.reason)).unwrap_or(c"".as_ptr())
}

/// A detail that the daemon gave with that error, such as "limit", or NULL if it gave none.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn npud_error_detail(key: *const c_char) -> *const c_char {
    if key.is_null() {
        return ptr::null();
    }
    // SAFETY: the header demands a C string.
    let key = unsafe { CStr::from_ptr(key) }.to_bytes();
    from_last_error(|error| Some(&error.details.iter().find(|it| it.0.as_bytes() == key)?.1))
        .unwrap_or(ptr::null())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::boundary::process::Process;

    fn message() -> String {
        // SAFETY: the library gives a C string, and no other call has failed since.
        unsafe { CStr::from_ptr(npud_error_message()) }.to_str().unwrap().to_owned()
    }

    #[test]
    fn a_panic_on_the_callers_thread_becomes_an_error() {
        assert_eq!(report(|| panic!("a fixed text")), NPUD_INTERNAL);
        assert_eq!(message(), "libnpud has a bug: a fixed text");
    }

    #[test]
    fn a_panic_on_the_librarys_thread_becomes_an_error_and_later_calls_work() {
        let number = 7;
        let panicking = async move { panic!("number {number}") };
        assert_eq!(report(|| Process::current()?.run(panicking)), NPUD_INTERNAL);
        assert_eq!(message(), "libnpud has a bug: number 7");
        assert_eq!(report(|| Process::current()?.run(async { Ok(()) })), NPUD_OK);
    }
}
