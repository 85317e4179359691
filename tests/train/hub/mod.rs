//! Downloads, and the cache that they go to.

mod server;

use std::fs;
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use crate::job::{Job, assert_same, fixture, pytorch};
use server::{Answer, NEWEST, Request, Server, WEIGHTS, hash};

const MODEL: &str = "--model lab/tiny --data tokens.bin --parallel data";
const OLDER: &str = "01d0000000000000000000000000000000000000";

fn job_at(endpoint: &str) -> Job {
    let mut job = Job::new(1);
    let tokens = fixture("corpus.txt").into_iter().flat_map(|byte| [byte, 0]);
    job.write("tokens.bin", Vec::from_iter(tokens));
    let unset =
        ["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HUB_OFFLINE", "HF_TOKEN", "HF_TOKEN_PATH"];
    job.environment = unset.map(|name| (name, String::new())).into();
    let home = job.path("home").display().to_string();
    job.environment.extend([("HF_ENDPOINT", endpoint.into()), ("HF_HOME", home)]);
    job.environment.extend([("NO_PROXY", "127.0.0.1".into()), ("no_proxy", "127.0.0.1".into())]);
    job
}

/// With a hub that `trouble` may answer in place of.
fn job_with(mut trouble: impl FnMut(&Request) -> Option<Answer> + Send + 'static) -> (Job, Server) {
    let hub =
        Server::start(move |request| trouble(request).unwrap_or_else(|| Answer::usual(request)));
    (job_at(&hub.url), hub)
}

fn in_cache(job: &Job, name: &str) -> PathBuf {
    job.path("home/hub/models--lab--tiny").join(name)
}

fn put_in_cache(job: &Job, name: &str, contents: impl AsRef<[u8]>) {
    fs::create_dir_all(in_cache(job, name).parent().unwrap()).unwrap();
    fs::write(in_cache(job, name), contents).unwrap();
}

fn blobs(job: &Job) -> Vec<String> {
    let entries = in_cache(job, "blobs").read_dir().unwrap();
    entries.map(|it| it.unwrap().file_name().into_string().unwrap()).collect()
}

#[track_caller]
fn train(job: &Job) {
    assert_same(&job.train(&format!("{MODEL} --steps 1")), &pytorch()[..1], 1e-4, "from the hub");
}

#[test]
fn a_model_is_downloaded_once_for_all_ranks_into_pythons_layout() {
    let (mut job, hub) = job_with(|_| None);
    job.ranks = 3;
    train(&job);
    assert_eq!(hub.transfers(), [0]);
    let weights = in_cache(&job, &format!("snapshots/{NEWEST}/{WEIGHTS}"));
    assert_eq!(weights.read_link().unwrap(), PathBuf::from("../../blobs").join(hash(WEIGHTS)));
    assert_eq!(fs::read_to_string(in_cache(&job, "refs/main")).unwrap(), NEWEST);
    let mode = |path: PathBuf| path.metadata().unwrap().permissions().mode();
    assert_eq!(mode(weights), mode(job.path("corpus.txt")));

    job.ranks = 1;
    train(&job);
    job.environment.push(("HF_HUB_OFFLINE", "1".into()));
    job.fails("--model lab/other", 1, "HF_HUB_OFFLINE is set");
    assert_eq!(hub.requests().len(), 0);
}

#[test]
fn the_hubs_reason_reaches_the_user() {
    for (status, code, message) in [
        (403, "GatedRepo", "You are not in the authorized list"),
        (404, "RepoNotFound", "Repository not found"),
        (401, "", "Invalid credentials in Authorization header"),
    ] {
        let refusal = move || Answer::bare(status).with("x-error-code", code);
        let (job, _) = job_with(move |_| Some(refusal().with("x-error-message", message)));
        job.fails(MODEL, 1, message);
    }
}

#[test]
fn only_the_hubs_own_bytes_enter_the_cache() {
    type Harm = fn(&mut Answer);
    let harms: [(Harm, &str); 4] = [
        (|answer| *answer.body.last_mut().unwrap() ^= 1, "its hash is not"),
        (|answer| answer.body.push(0), "its size is"),
        (|answer| answer.body.clear(), "its size is"),
        (|answer| answer.status = 403, "status 403"),
    ];
    for (name, (harm, cause)) in ["config.json", WEIGHTS, WEIGHTS, WEIGHTS].into_iter().zip(harms) {
        let (job, _) = job_with(move |request| {
            let mut answer = Answer::usual(request);
            request.gets(name).then(|| harm(&mut answer)).map(|()| answer)
        });
        job.fails(MODEL, 1, cause);
        assert!(!blobs(&job).iter().any(|blob| blob.starts_with(&hash(name))), "{cause}");
    }
}

#[test]
fn a_busy_hub_is_asked_again() {
    let mut statuses = vec![429, 500, 502, 503, 504];
    let (job, _) = job_with(move |request| {
        let status = request.path.ends_with(WEIGHTS).then(|| statuses.pop())??;
        Some(Answer::bare(status).with("retry-after", 0))
    });
    train(&job);
}

#[test]
fn a_404_is_remembered_only_if_the_hub_means_it() {
    let (mut job, _) = job_with(|it| it.path.ends_with(WEIGHTS).then(|| Answer::bare(404)));
    job.fails(MODEL, 1, "the hub has no model.safetensors");

    // Here the listing shows which 404 to believe.
    let mut is_first = true;
    let mirror = Server::start(move |request| {
        let entry = |path| serde_json::json!({"type": "file", "oid": "", "size": 1, "path": path});
        let listing = serde_json::to_vec(&["config.json", WEIGHTS].map(entry)).unwrap();
        match Answer::usual(request) {
            _ if request.path.contains("/tree/") => Answer { body: listing, ..Answer::bare(200) },
            answer if answer.status == 404 || std::mem::take(&mut is_first) => Answer::bare(404),
            answer => answer,
        }
    });
    job.environment.push(("HF_ENDPOINT", mirror.url.clone()));
    train(&job);
}

