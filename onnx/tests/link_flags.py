#!/usr/bin/env python3
"""Reads Cargo's JSON messages, and prints rustc's flags for the named crates, one a line."""

import json
import sys
from pathlib import Path

flags = set()
for message in map(json.loads, sys.stdin):
    flags |= {f"-L{path}" for path in message.get("linked_paths", [])}
    for path in map(Path, message.get("filenames", [])):
        name = message["target"]["name"]
        if path.suffix == ".rlib" and name in sys.argv[1:]:
            flags |= {f"--extern={name}={path}", f"-Ldependency={path.parent}"}
sys.stdout.write("\n".join(sorted(flags)))
