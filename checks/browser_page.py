#!/usr/bin/env python3
"""Run the example's page in headless Chromium, and compare its greedy tokens with a native run's.

`COMMAND MODEL_FILE BACKEND LIMIT PROMPT` must print one JSON object, with the keys `tokens`, `text`
and `tokens_per_second`.
"""

import argparse
import json
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from http import HTTPStatus
from pathlib import Path

import chromium
from playwright.sync_api import Page

BACKENDS = {"flex": "Flex (CPU)", "wgpu": "WebGPU"}
PROMPT = "What is the capital of France, and what is it known for?"
LONG_PROMPT = "Write a long story about a lighthouse keeper and her cat."
MARKUP = "<img src=x onerror=alert(1)>"
SPEED_TOKENS = 128
SPEED_RUNS = 3
MEGABYTE = 1_000_000
# The browser logs the requests that are meant to fail, and the page's look for a default model.
FAILING_URLS = ("/model.gguf)", "/missing.gguf)", "/cut.gguf)")

RECORD_PROGRESS = """() => {
  window.seen = [];
  const [stage, amount] = ["stage", "amount"].map((id) => document.getElementById(id));
  new MutationObserver(() => seen.push(`${stage.textContent} ${amount.textContent}`))
    .observe(amount, { childList: true });
}"""
# A click from outside the page could come after a fast model has finished.
STOP_AT_FIRST_PIECE = """() => new MutationObserver((_, observer) => {
  if (!document.querySelector(".reply[aria-busy]")?.textContent) return;
  observer.disconnect();
  document.getElementById("stop").click();
}).observe(document.getElementById("log"), { childList: true, subtree: true })"""
STORED_FILES = """async () => {
  const root = await navigator.storage.getDirectory();
  return Array.fromAsync((await root.getDirectoryHandle("burn-cubequant-downloads")).keys());
}"""


@dataclass(frozen=True)
class Answer:
    """A reply. Two are equal if their tokens and their text are."""

    tokens: list[int]
    text: str
    speed: float = field(compare=False)
    ending: str = field(default="", compare=False)


class Flaky(chromium.Files):
    """Static files, and two downloads that never finish."""

    def do_GET(self) -> None:  # noqa: N802 - as in the base class
        """Break off `cut.gguf`, and stall `stalled.gguf`, which has no length."""
        if self.path not in {"/cut.gguf", "/stalled.gguf"}:
            super().do_GET()
            return
        self.send_response(HTTPStatus.OK)
        if self.path == "/cut.gguf":
            self.send_header("Content-Length", str(2 * MEGABYTE))
        self.end_headers()
        self.wfile.write(bytes(MEGABYTE))
        if self.path == "/stalled.gguf":
            self.rfile.read()


def require(condition: object, failure: str) -> None:
    """End the check unless the condition holds."""
    if not condition:
        sys.exit(f"FAILED: {failure}")


def say(line: str) -> None:
    """Print at once, since a run may take minutes."""
    sys.stdout.write(f"{line}\n")
    sys.stdout.flush()


def native(command: list[str], model: Path, backend: str, limit: int, prompt: str) -> Answer:
    """Run the native program, on one thread as in the browser."""
    output = subprocess.check_output(  # noqa: S603 - the user names the program
        [*command, str(model), backend, str(limit), prompt],
        env=os.environ | {"RAYON_NUM_THREADS": "1"},
    )
    result = json.loads(output)
    return Answer(result["tokens"], result["text"], result["tokens_per_second"])


