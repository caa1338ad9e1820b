"""Serve a folder, and open it in the system's headless Chromium."""  # noqa: INP001 - beside its scripts

import os
import shutil
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from playwright.sync_api import ConsoleMessage, Page, sync_playwright

# Software WebGPU may take many seconds a token.
TIMEOUT_MS = 30 * 60 * 1000
OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
SOFTWARE_WEBGPU = [
    "--enable-unsafe-webgpu",
    "--use-webgpu-adapter=swiftshader",
    "--enable-unsafe-swiftshader",
]


class Files(SimpleHTTPRequestHandler):
    """Static files, with the types that browsers require of modules."""

    extensions_map = {".js": "text/javascript", ".wasm": "application/wasm"}  # noqa: RUF012 - as in the base class

    def handle(self) -> None:
        """Let the browser hang up, as it does on a cancelled download."""
        with suppress(ConnectionError):
            super().handle()

    def log_message(self, format: str, *args: object) -> None:  # noqa: A002 - as in the base class
        """Log nothing."""


@contextmanager
def serve(folder: Path, handler: type[Files] = Files) -> Iterator[str]:
    """Serve a folder on a free local port, and give its URL, which ends in a slash."""
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(handler, directory=str(folder))) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/"
        finally:
            server.shutdown()


def executable() -> str:
    """Find Chromium by the variable CHROMIUM, or on the PATH."""
    names = [name] if (name := os.environ.get("CHROMIUM")) else ["chromium", "chromium-browser"]
    if path := next(filter(None, map(shutil.which, names)), None):
        return path
    message = f"There is no {names[0]}. Install Chromium, or set CHROMIUM to its path."
    raise SystemExit(message)


def watch(page: Page) -> list[str]:
    """Give a list that collects the errors and warnings of a page and of its workers."""
    problems: list[str] = []

    def note(level: str, text: str, url: str) -> None:
        problem = f"{level}: {text} ({url})"
        if level in {"error", "warning"} and problem not in problems:
            problems.append(problem)

    def on_console(message: ConsoleMessage) -> None:
        note(message.type, message.text, message.location["url"])

    def on_log(event: dict[str, Any]) -> None:
        entry = event["entry"]
        if entry["source"] == "worker":
            note(entry["level"], entry["text"], entry.get("url", ""))

    page.on("console", on_console)
    page.on("pageerror", lambda error: note("error", error.message, "uncaught"))
    page.on("crash", lambda _: note("error", "the tab crashed", page.url))
    # Playwright drops what the browser itself logs in a worker, such as WebGPU's validation errors.
    session = page.context.new_cdp_session(page)
    session.on("Log.entryAdded", on_log)
    session.send("Log.enable")
    return problems


@contextmanager
def launch(*, webgpu: bool) -> Iterator[tuple[Page, list[str]]]:
    """Give a page, with software WebGPU or with none, and the list of its problems so far."""
    # A persistent profile keeps storage on disk. Playwright's usual one keeps it in memory.
    with tempfile.TemporaryDirectory() as profile, sync_playwright() as playwright:
        context = playwright.chromium.launch_persistent_context(
            profile,
            executable_path=executable(),
            args=OFFLINE + (SOFTWARE_WEBGPU if webgpu else ["--disable-gpu"]),
        )
        try:
            context.set_default_timeout(TIMEOUT_MS)
            page = context.pages[0]
            yield page, watch(page)
        finally:
            context.close()
