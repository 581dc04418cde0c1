#!/usr/bin/env python3
"""Checks that the modules of src/ import one way: down the layers, and never in a circle."""

import re
import sys
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from pathlib import Path

SOURCE = Path(__file__).resolve().parent.parent / "src"
# Below these is the crate npud-acl, which Cargo keeps from importing them.
LAYERS = ["cli", "rpc", "broker", "device"]
WITHOUT_TONIC = ["broker", "device"]


def imports_of(file: Path, modules: set[str]) -> set[str]:
    """The top-level modules that it names, and `tonic` if it names that."""
    code = re.sub(r"//.*", "", file.read_text())
    depth = len(file.relative_to(SOURCE).parts) - (file.name == "mod.rs")
    root = rf"(?:crate::|(?<!::)(?:super::){{{depth}}})"
    named = set(re.findall(rf"{root}(\w+)", code)) & modules
    for group in re.findall(rf"{root}\{{([^;]*)\}};", code):
        named |= set(re.findall(r"(?:^|,)\s*(\w+)", re.sub(r"\{[^}]*\}", "", group))) & modules
    return named | set(re.findall(r"\b(tonic)::", code))


def main() -> None:
    """Fail with the circle, or with the file that should not know gRPC."""
    modules = {path.stem for path in SOURCE.iterdir()} - {"main", "lib"}
    graph: dict[str, set[str]] = {module: set() for module in modules}
    for upper, lower in pairwise(LAYERS):
        graph[upper].add(lower)
    for file in SOURCE.rglob("*.rs"):
        if (module := file.relative_to(SOURCE).parts[0].removesuffix(".rs")) in modules:
            imports = imports_of(file, modules) - {module}
            if "tonic" in imports and module in WITHOUT_TONIC:
                sys.exit(f"{file} uses tonic, which belongs in src/rpc")
            graph[module] |= imports
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        sys.exit(f"These import each other in a circle: {' > '.join(reversed(error.args[1]))}")


if __name__ == "__main__":
    main()
