#!/usr/bin/env python3
"""List the public items of both crates, from the pages that `cargo doc` wrote.

`docs/public-api.txt` is this list, and `.ci/run` compares the two.
"""

import html
import re
import sys
from collections.abc import Iterator
from pathlib import Path

CRATES = ("cubequant", "burn_cubequant")
SIGNATURE = re.compile(r'<(pre|h3|h4) class="(?:rust item-decl|code-header)">(.*?)</\1>', re.DOTALL)
# These list what holds for every type, and other crates' items.
FOREIGN = re.compile(r'<h2 id="(?:blanket-implementations|deref-methods)')
# Traits that stable Rust cannot name, or that are of no consequence.
UNNAMED = re.compile(r"\b(?:Freeze|StructuralPartialEq|(?:Unsafe)?Unpin|(?:Ref)?UnwindSafe) for ")


def plain(markup: str) -> str:
    """Give a signature on one line, as it is written in Rust."""
    markup = re.sub(r"<summary.*?</summary>", "", markup).replace("<div", " <div")
    text = " ".join(html.unescape(re.sub(r"<[^>]*>", "", markup)).split())
    return text.replace("( ", "(").replace(", )", ")").replace(" ⓘ", "")


def signatures(page: str) -> Iterator[str]:
    """Give an item's declaration, its own methods, and the traits that it has."""
    for tag, markup in SIGNATURE.findall(FOREIGN.split(page)[0]):
        text = plain(markup)
        if tag == "pre":
            # A trait's methods follow, each with a heading of its own.
            yield text.partition(" {")[0] if text.startswith("pub trait") else text
        elif re.match(r"pub |impl.* for ", text) and not UNNAMED.search(text):
            yield text


def trait_methods(page: str) -> Iterator[str]:
    """Give what a trait declares, without the copies under its implementations."""
    declared = re.split(r'<h2 id="(?:foreign-impls|implementors)"', page)[0]
    if '<h2 id="implementors"' in page:
        yield from (plain(markup) for tag, markup in SIGNATURE.findall(declared) if tag == "h4")


def listing(folder: Path) -> Iterator[str]:
    """Give the lines for one crate."""
    for index in sorted(folder.rglob("index.html")):
        exports = re.findall(r"<code>(pub use .*?)</code>", index.read_text(encoding="utf-8"))
        module = "::".join(index.parent.relative_to(folder.parent).parts)
        yield from (f"{module}: {plain(export)}" for export in exports)
    items = (folder / "all.html").read_text(encoding="utf-8").partition("List of all items")[2]
    for link, name in re.findall(r'<li><a href="([^"#]*)">(.*?)</a>', items):
        page = (folder / link).read_text(encoding="utf-8")
        yield f"{folder.name}::{plain(name)}"
        # Sorted, so that moving code changes nothing.
        yield from sorted(f"    {line}" for line in [*signatures(page), *trait_methods(page)])


def main() -> None:
    """Print the list for the folder that is named, or for `target/doc`."""
    docs = Path(sys.argv[1] if len(sys.argv) > 1 else "target/doc")
    for crate in CRATES:
        sys.stdout.writelines(f"{line}\n" for line in listing(docs / crate))


if __name__ == "__main__":
    main()
