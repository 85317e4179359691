//! The ranges of settings.

use std::ops::Range;

use crate::Result;
use crate::errors::ensure;

/// Fails unless `value` is in `range`, which NaN never is.
pub(super) fn check(name: &str, value: f64, range: Range<f64>) -> Result<()> {
    ensure!(range.contains(&value), "{name} is {value}, which is not in {range:?}");
    Ok(())
}

/// Fails unless `value` is finite and not negative.
pub(super) fn check_size(name: &str, value: f64) -> Result<()> {
    check(name, value, 0.0..f64::INFINITY)
}