#[test]
fn a_broken_download_goes_on_where_it_stopped_in_this_run_or_the_next() {
    let mut cuts = [30_000, 10_000, 0, 0, 0, 30_000].into_iter();
    let (job, hub) = job_with(move |request| {
        request.gets(WEIGHTS).then(|| Answer { cut: cuts.next(), ..Answer::usual(request) })
    });
    job.fails(MODEL, 1, "fetching model.safetensors");
    train(&job);
    assert_eq!(hub.transfers(), [0, 30_000, 40_000, 40_000, 40_000, 40_000, 70_000]);
    assert_eq!(blobs(&job).len(), 2);
}

#[test]
fn a_partial_file_that_cannot_be_continued_is_started_again() {
    for (ignores_ranges, starts) in [(true, &[1000][..]), (false, &[1000, 0])] {
        let (job, hub) = job_with(move |request| {
            ignores_ranges.then(|| Answer::usual(&Request { start: 0, ..request.clone() }))
        });
        put_in_cache(&job, &format!("{NEWEST}-{WEIGHTS}.incomplete"), [7; 1000]);
        train(&job);
        assert_eq!(hub.transfers(), starts);
    }
}

#[test]
fn the_token_goes_to_the_hub_alone_and_only_if_allowed() {
    let store = Server::start(|request| match request.path.strip_prefix("/first") {
        Some(rest) => Answer::bare(302).with("location", rest),
        None => Answer { headers: Vec::new(), ..Answer::usual(request) },
    });
    let url = store.url.clone();
    let (mut job, hub) = job_with(move |request| {
        let answer = Answer::bare(302).with("location", format!("{url}/first{}", request.path));
        let answer = answer.with("x-linked-etag", hash(WEIGHTS)).with("x-xet-hash", "0");
        request.path.ends_with(WEIGHTS).then_some(answer)
    });
    fs::create_dir(job.path("home")).unwrap();
    job.write("home/token", "saved\n");
    job.write("other", "other\n");
    job.environment.push(("HOME", job.path("").display().to_string()));
    for (variable, value, token) in [
        ("HF_HUB_DISABLE_XET", "0", Some("saved")),
        ("HF_TOKEN_PATH", "nowhere", None),
        ("HF_TOKEN_PATH", "~/other", Some("other")),
        ("HF_TOKEN", "given\n", Some("given")),
        ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1", None),
    ] {
        job.environment.push((variable, value.into()));
        train(&job);
        assert!(hub.requests().iter().all(|it| it.token.as_deref() == token), "{variable}");
        let tokens = Vec::from_iter(store.requests().into_iter().map(|it| it.token));
        assert!(!tokens.is_empty() && tokens.iter().all(Option::is_none), "{tokens:?}");
        fs::remove_dir_all(job.path("home/hub")).unwrap();
    }
}

#[test]
fn xet_can_be_turned_off_and_a_proxy_on() {
    let proxy = Server::start(|request| Answer::usual(request).with("x-xet-hash", "0"));
    let closed = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let mut job = job_at(&format!("http://{closed}"));
    job.environment.extend([("NO_PROXY", String::new()), ("no_proxy", String::new())]);
    job.environment.extend([("HTTP_PROXY", proxy.url.clone()), ("HF_HUB_DISABLE_XET", "1".into())]);
    train(&job);
}

#[test]
fn missing_files_come_from_the_commit_that_the_cache_has() {
    let (job, hub) = job_with(|_| None);
    put_in_cache(&job, "refs/main", OLDER);
    train(&job);
    assert!(hub.requests().iter().all(|it| it.path.contains(OLDER)));

    let (job, _) = job_with(|request| {
        Some(Answer::usual(&Request {
            path: request.path.replace(OLDER, "main"),
            ..request.clone()
        }))
    });
    put_in_cache(&job, "refs/main", OLDER);
    job.fails(MODEL, 1, "the hub answers for commit");
}

#[test]
fn a_cache_that_other_tools_filled_serves_offline_and_when_the_hub_is_shut() {
    let (mut job, _) = job_with(|_| Some(Answer::bare(403)));
    put_in_cache(&job, "refs/main", OLDER);
    let put = |name, contents| put_in_cache(&job, &format!("snapshots/{OLDER}/{name}"), contents);
    put("config.json", fixture("gpt2-tiny/config.json"));
    job.fails(MODEL, 1, "status 403");
    put("part.safetensors", fixture("gpt2-tiny/model.safetensors"));
    put("model.safetensors.index.json", r#"{"weight_map": {"": "part.safetensors"}}"#.into());
    train(&job);
    job.environment.push(("HF_HUB_OFFLINE", "1".into()));
    train(&job);
}

#[test]
fn a_downloader_that_is_stopped_is_not_waited_for() {
    let (job, _) = job_with(|_| None);
    let locks = job.path("home/hub/.locks/models--lab--tiny");
    fs::create_dir_all(&locks).unwrap();
    let held = fs::File::create(locks.join(hash(WEIGHTS) + ".lock")).unwrap();
    held.lock().unwrap();
    train(&job);
}

#[test]
fn a_hub_that_never_answers_is_given_up_on() {
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut job = job_at(&format!("http://{}", silent.local_addr().unwrap()));
    job.environment.push(("HF_HUB_DOWNLOAD_TIMEOUT", "0.1".into()));
    job.fails(MODEL, 1, "failed: timeout");
}