@dataclass(frozen=True)
class Tab:
    """The page, as its user works it."""

    page: Page
    url: str

    def text(self, selector: str) -> str:
        """Give the text of the last such element."""
        return str(self.page.locator(selector).last.text_content())

    def visit(self, backend: str, query: str = "") -> None:
        """Open the page afresh."""
        self.page.goto(f"{self.url}?backend={backend}&greedy=1{query}")

    def start_download(self, url: str) -> None:
        """Type a URL and submit it."""
        self.page.fill("#url", url)
        self.page.click("#download")

    def load(self, source: Path | str) -> str:
        """Pick a file or download a URL, and give the page's error, if there is one."""
        if isinstance(source, Path):
            self.page.set_input_files("#file", source)
        else:
            self.start_download(source)
        self.page.wait_for_selector("#busy", state="hidden")
        return self.text("#error")

    def load_good(self, source: Path | str, backend: str) -> None:
        """Load a model, which must then run on this backend."""
        error = self.load(source)
        require(not error, error)
        running = self.text("#running")
        require(running == BACKENDS[backend], f"the page runs on {running}, not on {backend}")

    def ask(self, message: str, limit: int) -> Answer:
        """Send a message, and wait for the whole reply."""
        self.page.fill("#limit", str(limit))
        self.page.fill("#message", message)
        self.page.click("#send")
        self.page.wait_for_selector("#stop", state="hidden")
        require(not self.text("#error"), self.text("#error"))
        data = self.page.locator(".reply").last.evaluate("reply => ({ ...reply.dataset })")
        tokens = json.loads(data["tokens"])
        return Answer(tokens, self.text(".reply"), float(data["speed"]), data["ending"])

    def compare(self, label: str, expected: Answer, limit: int) -> None:
        """Require the native run's answer to the fixed prompt."""
        actual = self.ask(PROMPT, limit)
        require(actual.tokens, f"{label}: there are no tokens")
        require(actual == expected, f"{label}:\n  page   {actual}\n  native {expected}")
        gpu = f", GPU {self.text('#gpu')}" if self.page.is_visible("#gpu") else ""
        say(
            f"{label}: {len(actual.tokens)} tokens equal the native run's, "
            f"{actual.speed:.2f} tokens/s, heap {self.text('#heap')}{gpu}"
        )


@contextmanager
def browse(url: str, *, webgpu: bool) -> Iterator[Tab]:
    """Give a tab whose console must stay free of surprises."""

    def expected(problem: str) -> bool:
        if "Failed to load resource" in problem:
            return problem.endswith(FAILING_URLS)
        return not webgpu and problem.startswith("warning") and "adapter" in problem.lower()

    with chromium.launch(webgpu=webgpu) as (page, problems):
        try:
            yield Tab(page, url)
        finally:
            # After a failure too, since they often give its cause.
            surprises = [problem for problem in problems if not expected(problem)]
            sys.stderr.writelines(f"{problem}\n" for problem in surprises)
        require(not surprises, "the console has errors or warnings")


