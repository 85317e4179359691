//! The ranges of settings.

use std::ops::Range;

use crate::Result;
use crate::errors::invalid;

/// Fails unless `value` is in `range`, which NaN never is.
pub(super) fn check(name: &str, value: f64, range: Range<f64>) -> Result<()> {
    match range.contains(&value) {
        true => Ok(()),
        false => Err(invalid(format!("{name} is {value}, which is not in {range:?}"))),
    }
}

/// Fails unless `value` is finite and not negative.
pub(super) fn check_size(name: &str, value: f64) -> Result<()> {
    check(name, value, 0.0..f64::INFINITY)
}
