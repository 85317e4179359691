//! The values that the options of several commands take.

use std::str::FromStr;

use clap::ValueEnum;

use crate::{DType, Device};

#[derive(Clone, Copy, ValueEnum)]
pub(super) enum Processor {
    Cpu,
    Cuda,
}

#[derive(Clone, Copy, ValueEnum)]
pub(super) enum Precision {
    F32,
    Bf16,
}

#[derive(Clone, Copy, ValueEnum)]
pub(super) enum Stored {
    F32,
    Bf16,
    F16,
}

impl From<Processor> for Device {
    fn from(processor: Processor) -> Device {
        match processor {
            Processor::Cpu => Device::Cpu,
            Processor::Cuda => Device::Cuda,
        }
    }
}

impl From<Precision> for DType {
    fn from(precision: Precision) -> DType {
        match precision {
            Precision::F32 => DType::F32,
            Precision::Bf16 => DType::BF16,
        }
    }
}

impl From<Stored> for DType {
    fn from(stored: Stored) -> DType {
        match stored {
            Stored::F32 => DType::F32,
            Stored::Bf16 => DType::BF16,
            Stored::F16 => DType::F16,
        }
    }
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

fn number_below(text: &str, limit: f64) -> Option<f64> {
    text.trim().parse().ok().filter(|number| (0.0..limit).contains(number))
}
