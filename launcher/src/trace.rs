//! One timeline of all ranks' spans, as the JSON array of events that Perfetto opens.
//!
//! The launcher opens the array and closes it. In between, each rank appends an event whenever a
//! span ends, in one write, so a rank that dies loses nothing and no events interleave.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::path::{self, Path};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant, SystemTime};
use std::{env, fmt};

use serde_json::{Map, Value, json};
use tracing::Subscriber;
use tracing::field::{Field, Visit};
use tracing::span::{Attributes, Id};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};
use tracing_subscriber::registry::{LookupSpan, Registry};

use crate::error::{context, invalid};

const PATH: &str = "OARLOCK_TRACE";

/// Sends this process's spans to the timeline, if `launch` was given `--trace`.
pub fn record(rank: usize) -> io::Result<()> {
    let Some(path) = env::var_os(PATH) else { return Ok(()) };
    let doing = || context(format!("cannot add to the trace {}", path.display()));
    let file = File::options().read(true).append(true).open(&path).map_err(doing())?;
    let mut opening = String::new();
    BufReader::new(&file).read_line(&mut opening).map_err(doing())?;
    let began = serde_json::from_str(opening.trim_start_matches('['))
        .ok()
        .and_then(|event: Value| event["args"]["unix_ns"].as_u64())
        .ok_or_else(|| doing()(invalid("launch did not begin it")))?;

    let offset = since_epoch().saturating_sub(Duration::from_nanos(began));
    let recorder = Recorder { file, rank, started: Instant::now(), offset };
    let name = json!({ "name": format!("rank {rank}") });
    recorder.append(&json!({ "ph": "M", "name": "process_name", "pid": rank, "args": name }));
    tracing::subscriber::set_global_default(Registry::default().with(recorder))
        .map_err(|_| doing()(io::Error::other("the program has set a subscriber of its own")))
}

/// Starts a timeline with no spans.
pub(crate) fn begin(path: &Path) -> io::Result<()> {
    let began = json!({ "unix_ns": since_epoch().as_nanos() as u64 });
    let event = json!({ "ph": "M", "name": "clock", "pid": 0, "args": began });
    std::fs::write(path, format!("[{event}\n")).map_err(cannot_write(path))
}

/// Completes the timeline, once the ranks have ended.
pub(crate) fn end(path: &Path) -> io::Result<()> {
    let file = File::options().append(true).open(path);
    file.and_then(|mut file| file.write_all(b"]\n")).map_err(cannot_write(path))
}

/// The variable that tells a rank where the timeline is.
pub(crate) fn variable(path: &Path) -> (String, String) {
    (PATH.into(), path::absolute(path).unwrap_or_else(|_| path.into()).display().to_string())
}

fn cannot_write(path: &Path) -> impl FnOnce(io::Error) -> io::Error {
    context(format!("cannot write the trace {}", path.display()))
}

fn since_epoch() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

struct Recorder {
    file: File,
    rank: usize,
    started: Instant,
    /// How far into the timeline that was.
    offset: Duration,
}

/// What is kept of a span until it ends.
#[derive(Default)]
struct Open {
    fields: Map<String, Value>,
    entered: Duration,
}

impl Recorder {
    fn now(&self) -> Duration {
        self.offset + self.started.elapsed()
    }

    /// On a full disk the events are lost, and the job goes on.
    fn append(&self, event: &Value) {
        _ = (&self.file).write_all(format!(",{event}\n").as_bytes());
    }
}

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for Recorder {
    fn on_new_span(&self, attributes: &Attributes, id: &Id, context: Context<S>) {
        let mut open = Open::default();
        attributes.record(&mut open);
        if let Some(span) = context.span(id) {
            span.extensions_mut().insert(open);
        }
    }

    fn on_enter(&self, id: &Id, context: Context<S>) {
        if let Some(span) = context.span(id)
            && let Some(open) = span.extensions_mut().get_mut::<Open>()
        {
            open.entered = self.now();
        }
    }

    fn on_exit(&self, id: &Id, context: Context<S>) {
        static THREADS: AtomicUsize = AtomicUsize::new(1);
        thread_local!(static THREAD: usize = THREADS.fetch_add(1, Ordering::Relaxed));
        let microseconds = |time: Duration| time.as_nanos() as f64 / 1e3;
        if let Some(span) = context.span(id)
            && let Some(Open { fields, entered }) = span.extensions().get()
        {
            self.append(&json!({
                "ph": "X",
                "ts": microseconds(*entered),
                "dur": microseconds(self.now() - *entered),
                "name": fields.get("name").and_then(Value::as_str).unwrap_or(span.name()),
                "cat": span.name(),
                "pid": self.rank,
                "tid": 1000 * self.rank + THREAD.with(|thread| *thread),
                "args": fields,
            }));
        }
    }
}

impl Visit for Open {
    fn record_str(&mut self, field: &Field, value: &str) {
        self.fields.insert(field.name().into(), value.into());
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.fields.insert(field.name().into(), value.into());
    }

    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.record_str(field, &format!("{value:?}"));
    }
}
