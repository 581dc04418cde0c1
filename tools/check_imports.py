#!/usr/bin/env python3
"""Checks that the layers of src/, and the groups in each layer, import each other only one way."""

import re
import sys
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from pathlib import Path

SOURCE = Path(__file__).resolve().parent.parent / "src"
# For each folder whose children must form no cycle, an order that they must also keep, top first.
ORDERS = {
    "": "cli rpc broker device",
    "broker": "admin command sets share memory lease access",
    "device": "host exec command memory chip turns",
    "cli": "",
}

Module = tuple[str, ...]


def paths_in(file: Path) -> Iterator[Module]:
    """Yield each path into this crate that the file names, starting from the crate's root."""
    code = re.sub(r"//.*|^#\[cfg\(test\)\]\nmod \w+ \{[\s\S]*", "", file.read_text(), flags=re.M)
    if "tonic::" in code and file.relative_to(SOURCE).parts[0] in ("broker", "device"):
        sys.exit(f"{file} uses tonic, which belongs in src/rpc")
    # Expand `a::{b, c}` to `a::b, a::c`, from the innermost braces outwards.
    while group := re.search(r"([\w:]+::)\{([^{}]*)\}", code):
        code = code.replace(group[0], ",".join(group[1] + it.strip() for it in group[2].split(",")))
    here = module_of(file)
    for start, rest in re.findall(r"\b(crate::|(?:super::)+)([\w:]+)", code):
        base = () if start == "crate::" else here[: len(here) - start.count("super")]
        yield (*base, *rest.split("::"))


def module_of(file: Path) -> Module:
    """Return the path of the file's module."""
    return tuple(it for it in file.relative_to(SOURCE).with_suffix("").parts if it != "mod")


def check(folder: str, order: list[str]) -> None:
    """Fail if the folder's children form a cycle, or import from the folder's own module."""
    parent = Path(folder).parts
    children = {path.stem for path in (SOURCE / folder).iterdir()} - {"mod", "main", "lib"}
    graph: dict[str, set[str]] = {child: set() for child in children}
    for upper, lower in pairwise(order):
        graph[upper].add(lower)
    for file in (SOURCE / folder).rglob("*.rs"):
        child = "".join(module_of(file)[len(parent) :][:1])
        if child not in children or "test" in file.stem:
            continue
        for path in paths_in(file):
            if path[: len(parent)] != parent or path == parent:
                continue
            graph[child] |= {path[len(parent)]} - {child}
            if parent and path[len(parent)] not in children:
                sys.exit(f"{file} imports {'::'.join(path)} from the top of its layer")
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        sys.exit(f"src/{folder} has an import cycle: {' > '.join(reversed(error.args[1]))}")


if __name__ == "__main__":
    for name, layers in ORDERS.items():
        check(name, layers.split())
