//! Why a request failed, and whether to make it again.

use std::error::Error;
use std::time::{Duration, Instant};
use std::{io, iter, thread};

use hf_hub::HFError;
use reqwest::StatusCode;

#[derive(Debug, thiserror::Error)]
pub(super) enum Failure {
    /// A 404, which may be the hub's own word that the commit lacks the file.
    #[error("{cause} (the hub has no such model or file)")]
    NotFound { cause: String, is_certain: bool },
    #[error("{0}")]
    CommitGone(String),
    /// Asking again would not help.
    #[error("{0}")]
    Refused(String),
    /// The hub is overloaded, and may have said for how long.
    #[error("{0}")]
    Busy(String, Option<Duration>),
    /// The hub is silent or out of reach, or its answer broke off.
    #[error("{0}")]
    Broken(String),
    #[error(transparent)]
    Disk(#[from] io::Error),
}

impl Failure {
    /// For an answer with these `X-Error-Code` and `X-Error-Message` headers.
    pub fn of_answer(
        status: StatusCode,
        code: Option<&str>,
        message: Option<&str>,
        pause: Option<Duration>,
    ) -> Failure {
        let said = [code, message].into_iter().flatten();
        let cause = said.fold(format!("status {status}"), |all, part| format!("{all}: {part}"));
        let advised = |advice: &str| Failure::Refused(format!("{cause} ({advice})"));
        match (status.as_u16(), code) {
            (_, Some("RevisionNotFound")) => Failure::CommitGone(cause),
            (_, Some("GatedRepo")) => {
                advised("the model is gated: ask for access on its page, and set HF_TOKEN")
            }
            (_, Some("RepoNotFound")) => {
                advised("the hub has no model of that name, or it is private and needs HF_TOKEN")
            }
            (404, None | Some("EntryNotFound")) => {
                Failure::NotFound { is_certain: code.is_some(), cause }
            }
            (401, _) => advised("check the model's name, and HF_TOKEN or the saved token"),
            (408 | 429 | 500 | 502..=504, _) => Failure::Busy(cause, pause),
            _ => Failure::Refused(cause),
        }
    }
}

impl From<HFError> for Failure {
    fn from(error: HFError) -> Failure {
        let (answer, pause) = match error {
            HFError::RateLimited { context, retry_after } => (context, retry_after),
            HFError::Http { context }
            | HFError::AuthRequired { context }
            | HFError::Forbidden { context }
            | HFError::EntryNotFound { context: Some(context), .. } => (context, None),
            HFError::Request { source, .. } => return source.into(),
            other => return Failure::Refused(other.to_string()),
        };
        let (code, message) = (answer.error_code.as_deref(), answer.server_message.as_deref());
        Failure::of_answer(answer.status, code, message, pause)
    }
}

impl From<reqwest::Error> for Failure {
    fn from(error: reqwest::Error) -> Failure {
        // The address may be a signed one, which is as good as a token for that file.
        Failure::Broken(with_causes(&error.without_url()))
    }
}

pub(super) fn with_causes(error: &dyn Error) -> String {
    let chain = iter::successors(Some(error), |&error| error.source());
    Vec::from_iter(chain.map(ToString::to_string)).join(": ")
}

/// The failures in a row so far. The retries of `hf-hub` heed no `Retry-After`, and end once the
/// body has begun.
#[derive(Default)]
pub(super) struct Retries(u32);

const FIRST_PAUSE: Duration = Duration::from_millis(500);
/// The hub counts requests over five minutes.
const LONGEST_PAUSE: Duration = Duration::from_secs(310);

impl Retries {
    pub fn run<T>(mut attempt: impl FnMut() -> Result<T, Failure>) -> Result<T, Failure> {
        let mut retries = Retries::default();
        loop {
            match attempt() {
                Err(failure) => retries.pause_after(failure)?,
                done => return done,
            }
        }
    }

    /// Waits until the next attempt is due, or gives the failure back if there is to be none.
    pub fn pause_after(&mut self, failure: Failure) -> Result<(), Failure> {
        let pause = match failure {
            Failure::Busy(_, asked) if self.0 < 5 => asked,
            Failure::Broken(_) if self.0 < 2 => None,
            _ => return Err(failure),
        };
        match pause.unwrap_or(FIRST_PAUSE * (1 << self.0)) {
            pause if pause > LONGEST_PAUSE => return Err(failure),
            pause => sleep_for(pause),
        }
        self.0 += 1;
        Ok(())
    }
}

/// A pause is no stall, so the job's time-out must not end it.
fn sleep_for(pause: Duration) {
    let started = Instant::now();
    while let Some(left) = pause.checked_sub(started.elapsed()) {
        crate::report_progress();
        thread::sleep(left.min(FIRST_PAUSE / 5));
    }
}
