//! Which of the processor's instruction sets the kernels use.

use std::sync::LazyLock;

use crate::{Error, Result};

const VARIABLE: &str = "OARLOCK_CPU_ISA";

/// Each has the instructions of those before it.
#[derive(Debug, Clone, Copy, PartialEq, PartialOrd)]
pub(super) enum Level {
    Baseline,
    /// With FMA.
    Avx2,
    Avx512,
    Avx512Bf16,
}

/// What the user has asked for.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Choice {
    Fastest,
    AtMost(Level),
    /// For tests on a processor that lacks AVX-512 BF16.
    #[cfg(feature = "emulator")]
    EmulatedBf16,
}

static CHOICE: LazyLock<Result<Choice>> =
    LazyLock::new(|| parse(&std::env::var_os(VARIABLE).unwrap_or_default().to_string_lossy()));

static LEVEL: LazyLock<Level> = LazyLock::new(|| match choice() {
    Ok(Choice::AtMost(cap)) if cap < present() => cap,
    _ => present(),
});

pub(super) fn choice() -> Result<Choice> {
    CHOICE.clone()
}

/// The widest that the processor has and the user allows.
#[inline(always)]
pub(super) fn level() -> Level {
    *LEVEL
}

/// The widest that the processor has.
pub(super) fn present() -> Level {
    #[cfg(target_arch = "x86_64")]
    match (pulp::x86::V3::is_available(), pulp::x86::V4::is_available()) {
        (_, true) if is_x86_feature_detected!("avx512bf16") => return Level::Avx512Bf16,
        (_, true) => return Level::Avx512,
        (true, false) => return Level::Avx2,
        (false, false) => {}
    }
    Level::Baseline
}

fn parse(value: &str) -> Result<Choice> {
    Ok(Choice::AtMost(match &*value.trim().to_lowercase().replace('_', "-") {
        "" => return Ok(Choice::Fastest),
        "baseline" => Level::Baseline,
        "avx2" => Level::Avx2,
        "avx512" => Level::Avx512,
        "avx512-bf16" => Level::Avx512Bf16,
        #[cfg(feature = "emulator")]
        "emulated-bf16" => return Ok(Choice::EmulatedBf16),
        _ => {
            return Err(Error::Invalid(format!(
                "{VARIABLE} is `{value}`, but it takes baseline, avx2, avx512 or avx512-bf16"
            )));
        }
    }))
}
