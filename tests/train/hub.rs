//! Downloads, from a stand-in for the hub on a loopback port.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::{Arc, Mutex};

use crate::job::{Job, assert_same, fixture, pytorch};

const REPOSITORY: &str = "cache/models--lab--tiny";

/// Serves `lab/tiny`, whose `main` is `c0ffee`. Only that commit and `01d` have weights.
#[derive(Default)]
struct Hub {
    /// Each request for weights, with the byte at which it starts.
    requests: Vec<(String, usize)>,
    /// A transfer of weights breaks off after this many bytes, and never passes `last_byte`.
    burst: Option<usize>,
    last_byte: Option<usize>,
    ignores_ranges: bool,
}

impl Hub {
    fn answer(&mut self, head: &[String]) -> Option<Vec<u8>> {
        let (method, path) = head.first()?.strip_suffix(" HTTP/1.1")?.split_once(' ')?;
        let header = |name: &str| head.iter().find_map(|line| line.strip_prefix(name));
        let start =
            header("range: bytes=").map_or(Some(0), |it| it.strip_suffix('-')?.parse().ok())?;
        let file = path.strip_prefix("/lab/tiny/resolve/").and_then(|it| it.split_once('/'));
        let (mut status, mut body) = match file {
            _ if header("authorization: Bearer ") != Some("opensesame") => (401, Vec::new()),
            Some((_, "config.json")) => (200, fixture("gpt2-tiny/config.json")),
            Some((commit @ ("c0ffee" | "01d"), "model.safetensors")) => {
                self.requests.push((commit.to_owned(), start));
                (200, fixture("gpt2-tiny/model.safetensors"))
            }
            _ => (404, Vec::new()),
        };
        let (start, total) = (if self.ignores_ranges { 0 } else { start }, body.len());
        if start > 0 {
            (status, body) = body.get(start..).map_or((416, Vec::new()), |it| (206, it.into()));
        }
        let head = format!(
            "HTTP/1.1 {status} -\r\nx-repo-commit: c0ffee\r\ncontent-length: {}\r\n\
             content-range: bytes {start}-{}/{total}\r\nconnection: close\r\n\r\n",
            body.len(),
            total.saturating_sub(1),
        );
        let limits =
            [self.burst, self.last_byte.map(|last| last - start), (method == "HEAD").then_some(0)];
        limits.into_iter().flatten().for_each(|limit| body.truncate(limit));
        Some([head.into_bytes(), body].concat())
    }
}

fn job_with(hub: Hub) -> (Job, Arc<Mutex<Hub>>) {
    let (listener, hub) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(Mutex::new(hub)));
    let (job, served) = (job_at(&listener), hub.clone());
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let lines = BufReader::new(&stream).lines().map_while(Result::ok);
            let head: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
            let answer = served.lock().unwrap().answer(&head);
            let _ = stream.write_all(&answer.unwrap_or_default());
        }
    });
    (job, hub)
}

fn job_at(listener: &TcpListener) -> Job {
    let mut job = Job::new(1);
    job.environment = vec![
        ("HF_ENDPOINT", format!("http://{}", listener.local_addr().unwrap())),
        ("HF_HOME", job.path(".").display().to_string()),
        ("HF_HUB_CACHE", job.path("cache").display().to_string()),
        ("HF_TOKEN", "opensesame".into()),
        ("HF_HUB_OFFLINE", String::new()),
        ("NO_PROXY", "*".into()),
    ];
    job
}

fn put_in_cache(job: &Job, name: &str, contents: impl AsRef<[u8]>) {
    let name = format!("{REPOSITORY}/{name}");
    fs::create_dir_all(job.path(&name).parent().unwrap()).unwrap();
    job.write(&name, contents);
}

/// Trains from the hub, and returns the requests for weights that this took.
#[track_caller]
fn train(job: &Job, hub: &Mutex<Hub>) -> Vec<(String, usize)> {
    assert_same(&job.train("--model lab/tiny --steps 2"), &pytorch()[..2], 1e-4, "from the hub");
    std::mem::take(&mut hub.lock().unwrap().requests)
}

#[test]
fn a_model_is_downloaded_once_for_all_ranks() {
    let (mut job, hub) = job_with(Hub::default());
    job.environment.push(("HF_TOKEN", String::new()));
    job.fails("--model lab/tiny", 1, "status 401; the model does not exist, or needs HF_TOKEN");
    job.write("token", "opensesame\n");
    job.fails("--model lab/other", 1, "lab/other is not a folder, and the hub has no model");

    job.ranks = 3;
    assert_eq!(train(&job, &hub), [("c0ffee".into(), 0)]);
    assert!(job.path(&format!("{REPOSITORY}/snapshots/c0ffee/model.safetensors")).exists());
    assert_eq!(train(&job, &hub), []);
    job.environment.push(("HF_HUB_OFFLINE", "1".into()));
    job.train("--model lab/tiny --steps 1 --export out");
    job.fails("--model lab/other", 1, "HF_HUB_OFFLINE is set");
}

#[test]
fn a_broken_download_goes_on_where_it_stopped_in_this_run_or_the_next() {
    let (job, hub) =
        job_with(Hub { burst: Some(30_000), last_byte: Some(40_000), ..Hub::default() });
    job.fails("--model lab/tiny", 1, "the download failed");
    hub.lock().unwrap().last_byte = None;
    let starts = Vec::from_iter(train(&job, &hub).into_iter().map(|(_, start)| start));
    assert_eq!(starts, [0, 30_000, 40_000, 40_000, 70_000]);
}

#[test]
fn a_partial_file_that_cannot_be_continued_is_started_again() {
    for (ignores_ranges, length) in [(true, 1000), (false, 1 << 20)] {
        let (job, hub) = job_with(Hub { ignores_ranges, ..Hub::default() });
        put_in_cache(&job, "c0ffee-model.safetensors.incomplete", vec![7; length]);
        assert_eq!(train(&job, &hub)[0].1, length);
    }
}

#[test]
fn missing_files_come_from_the_commit_that_the_cache_has() {
    let (job, hub) = job_with(Hub::default());
    put_in_cache(&job, "refs/main", "01d");
    assert_eq!(train(&job, &hub), [("01d".into(), 0)]);
}

#[test]
fn a_cache_that_other_tools_filled_serves_offline() {
    let (mut job, hub) = job_with(Hub::default());
    job.environment.push(("HF_HUB_OFFLINE", "1".into()));
    put_in_cache(&job, "refs/main", "01d");
    put_in_cache(&job, "snapshots/01d/config.json", fixture("gpt2-tiny/config.json"));
    job.fails("--model lab/tiny", 1, "vocab.json is not in the cache");
    put_in_cache(&job, ".no_exist/01d/vocab.json", "");
    job.fails("--model lab/tiny", 1, "model.safetensors is not in the cache");
    put_in_cache(&job, "snapshots/01d/part", fixture("gpt2-tiny/model.safetensors"));
    put_in_cache(
        &job,
        "snapshots/01d/model.safetensors.index.json",
        r#"{"weight_map": {"": "part"}}"#,
    );
    assert_eq!(train(&job, &hub), []);
}

#[test]
fn a_hub_that_never_answers_is_given_up_on() {
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut job = job_at(&silent);
    job.ranks = 2;
    job.environment.push(("HF_HUB_DOWNLOAD_TIMEOUT", "1".into()));
    job.fails("--model lab/tiny", 1, "config.json failed: timeout");
}
