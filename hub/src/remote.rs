//! Asking the hub for a repository's files, with the time-outs that `huggingface_hub` documents.

use std::{
    env, fs,
    sync::mpsc::{self, RecvTimeoutError, Sender},
    thread,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use hf_hub::{
    HFClient, HFError, HFRepositorySync, HFResult, RepoTypeModel,
    progress::{DownloadEvent, ProgressEvent, ProgressHandler},
    repository::RepoTreeEntry,
};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde_json::json;

use super::{
    cache::{Commit, is_hash},
    is_set,
};

const RETRIES: usize = 3;
const ETAG_TIMEOUT: &str = "HF_HUB_ETAG_TIMEOUT";

type Repository = HFRepositorySync<RepoTypeModel>;

pub struct Remote(Repository);

impl Remote {
    pub fn new(name: &str) -> Result<Self> {
        let http = reqwest::Client::builder()
            .user_agent(concat!("cubequant/", env!("CARGO_PKG_VERSION")))
            .read_timeout(timeout("HF_HUB_DOWNLOAD_TIMEOUT")?)
            .build()?;
        let client = HFClient::builder().client(http).retry_max_attempts(RETRIES).build_sync()?;
        let (owner, model) = hf_hub::split_id(name);
        Ok(Self(client.model(owner, model)))
    }

    /// The commit that a revision is at now.
    pub fn commit(&self, revision: &str) -> Result<Commit> {
        let revision = revision.to_owned();
        let info = self.ask(move |repository, _watcher| {
            repository.info().revision(revision).expand(vec!["sha".to_owned()]).send()
        })?;
        let hash = info.sha.unwrap_or_default();
        ensure!(is_hash(&hash), "expected the hash of a commit, got {hash:?}");
        let revision = hash.clone();
        let entries = self.ask(move |repository, _watcher| {
            repository.list_tree().revision(revision).recursive(true).send()
        })?;
        let files = entries.into_iter().filter_map(|entry| match entry {
            RepoTreeEntry::File { path, size, oid, .. } => {
                Some((path, json!({ "size": size, "blob_id": oid })))
            }
            RepoTreeEntry::Directory { .. } => None,
        });
        Ok(Commit { hash, files: files.collect() })
    }

    /// Puts a file into the cache, unless it is there. hf-hub retries a request, but not a transfer
    /// that breaks off.
    pub fn download(&self, commit: &Commit, file: &str) -> Result<()> {
        let size = commit.files.get(file).and_then(|listing| listing["size"].as_u64());
        let size = size.with_context(|| format!("it has no file {file:?}"))?;
        let mut retries = 0;
        loop {
            let Err(error) = self.download_once(&commit.hash, file, size) else { return Ok(()) };
            match error.downcast_ref::<HFError>() {
                // Another program is downloading it.
                Some(HFError::CacheLockTimeout { .. }) => {}
                None | Some(HFError::Request { .. } | HFError::Xet { .. }) if retries < RETRIES => {
                    retries += 1
                }
                _ => return Err(error.context(format!("cannot download {}", file.escape_debug()))),
            }
        }
    }

    fn download_once(&self, hash: &str, file: &str, size: u64) -> Result<()> {
        let (hash, file) = (hash.to_owned(), file.to_owned());
        let path = self.ask(move |repository, watcher| {
            watcher.bar.set_message(file.escape_debug().to_string());
            repository.download_file().filename(file).revision(hash).progress(watcher).send()
        })?;
        // hf-hub caches whatever body comes, even that of an error.
        let actual = path.metadata()?.len();
        if actual != size {
            fs::remove_file(path.canonicalize()?)?;
            bail!("expected {size} bytes, got {actual}");
        }
        Ok(())
    }

    /// Abandons a request that has neither finished nor begun its transfer within the time-out. It
    /// runs on a thread, because hf-hub fetches metadata with a separate client that never times out.
    fn ask<T: Send + 'static>(
        &self,
        request: impl FnOnce(Repository, Watcher) -> HFResult<T> + Send + 'static,
    ) -> Result<T> {
        let (repository, patience) = (self.0.clone(), timeout(ETAG_TIMEOUT)?);
        let (started, start) = mpsc::channel();
        let watcher = Watcher::new(started)?;
        let worker = thread::spawn(move || request(repository, watcher));
        if start.recv_timeout(patience) == Err(RecvTimeoutError::Timeout) {
            bail!("the hub did not answer in {patience:?}; {ETAG_TIMEOUT} sets that time");
        }
        Ok(worker.join().map_err(|_| anyhow!("the hub's client panicked"))??)
    }
}

fn timeout(variable: &str) -> Result<Duration> {
    let text = env::var(variable).unwrap_or_default();
    let seconds = if text.is_empty() { Ok(0) } else { text.trim().parse::<u32>() };
    let seconds = seconds.map_err(|_| anyhow!("{variable}: expected seconds, got {text:?}"))?;
    Ok(Duration::from_secs(if seconds == 0 { 10 } else { seconds.into() }))
}

/// Tells when a transfer starts, and shows how far it is.
struct Watcher {
    started: Sender<()>,
    bar: ProgressBar,
}

impl Watcher {
    fn new(started: Sender<()>) -> Result<Self> {
        let style = ProgressStyle::with_template("{bar:30} {bytes}/{total_bytes} {wide_msg}")?;
        let is_hidden = is_set("HF_HUB_DISABLE_PROGRESS_BARS");
        let bar = if is_hidden { ProgressBar::hidden() } else { ProgressBar::no_length() };
        Ok(Self { started, bar: bar.with_style(style).with_finish(ProgressFinish::AndClear) })
    }
}

impl ProgressHandler for Watcher {
    fn on_progress(&self, event: &ProgressEvent) {
        match event {
            ProgressEvent::Download(DownloadEvent::Start { total_bytes, .. }) => {
                _ = self.started.send(());
                self.bar.set_length(*total_bytes);
            }
            ProgressEvent::Download(DownloadEvent::Progress { files }) => {
                files.iter().for_each(|file| self.bar.set_position(file.bytes_completed));
            }
            _ => {}
        }
    }
}
