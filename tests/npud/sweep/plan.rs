//! Which faults a sweep tries, given the calls that a flow makes.

use std::collections::BTreeMap;

use fastrand::Rng;

use crate::support::*;

/// These follow `FUNCTION:N`.
const INTERNAL_ERROR: &str = ":fail=507000";
/// An error that lasts, no memory, not supported, and a lost chip.
const OTHER_WAYS: [&str; 4] = ["+:fail=507000", ":fail=207001", ":fail=207000", ":lose=0"];
/// For the functions that queue a task.
const TASK_FAULT: &str = ":fault";
/// A function that is called more often than this is being polled.
const EVERY_CALL_UP_TO: u64 = 48;

#[derive(PartialEq)]
pub enum Depth {
    /// The default: one call of each function, in one way, on one profile.
    Functions,
    /// `calls`: each call, with an internal error and in one other way, on one profile.
    Calls,
    /// `all` is each call in each way on each profile. Other text picks the faults that contain it.
    Containing(String),
}

/// Which of a function's `count` calls to fail.
fn ordinals(count: u64) -> Vec<u64> {
    let next = |&nth: &u64| Some(if nth < EVERY_CALL_UP_TO { nth + 1 } else { 2 * nth });
    std::iter::successors(Some(1), next).take_while(|&nth| nth <= count).collect()
}

impl Depth {
    pub fn from_setting() -> Self {
        match setting::<String>("NPUD_TEST_SWEEP").as_deref() {
            None => Self::Functions,
            Some("calls") => Self::Calls,
            Some("all") => Self::Containing(String::new()),
            Some(text) => Self::Containing(text.to_owned()),
        }
    }

    pub fn faults(
        &self,
        daemon: &Daemon,
        calls: &BTreeMap<String, u64>,
        random: &mut Rng,
    ) -> Vec<String> {
        let mut faults = Vec::new();
        for (function, &count) in calls {
            let queues_a_task = daemon.try_inject(&format!("{function}:1{TASK_FAULT}")).is_ok();
            let mut ordinals = ordinals(count);
            if *self == Self::Functions {
                ordinals = Vec::from_iter(random.choice(ordinals));
            }
            for nth in ordinals {
                let other = random.choice(OTHER_WAYS).unwrap();
                let ways = match self {
                    Self::Functions => vec![if random.bool() { INTERNAL_ERROR } else { other }],
                    Self::Calls => vec![INTERNAL_ERROR, other],
                    Self::Containing(_) => [&[INTERNAL_ERROR][..], &OTHER_WAYS].concat(),
                };
                let ways = ways.into_iter().chain(queues_a_task.then_some(TASK_FAULT));
                faults.extend(ways.map(|way| format!("{function}:{nth}{way}")));
            }
        }
        daemon.disarm();
        if let Self::Containing(text) = self {
            faults.retain(|fault| fault.contains(text));
        }
        faults
    }
}
