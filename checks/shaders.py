#!/usr/bin/env python3
"""Check the WGSL in CubeCL's logs: naga must translate it all, and Chromium must take WebGPU's.

The logs are a folder's `webgpu*.log`, of a device with WebGPU's default limits, and `planes*.log`.
"""

import argparse
import re
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

import chromium

KERNELS = Path(__file__).parent.parent / "kernels/src/device"
# The kernels for tensor cores, and those that only they launch, are never WGSL.
NATIVE_ONLY = re.compile(r"::(c?mma|wgmma|pad_rows|finish_sums|finish_layers)\b")
LOGGED = re.compile(r"^name: (cubequant::\S+)$.*?^```wgsl\n(.*?)^```", re.MULTILINE | re.DOTALL)
# Metal has no f64, so its devices refuse such tensors.
FOR_F64_TENSORS = re.compile(r"\bfn \w+_f64_")
LAUNCHED = re.compile(r"#\[cube\(launch.*?fn (\w+)", re.DOTALL)

# A device that asks for nothing has the default limits, and neither shader-f16 nor subgroups.
OPEN_DEVICE = """async () => {
  window.device = await (await navigator.gpu.requestAdapter()).requestDevice();
}"""
COMPILE = """async (code) => {
  device.pushErrorScope("validation");
  const module = device.createShaderModule({ code });
  device.createComputePipeline({ layout: "auto", compute: { module } });
  return (await device.popErrorScope())?.message;
}"""


def shaders(logs: Iterable[Path]) -> dict[str, str]:
    """Give the name of the kernel for each distinct source."""
    entries = (entry for log in logs for entry in log.read_text().split("[START_KERNEL"))
    return {found[2]: found[1] for found in map(LOGGED.search, entries) if found}


def uncovered(names: Iterable[str]) -> list[str]:
    """List the source's kernels that no test compiled."""
    modules = {name.rpartition("::")[0] for name in names}
    kernels: list[str] = []
    for path in sorted(KERNELS.rglob("*.rs")):
        module = path.relative_to(KERNELS).with_suffix("").as_posix()
        prefix = "cubequant::device::" + module.removesuffix("/mod").replace("/", "::")
        kernels += (f"{prefix}::{name}" for name in LAUNCHED.findall(path.read_text()))
    missing = (kernel for kernel in kernels if kernel not in modules)
    return [f"{kernel} never ran" for kernel in missing if not NATIVE_ONLY.search(kernel)]


def untranslated(sources: dict[str, str], naga: Path, folder: Path) -> list[str]:
    """List the shaders that naga cannot turn into MSL and HLSL."""
    files = [folder / f"shader.{language}" for language in ("wgsl", "hlsl", "metal")]
    failures = []
    for source, name in sources.items():
        files[0].write_text(source)
        command: list[Path | str] = [naga, "--metal-version", "2.4", "--shader-model", "60"]
        command += files[:2] if FOR_F64_TENSORS.search(source) else files
        run = subprocess.run(command, capture_output=True, text=True, check=False)  # noqa: S603 - the user names the program
        if run.returncode:
            failures.append(f"naga: {name}: {run.stderr[:500]}")
    return failures


def refused(sources: dict[str, str], folder: Path) -> list[str]:
    """List the shaders that Chromium refuses."""
    with chromium.serve(folder) as url, chromium.launch(webgpu=True) as (page, _):
        page.goto(url)
        page.evaluate(OPEN_DEVICE)
        errors = ((name, page.evaluate(COMPILE, source)) for source, name in sources.items())
        return [f"Chromium: {name}: {error[:500]}" for name, error in errors if error]


def main() -> None:
    """Print each failure, or the counts."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("naga", type=Path, help="naga's command")
    options = parser.parse_args()
    webgpu = shaders(options.folder.glob("webgpu*.log"))
    every = webgpu | shaders(options.folder.glob("planes*.log"))
    failures = uncovered(every.values())
    failures += untranslated(every, options.naga, options.folder)
    failures += refused(webgpu, options.folder)
    if failures or not webgpu:
        sys.exit("\n".join(failures) or "The logs have no shader for WebGPU.")
    sys.stdout.write(
        f"naga translates {len(every)} shaders of {len(set(every.values()))} kernels, "
        f"and Chromium takes the {len(webgpu)} for WebGPU's default limits.\n"
    )


if __name__ == "__main__":
    main()
