//! The environment variables of `huggingface_hub`. `hf-hub` reads only some of them, takes `0` and
//! the empty string for values, and leaves `~` as it is.

use std::env;
use std::path::PathBuf;

use crate::files::user_cache;

/// Whether the user has forbidden requests.
pub(super) fn is_offline() -> bool {
    is_on("HF_HUB_OFFLINE") || is_on("TRANSFORMERS_OFFLINE")
}

pub(super) fn cache_root() -> PathBuf {
    let given = path("HF_HUB_CACHE").or_else(|| path("HUGGINGFACE_HUB_CACHE"));
    given.unwrap_or_else(|| home().join("hub"))
}

pub(super) fn home() -> PathBuf {
    let below_xdg = || path("XDG_CACHE_HOME").unwrap_or_else(user_cache).join("huggingface");
    path("HF_HOME").unwrap_or_else(below_xdg)
}

pub(super) fn is_on(name: &str) -> bool {
    text(name).is_some_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()))
}

pub(super) fn path(name: &str) -> Option<PathBuf> {
    let given = env::var_os(name).filter(|value| !value.is_empty())?;
    let expanded = given.to_str().and_then(|text| shellexpand::full(text).ok());
    Some(expanded.map_or_else(|| PathBuf::from(&given), |text| PathBuf::from(&*text)))
}

pub(super) fn text(name: &str) -> Option<String> {
    env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}
