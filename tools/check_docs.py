#!/usr/bin/env python3
"""Checks the README and docs/ against each other, and against the source."""

import math
import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
UNITS = {"": 1, "bytes": 1, "KiB": 1 << 10, "MiB": 1 << 20}
OBJECT_LIMITS = {
    "MODULE_SECTIONS": "MAX_SECTIONS",
    "MODULE_FUNCTIONS": "MAX_FUNCTIONS",
    "SYMBOL_BYTES": "MAX_SYMBOL_BYTES",
}


def read(*patterns: str) -> str:
    """The text of all the files that match."""
    return "\n".join(file.read_text() for pattern in patterns for file in ROOT.glob(pattern))


def prose(page: Path) -> str:
    """Without its blocks of code."""
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page: Path) -> set[str]:
    """As GitHub makes them of its headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), flags=re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links() -> Iterator[str]:
    """Each local link has a file and a heading, and the README lists each page."""
    for page in PAGES:
        for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                yield f"{page.name}: the link {link} leads nowhere"
    for page in PAGES[1:]:
        if f"(docs/{page.name})" not in read("README.md"):
            yield f"README.md does not list {page.name}"


def tests() -> Iterator[str]:
    """Each `module::name` in a table's last column is a test."""
    for page in ["promises.md", "cann-coverage.md"]:
        cells = " ".join(re.findall(r"\|([^|]*)\|$", read(f"docs/{page}"), flags=re.MULTILINE))
        for module, name in re.findall(r"`([a-z_:]+)::(\w+)`", cells):
            path = "tests/npud/" + module.replace("::", "/")
            rust = read(f"{path}.rs", f"{path}/mod.rs")
            is_rust = re.search(rf"test\b.*\]\n(#.*\n)*(async )?fn {name}\(", rust)
            is_conditional = f"] {module}::{name}," in read("tests/conditional/main.rs")
            python = "client/python/tests/" + module.replace("::", "/")
            is_python = f"def {name}(" in read(f"{python}.py")
            if not (is_rust or is_conditional or is_python):
                yield f"{page}: there is no test {module}::{name}"


def evaluate(expression: str) -> int:
    """Of a limit: a number, a shift, or a constant of the API's crate."""
    if name := re.fullmatch(r"npud_\w+::(\w+)", expression):
        source = read("proto/src/*.rs", "acl/object/src/*.rs")
        return evaluate(re.findall(rf"const {name[1]}: usize = (.*);", source)[0])
    number, *shifts = map(int, expression.split("<<"))
    return number * math.prod(1 << shift for shift in shifts)


def limits() -> Iterator[str]:
    """The table has each limit's value, and no other name."""
    rows = re.findall(r"\| ([\d,]+) ?(\w*) \| `(\w+)` \|", read("docs/limits.md"))
    stated = {name: int(number.replace(",", "")) * UNITS[unit] for number, unit, name in rows}
    constants = re.findall(r"const (\w+): Limit =\s*limit\(\s*([^,]+),", read("src/limits.rs"))
    actual = {name: evaluate(expression) for name, expression in constants}
    for name, constant in OBJECT_LIMITS.items():
        actual[name] = evaluate(f"npud_object::{constant}")
    for name in stated.keys() | actual.keys():
        if stated.get(name) != actual.get(name):
            yield f"limits.md: {name} is {actual.get(name)}, not {stated.get(name)}"


def names() -> Iterator[str]:
    """Each subcommand and setting is on its page."""
    commands = re.findall(r"^    ([A-Z]\w+)\(\w+::", read("src/cli/mod.rs"), flags=re.MULTILINE)
    settings = re.findall(r"^    pub (\w+):", read("src/config/options.rs"), flags=re.MULTILINE)
    for page, words in [
        ("running.md", {command.lower() for command in commands} - {"serve"}),
        ("running.md", {f"--{setting.replace('_', '-')}" for setting in settings}),
    ]:
        text = read(f"docs/{page}")
        yield from (f"{page} lacks `{it}`" for it in words if not re.search(f"`{it}[` ]", text))
        if not words:
            yield f"the source has changed, and nothing was found for {page}"


if __name__ == "__main__":
    sys.exit("\n".join(sorted([*links(), *tests(), *limits(), *names()])) or None)
