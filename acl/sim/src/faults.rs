//! Fault injection: rules that act on the Nth call of a function.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use npud_shim::{Failure, Result};
use parking_lot::Mutex;

use crate::ffi;
use crate::runtime::device::ChipFailure;
use crate::sim::Sim;

const QUEUEING_FUNCTIONS: &[&str] = &[
    "aclnnInplaceCopy",
    "aclrtLaunchKernel",
    "aclrtLaunchKernelV2",
    "aclrtLaunchKernelWithConfig",
    "aclrtLaunchKernelWithHostArgs",
    "aclrtMemcpy2dAsync",
    "aclrtMemcpyAsync",
    "aclrtMemcpyBatchAsync",
    "aclrtMemcpyBatchAsyncV2",
    "aclrtMemsetAsync",
    "aclrtProfTrace",
    "aclrtRecordEvent",
    "aclrtRecordNotify",
    "aclrtReduceAsync",
    "aclrtValueWait",
    "aclrtValueWrite",
    "aclrtWaitAndResetNotify",
    "rtKernelLaunch",
    "rtLaunch",
    "rtReduceAsync",
];

thread_local! {
    /// Whether the task that the current call queues must fault.
    static MUST_FAULT: Cell<bool> = const { Cell::new(false) };
}

#[derive(Clone, Copy)]
enum Action {
    Fail(i32),
    Fault,
    Delay(Duration),
    Busy(Duration),
    Hang,
    Crash,
    Skip,
    FailChip(u32, ChipFailure),
}

struct Rule {
    function: String,
    nth: u64,
    repeats: bool,
    action: Action,
    calls: u64,
}

/// A parsed list of faults.
#[derive(Default)]
pub(crate) struct Plan {
    rules: Vec<Rule>,
    failing_now: Vec<(u32, ChipFailure)>,
}

impl Plan {
    pub fn parse(spec: &str, devices: u32) -> std::result::Result<Self, String> {
        let mut plan = Self::default();
        for item in spec.split(',').map(str::trim).filter(|s| !s.is_empty()) {
            plan.add(item, devices).map_err(|reason| format!("{item:?}: {reason}"))?;
        }
        Ok(plan)
    }

    fn add(&mut self, item: &str, devices: u32) -> std::result::Result<(), &'static str> {
        let [function, count, action] = item.split(':').collect::<Vec<_>>()[..] else {
            let Some(Action::FailChip(chip, failure)) = parse_action(item, devices) else {
                return Err(
                    "expected FUNCTION:N:ACTION, or else lose=DEVICE, fail-work=DEVICE/CODE \
                            or fail-allocations=DEVICE/CODE with a device of the host",
                );
            };
            self.failing_now.push((chip, failure));
            return Ok(());
        };
        if !ffi::takes_faults(function) {
            return Err("the simulator has no such function that can fail");
        }
        let nth = count.strip_suffix('+').unwrap_or(count).parse().ok();
        let nth = nth.filter(|&n| n > 0).ok_or("calls count from 1: N or N+")?;
        let action = parse_action(action, devices).ok_or(
            "the actions are fail=CODE, fault, delay=DURATION, busy=DURATION, hang, \
             crash and skip, and lose=DEVICE, fail-work=DEVICE/CODE and \
             fail-allocations=DEVICE/CODE with a device of the host",
        )?;
        if matches!(action, Action::Fault) && !QUEUEING_FUNCTIONS.contains(&function) {
            return Err("this function queues no task that could fault");
        }
        self.rules.push(Rule {
            function: function.to_owned(),
            nth,
            repeats: count.ends_with('+'),
            action,
            calls: 0,
        });
        Ok(())
    }
}

fn parse_action(text: &str, devices: u32) -> Option<Action> {
    let code = |text: &str| text.parse().ok().filter(|&code| code != 0);
    let chip = |text: &str| text.parse().ok().filter(|&chip| chip < devices);
    let until_forced = |text: &str, failure: fn(i32) -> ChipFailure| {
        let (id, number) = text.split_once('/')?;
        Some(Action::FailChip(chip(id)?, failure(code(number)?)))
    };
    Some(match text.split_once('=') {
        None if text == "fault" => Action::Fault,
        None if text == "hang" => Action::Hang,
        None if text == "crash" => Action::Crash,
        None if text == "skip" => Action::Skip,
        Some(("fail", number)) => Action::Fail(code(number)?),
        Some(("delay", time)) => Action::Delay(humantime::parse_duration(time).ok()?),
        Some(("busy", time)) => Action::Busy(humantime::parse_duration(time).ok()?),
        Some(("lose", id)) => Action::FailChip(chip(id)?, ChipFailure::Lost),
        Some(("fail-work", rest)) => until_forced(rest, ChipFailure::Work)?,
        Some(("fail-allocations", rest)) => until_forced(rest, ChipFailure::Allocations)?,
        _ => return None,
    })
}

#[derive(Default)]
pub(crate) struct Faults {
    /// Lets calls skip the lock until there is a rule.
    armed: AtomicBool,
    rules: Mutex<Vec<Rule>>,
    /// How often each function has been called while this was armed.
    calls: Mutex<BTreeMap<String, u64>>,
}

impl Faults {
    /// Counts a call, and returns the actions that are due.
    fn due(&self, function: &str) -> Vec<Action> {
        let mut calls = self.calls.lock();
        match calls.get_mut(function) {
            Some(count) => *count += 1,
            None => drop(calls.insert(function.to_owned(), 1)),
        }
        let mut due = Vec::new();
        for rule in self.rules.lock().iter_mut() {
            if rule.function == function {
                rule.calls += 1;
                if rule.calls == rule.nth || (rule.repeats && rule.calls > rule.nth) {
                    due.push(rule.action);
                }
            }
        }
        due
    }

    pub fn start_counting(&self) {
        self.armed.store(true, Ordering::Release);
    }

    /// Drops every rule, and returns the call counts.
    pub fn disarm(&self) -> BTreeMap<String, u64> {
        self.armed.store(false, Ordering::Release);
        self.rules.lock().clear();
        std::mem::take(&mut self.calls.lock())
    }
}

pub(crate) fn current_call_must_fault() -> bool {
    MUST_FAULT.get()
}

impl Sim {
    pub fn arm(&self, plan: Plan) {
        if !plan.rules.is_empty() {
            self.faults.rules.lock().extend(plan.rules);
            self.faults.start_counting();
        }
        for (chip, failure) in plan.failing_now {
            self.fail_chip(chip, failure);
        }
    }

    /// Every call runs through this.
    pub fn with_faults(&self, function: &str, call: impl FnOnce() -> Result) -> Result {
        if !self.faults.armed.load(Ordering::Acquire) {
            return call();
        }
        let (mut replacement, mut busy_until) = (None, None::<Instant>);
        for action in self.faults.due(function) {
            match action {
                Action::Fail(code) => {
                    replacement = Some(Err(Failure::new(code, "injected failure")))
                }
                Action::Skip => replacement = Some(Ok(())),
                Action::Fault => MUST_FAULT.set(true),
                Action::Delay(time) => thread::sleep(time),
                Action::Busy(time) => {
                    busy_until = busy_until.unwrap_or_else(Instant::now).checked_add(time);
                }
                Action::Hang => loop {
                    thread::park();
                },
                Action::Crash => std::process::abort(),
                Action::FailChip(chip, failure) => self.fail_chip(chip, failure),
            }
        }
        let outcome = replacement.unwrap_or_else(call);
        MUST_FAULT.set(false);
        while busy_until.is_some_and(|until| Instant::now() < until) {
            std::hint::spin_loop();
        }
        outcome
    }
}
