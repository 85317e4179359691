//! A stand-in for the hub, on a loopback port.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::{Arc, Mutex};

use aws_lc_rs::digest::{SHA1_FOR_LEGACY_USE_ONLY as SHA1, SHA256, digest};

use crate::job::fixture;

pub const NEWEST: &str = "c0ffee0000000000000000000000000000000000";
pub const WEIGHTS: &str = "model.safetensors";

#[derive(Debug, Clone)]
pub struct Request {
    pub method: String,
    pub path: String,
    pub token: Option<String>,
    pub start: usize,
}

#[derive(Default)]
pub struct Answer {
    pub status: u16,
    pub headers: Vec<(&'static str, String)>,
    pub body: Vec<u8>,
    /// The connection is closed after so many bytes of the body.
    pub cut: Option<usize>,
}

pub struct Server {
    pub url: String,
    requests: Arc<Mutex<Vec<Request>>>,
}

impl Server {
    pub fn start(mut answer: impl FnMut(&Request) -> Answer + Send + 'static) -> Server {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let requests = Arc::new(Mutex::new(Vec::new()));
        let log = requests.clone();
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let lines = BufReader::new(&stream).lines().map_while(Result::ok);
                let head: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
                let Some(request) = Request::parse(&head) else { continue };
                log.lock().unwrap().push(request.clone());
                let _ = stream.write_all(&answer(&request).encode(&request));
            }
        });
        Server { url, requests }
    }

    /// Those since the last call.
    pub fn requests(&self) -> Vec<Request> {
        std::mem::take(&mut self.requests.lock().unwrap())
    }

    /// The byte at which each transfer of the weights has started since the last call.
    pub fn transfers(&self) -> Vec<usize> {
        self.requests().iter().filter(|it| it.gets(WEIGHTS)).map(|it| it.start).collect()
    }
}

impl Request {
    pub fn gets(&self, name: &str) -> bool {
        self.method == "GET" && self.path.ends_with(name)
    }

    fn parse(head: &[String]) -> Option<Request> {
        let (method, path) = head.first()?.strip_suffix(" HTTP/1.1")?.split_once(' ')?;
        let header = |name: &str| head.iter().find_map(|line| line.strip_prefix(name));
        let start = header("range: bytes=").unwrap_or("0-").strip_suffix('-')?.parse().ok()?;
        let token = header("authorization: Bearer ").map(String::from);
        Some(Request { method: method.into(), path: path.into(), token, start })
    }
}

impl Answer {
    pub fn bare(status: u16) -> Answer {
        Answer { status, ..Answer::default() }
    }

    pub fn with(mut self, name: &'static str, value: impl ToString) -> Answer {
        self.headers.push((name, value.to_string()));
        self
    }

    /// What the hub says for `lab/tiny`, which is the same at every commit.
    pub fn usual(request: &Request) -> Answer {
        let file = request.path.split_once("/lab/tiny/resolve/");
        let Some((revision, name)) = file.and_then(|(_, rest)| rest.split_once('/')) else {
            return Answer::bare(404).with("x-error-code", "RepoNotFound");
        };
        let answer = match name {
            "config.json" | WEIGHTS => {
                let (whole, start) = (fixture(&format!("gpt2-tiny/{name}")), request.start);
                let range = format!("bytes {start}-{}/{}", whole.len() - 1, whole.len());
                let status = if start > 0 { 206 } else { 200 };
                let answer = Answer { body: whole[start..].into(), ..Answer::bare(status) };
                answer.with("etag", format!("\"{}\"", hash(name))).with("content-range", range)
            }
            _ => Answer::bare(404).with("x-error-code", "EntryNotFound"),
        };
        answer.with("x-repo-commit", if revision == "main" { NEWEST } else { revision })
    }

    fn encode(self, request: &Request) -> Vec<u8> {
        let Answer { status, headers, mut body, cut } = self;
        let headers =
            String::from_iter(headers.iter().map(|(name, it)| format!("{name}: {it}\r\n")));
        let length = body.len();
        body.truncate(if request.method == "HEAD" { 0 } else { cut.unwrap_or(length) });
        let head = format!("HTTP/1.1 {status} -\r\n{headers}content-length: {length}\r\n");
        [head.as_bytes(), b"connection: close\r\n\r\n", &body].concat()
    }
}

pub fn hash(name: &str) -> String {
    let file = fixture(&format!("gpt2-tiny/{name}"));
    let hash = match name {
        WEIGHTS => digest(&SHA256, &file),
        _ => digest(&SHA1, &[format!("blob {}\0", file.len()).as_bytes(), &file].concat()),
    };
    hash.as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}
