//! Requests to the hub, each of which ends when that falls silent.

use std::io;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures::stream::LocalBoxStream;
use futures::{FutureExt, StreamExt, TryStreamExt};
use hf_hub::repository::RepoTreeEntry;
use hf_hub::{HFClient, HFError, HFRepository, RepoTypeModel};
use reqwest::header::{ACCEPT_ENCODING, RANGE};
use reqwest::redirect::Policy;
use reqwest::{Method, Response, StatusCode, Url};
use tokio::runtime::Runtime;

use super::failure::{Failure, with_causes};
use super::variables;
use crate::hub::repository::cache::{MAIN, is_hex};

/// How long the hub may be silent in one attempt, unless a variable says otherwise.
const TIMEOUT: Duration = Duration::from_secs(20);
const MOST_REDIRECTS: usize = 10;
/// Given no token, `hf-hub` looks for one by rules of its own. It cannot send this one.
const NO_TOKEN: &str = "\n";

/// Its `Debug` leaves out the token.
#[derive(derive_more::Debug)]
#[debug("Client({})", self.endpoint())]
pub(super) struct Client {
    id: String,
    endpoint: Url,
    token: Option<String>,
    repository: HFRepository<RepoTypeModel>,
    /// It follows no redirects.
    direct: reqwest::Client,
    patience_for_headers: Duration,
    patience: Duration,
    has_answered: AtomicBool,
}

/// What the hub says that a file is.
pub(super) struct Description {
    pub name: String,
    pub commit: String,
    pub size: Option<u64>,
    /// In hex: the SHA-256 of a large file, or git's SHA-1 of a small one.
    pub hash: Option<String>,
    is_in_xet: bool,
}

/// A file's bytes from `start` on.
pub(super) struct Body<'a> {
    pub start: u64,
    client: &'a Client,
    chunks: LocalBoxStream<'a, Result<Vec<u8>, Failure>>,
}

impl Client {
    pub fn new(id: &str) -> Result<Client, String> {
        let given = variables::text("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
        let endpoint = Url::parse(&given).ok().filter(|it| it.scheme().starts_with("http"));
        let endpoint = endpoint.ok_or(format!("HF_ENDPOINT is `{given}`, not a web address"))?;
        let http = |redirects| {
            let agent = concat!("oarlock/", env!("CARGO_PKG_VERSION"));
            let built = reqwest::Client::builder().user_agent(agent).redirect(redirects).build();
            built.map_err(|cause| format!("no request can be made: {}", with_causes(&cause)))
        };
        // `reqwest` drops the token on the way to another host, but sends it if that redirects to
        // itself.
        let home = endpoint.origin();
        let guarded = Policy::custom(move |attempt| {
            let (next, last) = (attempt.url().origin(), attempt.previous().last().map(Url::origin));
            match next != home && last == Some(next) {
                true => attempt.stop(),
                false => Policy::limited(MOST_REDIRECTS).redirect(attempt),
            }
        });
        let token = variables::token()?;
        let hub = HFClient::builder()
            .endpoint(given)
            .token(token.as_deref().unwrap_or(NO_TOKEN))
            .client(http(guarded)?)
            .retry_max_attempts(0)
            .build()
            .map_err(|cause| cause.to_string())?;
        let (owner, name) = hf_hub::split_id(id);
        let patience = variables::seconds("HF_HUB_DOWNLOAD_TIMEOUT")?;
        let either = variables::seconds("HF_HUB_ETAG_TIMEOUT")?.into_iter().chain(patience);
        Ok(Client {
            id: id.to_owned(),
            endpoint,
            token,
            repository: hub.model(owner, name),
            direct: http(Policy::none())?,
            patience_for_headers: either.min().unwrap_or(TIMEOUT),
            patience: patience.unwrap_or(TIMEOUT),
            has_answered: AtomicBool::new(false),
        })
    }

    /// Without any password that `HF_ENDPOINT` holds.
    pub fn endpoint(&self) -> String {
        self.endpoint.origin().ascii_serialization()
    }

    pub fn has_answered(&self) -> bool {
        self.has_answered.load(Ordering::Relaxed)
    }

    /// A large file's hash is in the answer that redirects to its store. `hf-hub` reads only the
    /// store's answer, which lacks it.
    pub fn describe(&self, revision: &str, name: &str) -> Result<Description, Failure> {
        let mut commit = None;
        let answer = self.send(Method::HEAD, self.url(revision, name), 0, |answer| {
            let told = header(answer, "x-repo-commit").filter(|it| is_hex(it));
            commit = commit.take().or(told.map(String::from));
            header(answer, "x-linked-etag").is_some()
        })?;
        let (status, header) = (answer.status(), |name| header(&answer, name));
        let failure = (!status.is_success() && !status.is_redirection()).then(|| refusal(&answer));
        if matches!(failure, None | Some(Failure::NotFound { .. })) {
            self.has_answered.store(true, Ordering::Relaxed);
        }
        let commit = commit.unwrap_or(revision.to_owned());
        if revision != MAIN && commit != revision {
            let cause = format!("the hub answers for commit {commit}, not {revision}");
            return Err(Failure::CommitGone(cause));
        }
        let tag = header("x-linked-etag").or(header("etag")).map(|it| it.trim_start_matches("W/"));
        let hash = tag.map(|it| it.trim_matches('"').to_ascii_lowercase());
        let own_length = header("content-length").filter(|_| status.is_success());
        let description = Description {
            name: name.to_owned(),
            commit,
            size: header("x-linked-size").or(own_length).and_then(|it| it.parse().ok()),
            hash: hash.filter(|it| is_hex(it) && [40, 64].contains(&it.len())),
            is_in_xet: header("x-xet-hash").is_some(),
        };
        failure.map_or(Ok(description), Err)
    }

    /// The file from byte `start` on, or all of it if the hub will not send a part.
    pub fn open(&self, file: &Description, start: u64) -> Result<Body<'_>, Failure> {
        // `hf-hub` cannot be told to leave Xet alone, and does not tell whether a range was heeded.
        if start > 0 || file.is_in_xet && variables::is_on("HF_HUB_DISABLE_XET") {
            return self.open_directly(file, start);
        }
        let request = self.repository.download_file_stream();
        let request = request.filename(&file.name).revision(&file.commit).send();
        match wait(self.patience, request.map(Ok::<_, Failure>))? {
            Ok((_, chunks)) => Ok(Body {
                start,
                client: self,
                chunks: chunks.map_ok(Vec::from).err_into().boxed_local(),
            }),
            // The store has redirected to itself, or has signed its address for GET alone.
            Err(HFError::Http { context } | HFError::Forbidden { context })
                if Url::parse(&context.url).is_ok_and(|url| !self.is_hub(&url)) =>
            {
                self.open_directly(file, start)
            }
            Err(error) => Err(error.into()),
        }
    }

