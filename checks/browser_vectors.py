#!/usr/bin/env python3
"""Run the conformance vectors and the layers in headless Chromium, on WebGPU and on Flex."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import chromium

VECTORS = Path(__file__).parent.parent / "tests/conformance"

# CubeCL asks for all that the adapter has, so the adapter shows only the default limits and
# these features.
SHOW_DEFAULTS = """async (requiredFeatures) => {
  const device = await (await navigator.gpu.requestAdapter()).requestDevice({ requiredFeatures });
  for (const key of ["limits", "features"]) {
    Object.defineProperty(GPUAdapter.prototype, key, { get: () => device[key] });
  }
}"""
RUN = """([backend, names]) => new Promise(async (resolve, reject) => {
  window.onPanic = (message) => reject(new Error(message));
  const { default: init, check } = await import("./pkg/browser.js");
  await init();
  const read = async (name) => [name, await (await fetch(`vectors/${name}`)).arrayBuffer()];
  check(backend, new Map(await Promise.all(names.map(read)))).then(resolve, reject);
})"""


def check(url: str, backend: str) -> None:
    """End the program unless this backend passes."""
    names = [path.name for path in VECTORS.iterdir() if path.is_file()]
    with chromium.launch(webgpu=backend == "wgpu") as (page, problems):
        page.goto(url)
        if backend == "wgpu":
            page.evaluate(SHOW_DEFAULTS, ["timestamp-query"])
        try:
            summary = json.loads(page.evaluate(RUN, [backend, names]))
        finally:
            sys.stderr.writelines(f"{problem}\n" for problem in problems)
    cases = json.loads((VECTORS / "cases.json").read_text())["cases"]
    if problems or summary["passed"] != len(cases):
        sys.exit("\n".join([f"FAILED on {backend}", *summary["failures"]]))
    sys.stdout.write(f"{backend}: the layers and all {len(cases)} vectors pass\n")
    sys.stdout.flush()


def check_no_timestamps(url: str) -> None:
    """Require an error, where CubeCL would panic."""
    with chromium.launch(webgpu=True) as (page, _):
        page.goto(url)
        page.evaluate(SHOW_DEFAULTS, [])
        message = page.evaluate(f"({RUN})(['wgpu', []]).catch((error) => error.message)")
    if not ("not available" in message and "timestamp-query" in message):
        sys.exit(f"FAILED: an adapter without timestamps gave {message}")


def main() -> None:
    """Serve the module beside the vectors, and check each backend."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("package", type=Path, help="the folder that has browser.js")
    parser.add_argument("--backend", choices=["flex", "wgpu"], help="check only this one")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        (folder / "index.html").write_text('<!doctype html><link rel="icon" href="data:,">')
        (folder / "pkg").symlink_to(options.package.resolve())
        (folder / "vectors").symlink_to(VECTORS.resolve())
        with chromium.serve(folder) as url:
            for backend in [options.backend] if options.backend else ["flex", "wgpu"]:
                check(url, backend)
            check_no_timestamps(url)


if __name__ == "__main__":
    main()
