//! How a test says that it was skipped.
//!
//! With `OARLOCK_NO_SKIPS=1`, a skip is a failure, unless only real hardware could run the test.
//! With `OARLOCK_NO_SKIPS=all`, that is a failure too.

use std::fmt::Display;
use std::io::Write;

/// For a test that lacks a program, a privilege, or a GPU that the emulator could stand in for.
#[track_caller]
pub fn skip(why: impl Display) {
    report(why, false);
}

/// For a test that lacks a certain processor or a real GPU.
#[track_caller]
pub fn skip_for_hardware(why: impl Display) {
    report(why, true);
}

#[track_caller]
fn report(why: impl Display, needs_hardware: bool) {
    let setting = std::env::var("OARLOCK_NO_SKIPS").unwrap_or_default();
    assert!(may_skip(&setting, needs_hardware), "OARLOCK_NO_SKIPS={setting}, but {why}");
    let thread = std::thread::current();
    // The harness hides what a passing test prints with `eprintln!`.
    let line = format!("skipped {}: {why}\n", thread.name().unwrap_or("a test"));
    std::io::stderr().write_all(line.as_bytes()).unwrap();
}

fn may_skip(setting: &str, needs_hardware: bool) -> bool {
    match setting {
        "" | "0" => true,
        "all" => false,
        _ => needs_hardware,
    }
}

#[test]
fn only_hardware_excuses_a_test_and_only_up_to_all() {
    let allowed = |setting| [false, true].map(|needs_hardware| may_skip(setting, needs_hardware));
    assert_eq!(["", "1", "all"].map(allowed), [[true, true], [false, true], [false, false]]);
}