    /// The paths of the files in a folder.
    pub fn list(&self, commit: &str, folder: &str) -> Result<Vec<String>, Failure> {
        let entries = self.repository.list_tree().revision(commit).path_in_repo(folder).send()?;
        let entries: Vec<_> = wait(self.patience_for_headers, entries.try_collect())?;
        let path = |entry| match entry {
            RepoTreeEntry::File { path, .. } => Some(path),
            _ => None,
        };
        Ok(entries.into_iter().filter_map(path).collect())
    }

    fn open_directly(&self, file: &Description, start: u64) -> Result<Body<'_>, Failure> {
        let answer =
            self.send(Method::GET, self.url(&file.commit, &file.name), start, |_| false)?;
        let range = header(&answer, "content-range").unwrap_or_default();
        let start = match answer.status() {
            StatusCode::OK => 0,
            StatusCode::PARTIAL_CONTENT if range.starts_with(&format!("bytes {start}-")) => start,
            StatusCode::PARTIAL_CONTENT | StatusCode::RANGE_NOT_SATISFIABLE if start > 0 => {
                return self.open(file, 0);
            }
            _ => return Err(refusal(&answer)),
        };
        let chunks = answer.bytes_stream().map_ok(Vec::from).err_into().boxed_local();
        Ok(Body { start, client: self, chunks })
    }

    /// Follows redirects until an answer `suffices`.
    fn send(
        &self,
        method: Method,
        mut url: Url,
        start: u64,
        mut suffices: impl FnMut(&Response) -> bool,
    ) -> Result<Response, Failure> {
        let patience =
            if method == Method::HEAD { self.patience_for_headers } else { self.patience };
        for _ in 0..MOST_REDIRECTS {
            let mut request = self.direct.request(method.clone(), url.clone());
            if let Some(token) = self.token.as_ref().filter(|_| self.is_hub(&url)) {
                request = request.bearer_auth(token);
            }
            if start > 0 {
                request = request.header(RANGE, format!("bytes={start}-"));
            }
            let answer =
                wait(patience, async { request.header(ACCEPT_ENCODING, "identity").send().await })?;
            if suffices(&answer) || !answer.status().is_redirection() {
                return Ok(answer);
            }
            let next = header(&answer, "location").and_then(|location| url.join(location).ok());
            url = next.ok_or_else(|| refusal(&answer))?;
        }
        Err(Failure::Refused("the redirects go on without end".into()))
    }

    fn url(&self, revision: &str, name: &str) -> Url {
        let mut url = self.endpoint.clone();
        if let Ok(mut path) = url.path_segments_mut() {
            let file = ["resolve", revision].into_iter().chain(name.split('/'));
            path.pop_if_empty().extend(self.id.split('/').chain(file));
        }
        url
    }

    fn is_hub(&self, url: &Url) -> bool {
        url.origin() == self.endpoint.origin()
    }
}

impl Body<'_> {
    pub fn chunk(&mut self) -> Result<Option<Vec<u8>>, Failure> {
        wait(self.client.patience, self.chunks.try_next())
    }
}

/// Runs a future on this thread, which may be one of the program's own asynchronous runtime.
fn wait<T>(
    patience: Duration,
    future: impl Future<Output = Result<T, impl Into<Failure>>>,
) -> Result<T, Failure> {
    static RUNTIME: LazyLock<io::Result<Runtime>> = LazyLock::new(|| {
        tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()
    });
    let _inside = RUNTIME.as_ref().map_err(|cause| Failure::Refused(cause.to_string()))?.enter();
    let future = tokio::task::unconstrained(tokio::time::timeout(patience, future));
    match futures::executor::block_on(future) {
        Ok(outcome) => outcome.map_err(Into::into).inspect(|_| crate::report_progress()),
        Err(_) => Err(Failure::Broken(format!(
            "timeout: the hub was silent for {patience:?}; HF_HUB_DOWNLOAD_TIMEOUT and \
             HF_HUB_ETAG_TIMEOUT set the limit"
        ))),
    }
}

fn refusal(answer: &Response) -> Failure {
    let header = |name| header(answer, name);
    let pause = header("retry-after").and_then(|it| it.parse().ok()).map(Duration::from_secs);
    Failure::of_answer(answer.status(), header("x-error-code"), header("x-error-message"), pause)
}

fn header<'a>(answer: &'a Response, name: &str) -> Option<&'a str> {
    str::from_utf8(answer.headers().get(name)?.as_bytes()).ok()
}