def check_bad_files(tab: Tab, model: Path, folder: Path) -> None:
    """Require a message, as text, for each bad file."""
    with model.open("rb") as file:
        half = file.read(model.stat().st_size // 2)
    html = b"<!doctype html><title>Sign in</title>"
    cases: dict[Path | str, str] = {"missing.gguf": "404", "cut.gguf": "broke off"}
    for name, content in {"empty.gguf": b"", f"{MARKUP}.gguf": html, "half.gguf": half}.items():
        (folder / name).write_bytes(content)
        cases[folder / name] = name
    for source, words in cases.items():
        error = tab.load(source)
        require(words in error, f"{source} gave the message {error!r}")
        require(not tab.page.locator("img").count(), "an error was shown as markup")
        say("  " + error.replace("\n", " "))


def check_cancel(tab: Tab) -> None:
    """Cancel a download of unknown length, which a second tab must have left alone."""
    tab.start_download("stalled.gguf")
    tab.page.wait_for_selector("#amount:text-is('1.0 MB'), #error:not(:empty)")
    stored = tab.page.evaluate(STORED_FILES)
    require(stored, f"the download is not on disk. {tab.text('#error')}")
    with tab.page.context.new_page() as other:
        other.goto(tab.url)
        other.evaluate("import('./storage.js').then((storage) => storage.removeLeftovers())")
    require(tab.page.evaluate(STORED_FILES) == stored, "a second tab deleted the download")
    tab.page.click("#cancel")
    tab.page.wait_for_selector("#busy", state="hidden")
    require(not tab.text("#error"), f"cancelling gave the message {tab.text('#error')!r}")


def check_download(tab: Tab, url: str, backend: str) -> None:
    """Load from a URL, with progress, and leave nothing in storage."""
    tab.page.evaluate(RECORD_PROGRESS)
    tab.load_good(url, backend)
    seen = tab.page.evaluate("seen")
    for stage in ("Downloading", "Loading"):
        shown = any(line.startswith(stage) and line.endswith("%)") for line in seen)
        require(shown, f"{stage} showed no progress")
    require(not tab.page.evaluate(STORED_FILES), "a download was left in storage")


def check_stop(tab: Tab) -> None:
    """Stop midway, go on with a message that has markup, and start a new conversation."""
    tab.page.evaluate(STOP_AT_FIRST_PIECE)
    stopped = tab.ask(LONG_PROMPT, SPEED_TOKENS)
    require(stopped.ending == "Stopped" and stopped.text, f"Stop gave {stopped}")
    after = tab.ask(MARKUP, 2)
    require(after.ending in {"Limit", "Finished"}, f"the message after Stop gave {after}")
    as_text = tab.text(".user") == MARKUP and not tab.page.locator("img").count()
    require(as_text, "a message was shown as markup")
    tab.page.click("#forget")
    require(not tab.text("#log"), "the new conversation shows the old one")


def check(options: argparse.Namespace, url: str, folder: Path, backend: str) -> None:
    """Run every model on a backend, and take the first through the page's other paths."""
    first, limit = options.models[0], options.tokens
    expected = {m: native(options.native, m, backend, limit, PROMPT) for m in options.models}
    with browse(url, webgpu=backend == "wgpu") as tab:
        for model, answer in expected.items():
            tab.visit(backend)
            tab.load_good(model, backend)
            tab.compare(f"{model.name} on {backend}, picked", answer, limit)

        # Flex's browser has no WebGPU, so "best" must fall back.
        tab.visit("best" if backend == "flex" else backend)
        check_bad_files(tab, first, folder)
        check_cancel(tab)
        check_download(tab, "served.gguf", backend)
        check_stop(tab)
        tab.compare(f"{first.name} on {backend}, by URL and after Stop", expected[first], limit)


def time_flex(options: argparse.Namespace, url: str) -> None:
    """Time the native program and the page in turn, so that both meet the same load."""
    with browse(url, webgpu=False) as tab:
        for model in options.models:
            tab.visit("flex")
            tab.load_good(model, "flex")
            natives, pages = [], []
            for _ in range(SPEED_RUNS):
                natives.append(native(options.native, model, "flex", SPEED_TOKENS, LONG_PROMPT))
                pages.append(tab.ask(LONG_PROMPT, SPEED_TOKENS))
                tab.page.click("#forget")
            outside, inside = (statistics.median(a.speed for a in run) for run in (natives, pages))
            say(
                f"{model.name}: native on one thread {outside:.1f} tokens/s "
                f"({len(natives[0].tokens)} tokens), page {inside:.1f} tokens/s "
                f"({len(pages[0].tokens)} tokens), ratio {inside / outside:.2f}, "
                f"heap {tab.text('#heap')}"
            )


def main() -> None:
    """Serve the site beside the first model, and run the checks or the timing."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("site", type=Path, help="the built folder, with index.html and pkg/")
    parser.add_argument("models", type=Path, nargs="+", metavar="MODEL_FILE")
    parser.add_argument("--native", type=shlex.split, required=True, metavar="COMMAND")
    parser.add_argument("--backend", choices=BACKENDS, help="check only this one")
    parser.add_argument("--tokens", type=int, default=16, help="how many to compare (default 16)")
    parser.add_argument("--speed", action="store_true", help="only time Flex against native")
    options = parser.parse_args()
    require(options.tokens > 0, "--tokens must be at least 1")
    for path in (options.site / "index.html", options.site / "pkg/web_chat.js", *options.models):
        require(path.is_file(), f"there is no {path}")

    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        for path in options.site.iterdir():
            (folder / path.name).symlink_to(path.resolve())
        (folder / "served.gguf").symlink_to(options.models[0].resolve())
        with chromium.serve(folder, Flaky) as url:
            if options.speed:
                time_flex(options, url)
                return
            for backend in [options.backend] if options.backend else BACKENDS:
                check(options, url, folder, backend)
    say("The page passes.")


if __name__ == "__main__":
    main()
