//! `aclnnInplaceCopy`.

use crate::support::framework_abi::*;
use crate::support::harness::{alone, live, violating};

const INT8: i32 = 2;
const INT16: i32 = 6;

/// A view of a storage of 6 elements.
fn tensor(storage: Ptr, data_type: i32, shape: &[i64], strides: &[i64], offset: i64) -> Ptr {
    aclCreateTensor(
        shape.as_ptr(),
        shape.len(),
        data_type,
        strides.as_ptr(),
        offset,
        2,
        &6,
        1,
        storage,
    )
}

fn copy(to: Ptr, from: Ptr, stream: Ptr) -> Result<(), i32> {
    let executor = attempt(|out| aclnnInplaceCopyGetWorkspaceSize(to, from, &mut 0, out));
    ok(aclDestroyTensor(to));
    ok(aclDestroyTensor(from));
    ok(aclnnInplaceCopy(0, 0, executor?, stream));
    assert_eq!(aclnnInplaceCopy(0, 0, executor?, stream), 161002, "an executor runs once");
    Ok(())
}

#[test]
fn it_follows_strides_and_broadcasts() {
    alone(&[], || {
        ok(aclrtSetDevice(0));
        let (to, from) = (malloc(12), malloc(12));
        ok(write(from, b"aAbBcCdDeEfF"));
        let copied = |shape: &[i64], strides: &[i64], offset| {
            copy(
                tensor(to, INT16, &[3, 2], &[2, 1], 0),
                tensor(from, INT16, shape, strides, offset),
                0,
            )?;
            ok(aclrtSynchronizeStream(0));
            read(to, 12).map(|bytes| String::from_utf8(bytes).unwrap())
        };
        assert_eq!(copied(&[3, 2], &[2, 1], 0).unwrap(), "aAbBcCdDeEfF");
        assert_eq!(copied(&[3, 2], &[1, 3], 0).unwrap(), "aAdDbBeEcCfF");
        assert_eq!(copied(&[2], &[2], 3).unwrap(), "dDfFdDfFdDfF");
        assert_eq!(copied(&[], &[], 1).unwrap(), "bBbBbBbBbBbB");
        assert_eq!(copied(&[3], &[1], 0), Err(161002));
        assert_eq!(copied(&[2], &[2], 4), Err(161002));
        assert_eq!(copied(&[3, 2], &[i64::MAX, 2], 0), Err(161002));
        assert_eq!(live("tensor"), 0);

        let whole = |storage, data_type| tensor(storage, data_type, &[6], &[1], 0);
        assert_eq!(copy(whole(to, INT16), whole(from, INT8), 0), Err(200001));
        assert_eq!(copy(whole(to, INT8), whole(pinned(6), INT8), 0), Err(161002));
        assert_eq!(tensor(to, INT8, &[-1], &[1], 0), 0);
    });
}

#[test]
fn it_is_a_task_of_its_stream() {
    violating(&["free-in-use"], &[], || {
        let stream = Kernels::on_device_0().hung_stream();
        let [to, from] = [malloc(6), malloc(6)];
        ok(write(to, b"before"));
        copy(tensor(to, INT8, &[3], &[2], 0), tensor(from, INT8, &[3], &[1], 0), stream).unwrap();
        assert_eq!(read(to, 6).unwrap(), b"before");
        ok(aclrtFree(from));
    });
}
