//! The environment variables that only requests need.

use std::time::Duration;

use crate::files::{LARGEST_SETTINGS, read_text};
use crate::hub::repository::variables::{home, path};
pub(super) use crate::hub::repository::variables::{is_on, text};

/// `HF_TOKEN`, or else what `hf auth login` has saved.
pub(super) fn token() -> Result<Option<String>, String> {
    let saved = || {
        let path = path("HF_TOKEN_PATH").unwrap_or(home().join("token"));
        Some(read_text(&path, LARGEST_SETTINGS).ok()?.trim().to_owned())
    };
    let given = text("HF_TOKEN").or_else(|| text("HUGGING_FACE_HUB_TOKEN"));
    match given.or_else(saved).filter(|it| !it.is_empty()) {
        _ if is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN") => Ok(None),
        Some(token) if !token.chars().all(|it| it.is_ascii_graphic()) => {
            Err("HF_TOKEN or the saved token has a character that no token has".into())
        }
        token => Ok(token),
    }
}

/// Zero stands for the default.
pub(super) fn seconds(name: &str) -> Result<Option<Duration>, String> {
    let Some(text) = text(name) else { return Ok(None) };
    match text.parse().ok().and_then(|it| Duration::try_from_secs_f64(it).ok()) {
        Some(time) => Ok((!time.is_zero()).then_some(time)),
        None => Err(format!("{name} is `{text}`, not a number of seconds")),
    }
}
