//! A hub with one repository, on the loopback address.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    io::{self, BufRead, BufReader, Write},
    net::{TcpListener, TcpStream},
    sync::{Arc, Mutex, MutexGuard},
    thread,
};

use serde_json::json;

pub const NAME: &str = "owner/model";

pub type Files = Vec<(&'static str, Vec<u8>)>;

/// What happens to one request.
#[derive(Clone, Copy, PartialEq)]
pub enum Mishap {
    /// No answer comes.
    Silence,
    /// Half of the body comes, and then nothing.
    Stall,
    /// Half of the body comes, and the connection is closed.
    Cut,
    Forbidden,
    /// The main branch moves to the next commit.
    Push,
}

#[derive(Default)]
pub struct State {
    pub commits: Vec<Files>,
    pub main: usize,
    /// The one that requests must have.
    pub token: Option<&'static str>,
    /// Every connection is closed at once.
    pub is_down: bool,
    /// Each happens once, to a request of this method whose path ends so.
    pub mishaps: Vec<(&'static str, &'static str, Mishap)>,
    pub requests: Vec<String>,
}

pub struct Hub {
    pub endpoint: String,
    state: Arc<Mutex<State>>,
}

pub fn hash(commit: usize) -> String {
    format!("{commit:040x}")
}

impl Hub {
    pub fn new(commits: Vec<Files>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let state = Arc::new(Mutex::new(State { commits, ..State::default() }));
        let shared = state.clone();
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let state = shared.clone();
                thread::spawn(move || serve(&stream, &state));
            }
        });
        Self { endpoint, state }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }
}

fn serve(mut stream: &TcpStream, state: &Mutex<State>) -> io::Result<()> {
    let lines = BufReader::new(stream).lines().map_while(Result::ok);
    let lines: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    let mut words = lines.iter().flat_map(|line| line.split([' ', '?']));
    let (Some(method), Some(path)) = (words.next(), words.next()) else { return Ok(()) };

    let mut state = state.lock().unwrap();
    state.requests.push(format!("{method} {path}"));
    if state.is_down {
        return Ok(());
    }
    let due =
        state.mishaps.iter().position(|mishap| mishap.0 == method && path.ends_with(mishap.1));
    let mishap = due.map(|place| state.mishaps.remove(place).2);
    let has = |token| lines.iter().any(|line| *line == format!("authorization: Bearer {token}"));
    let (status, commit, body) = match state.find(path) {
        _ if !state.token.is_none_or(has) => (401, 0, b"no token".to_vec()),
        _ if mishap == Some(Mishap::Forbidden) => (403, 0, b"forbidden".to_vec()),
        Some((commit, body)) => (200, commit, body),
        None => (404, 0, Vec::new()),
    };
    state.main += usize::from(mishap == Some(Mishap::Push));
    drop(state);

    if mishap != Some(Mishap::Silence) {
        let (commit, tag, length) = (hash(commit), tag(&body), body.len());
        let head = format!(
            "HTTP/1.1 {status} \r\nconnection: close\r\ncontent-length: {length}\r\n\
             etag: \"{tag}\"\r\nx-repo-commit: {commit}\r\n\r\n"
        );
        let sent = match mishap {
            _ if method == "HEAD" => 0,
            Some(Mishap::Stall | Mishap::Cut) => length / 2,
            _ => length,
        };
        stream.write_all(&[head.as_bytes(), &body[..sent]].concat())?;
    }
    if matches!(mishap, Some(Mishap::Silence | Mishap::Stall)) {
        // Until the client gives up.
        io::copy(&mut stream, &mut io::sink())?;
    }
    Ok(())
}

fn tag(bytes: &[u8]) -> String {
    let mut hasher = DefaultHasher::new();
    bytes.hash(&mut hasher);
    format!("{:040x}", hasher.finish())
}

impl State {
    /// The commit and the body for a path.
    fn find(&self, path: &str) -> Option<(usize, Vec<u8>)> {
        let (action, rest) = path.split_once(NAME)?.1.strip_prefix('/')?.split_once('/')?;
        let (revision, name) = rest.split_once('/').unwrap_or((rest, ""));
        // A commit's number is also a tag and a pull request.
        let number = revision.trim_start_matches('v').trim_start_matches("refs%2Fpr%2F");
        let commit = if revision == "main" { self.main } else { number.parse().ok()? };
        let mut files = self.commits.get(commit)?.iter();
        let listed = |(path, bytes): &(&str, Vec<u8>)| json!({ "type": "file", "path": path, "size": bytes.len(), "oid": tag(bytes) });
        let body = match action {
            "revision" => json!({ "id": NAME, "sha": hash(commit) }).to_string().into(),
            "tree" => serde_json::to_vec(&Vec::from_iter(files.map(listed))).ok()?,
            _ => files.find(|file| file.0 == name)?.1.clone(),
        };
        Some((commit, body))
    }
}
