//! The values that the options of several commands take.

use std::str::FromStr;

use clap::builder::{PossibleValuesParser, TypedValueParser};

use crate::{DType, Device};

pub(super) const DEVICES: &[(&str, Device)] = &[("cpu", Device::Cpu), ("cuda", Device::Cuda)];
pub(super) const COMPUTED: &[(&str, DType)] = &[("f32", DType::F32), ("bf16", DType::BF16)];

/// For values of the library, which know nothing of clap.
pub(super) fn one_of<T: Copy + Send + Sync>(
    choices: &'static [(&str, T)],
) -> impl TypedValueParser<Value = T> {
    let named = |name: String| choices.iter().find(|it| it.0 == name).expect("it is listed").1;
    PossibleValuesParser::new(choices.iter().map(|it| it.0)).map(named)
}

pub(super) fn positive<T: FromStr>(text: &str) -> Result<T, String> {
    text.parse().map_err(|_| format!("`{text}` is not a positive whole number"))
}

pub(super) fn fraction(text: &str) -> Result<f64, String> {
    number_below(text, 1.0).ok_or(format!("`{text}` is not a number from 0 up to, but without, 1"))
}

pub(super) fn non_negative(text: &str) -> Result<f64, String> {
    number_below(text, f64::INFINITY).ok_or(format!("`{text}` is not a finite number of 0 or more"))
}

pub(super) fn at_least_one(text: &str) -> Result<f64, String> {
    let number = number_below(text, f64::INFINITY).filter(|&number| number >= 1.0);
    number.ok_or(format!("`{text}` is not a finite number of 1 or more"))
}

fn number_below(text: &str, limit: f64) -> Option<f64> {
    text.trim().parse().ok().filter(|number| (0.0..limit).contains(number))
}
