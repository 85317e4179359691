//! Downloads, from a stand-in for the hub on a loopback port.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::{Arc, Mutex};

use crate::job::{Job, assert_same, fixture, pytorch};

/// Serves `lab/tiny`, and logs each request. The first transfer of the weights breaks off.
fn serve() -> (String, Arc<Mutex<Vec<String>>>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = format!("http://{}", listener.local_addr().unwrap());
    let log = Arc::new(Mutex::new(Vec::new()));
    let requests = log.clone();
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let lines = BufReader::new(&stream).lines().map_while(Result::ok);
            let head: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
            let Some(request) = head.first().and_then(|line| line.strip_suffix(" HTTP/1.1")) else {
                continue;
            };
            let repeated = log.lock().unwrap().iter().any(|earlier| earlier == request);
            log.lock().unwrap().push(request.to_owned());
            let name = request.split_once("/lab/tiny/resolve/main/").map_or("", |(_, name)| name);
            let (status, body) = match name {
                _ if !head.iter().any(|line| line.ends_with("Bearer opensesame")) => {
                    (401, Vec::new())
                }
                "config.json" | "model.safetensors" => (200, fixture(&format!("gpt2-tiny/{name}"))),
                _ => (404, Vec::new()),
            };
            let sent = match name {
                _ if request.starts_with("HEAD") => 0,
                "model.safetensors" if !repeated => body.len() / 2,
                _ => body.len(),
            };
            let headers = format!(
                "x-repo-commit: c0ffee\r\ncontent-length: {}\r\nconnection: close",
                body.len()
            );
            let _ = write!(stream, "HTTP/1.1 {status} -\r\n{headers}\r\n\r\n");
            let _ = stream.write_all(&body[..sent]);
        }
    });
    (endpoint, requests)
}

#[test]
fn a_model_is_downloaded_once_and_whole() {
    let (endpoint, requests) = serve();
    let mut job = Job::new(1);
    let cache = job.path("cache").display().to_string();
    job.environment = vec![("HF_ENDPOINT", endpoint), ("HF_HUB_CACHE", cache)];
    job.environment.extend(
        [("HF_TOKEN", ""), ("HF_HUB_OFFLINE", ""), ("NO_PROXY", "*")]
            .map(|(name, it)| (name, it.into())),
    );
    job.fails("--model lab/tiny", 1, "status 401; the model does not exist, or needs HF_TOKEN");

    job.environment.push(("HF_TOKEN", "opensesame".into()));
    job.fails(
        "--model lab/other",
        1,
        "lab/other is not a folder, and the hub has no model of that name",
    );
    job.fails("--model lab/tiny", 1, "model.safetensors: the download failed");

    let partial = job.path("cache/models--lab--tiny/download.incomplete");
    assert!(!partial.exists());
    std::fs::write(&partial, [0; 1 << 20]).unwrap();

    job.ranks = 3;
    requests.lock().unwrap().retain(|request| request.ends_with("model.safetensors"));
    assert_same(&job.train("--model lab/tiny"), &pytorch(), 1e-4, "downloaded");
    assert_eq!(*requests.lock().unwrap(), ["GET /lab/tiny/resolve/main/model.safetensors"; 2]);
    assert!(job.path("cache/models--lab--tiny/snapshots/c0ffee/model.safetensors").exists());
    assert!(!partial.exists(), "what a killed download left is still there");

    job.environment.push(("HF_HUB_OFFLINE", "1".into()));
    assert_same(&job.train("--model lab/tiny"), &pytorch(), 1e-4, "offline");
    job.fails("--model lab/other", 1, "HF_HUB_OFFLINE is set");
}

#[test]
fn a_hub_that_never_answers_is_given_up_on() {
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut job = Job::new(2);
    job.environment = vec![
        ("HF_ENDPOINT", format!("http://{}", silent.local_addr().unwrap())),
        ("HF_HUB_CACHE", job.path("cache").display().to_string()),
        ("HF_HUB_DOWNLOAD_TIMEOUT", "1".into()),
        ("HF_HUB_OFFLINE", String::new()),
        ("NO_PROXY", "*".into()),
    ];
    job.fails("--model lab/tiny", 1, "config.json failed: timeout");
}
