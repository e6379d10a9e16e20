"""Checks that each folder includes only what the table in docs/architecture.md allows it.

usage: folders.py [ROOT]
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

# A public header is used under the rule of the folder that implements it. The rest are core's.
OWNERS = {
    "checkpoint": ("safetensors.h",),
    "engine": ("checkpoint.h", "config_file.h", "engine.h", "store.h"),
    "libtorch": ("libtorch.h", "process_group.h", "recompute.h"),
}
PUBLIC = "spillway"
FRAMEWORKS = ("ATen", "c10", "torch")
WITH_FRAMEWORK = ("libtorch", "python")


def read_rules(page: Path) -> dict[str, set[str]]:
    """What each folder may use. `spillway/` stands for every public header."""
    rows = re.findall(r"^\| `(\w+)/` \|.*\|(.*)\|$", page.read_text(), re.MULTILINE)
    rules: dict[str, set[str]] = {}
    for folder, uses in rows:
        above = set(rules) if "All of the above" in uses else set()
        public = {PUBLIC} if "public headers" in uses else set()
        rules[folder] = {folder} | above | public | (set(re.findall(r"\w+", uses)) & set(rules))
    return rules


def owner_of(header: str) -> str:
    return next((folder for folder, names in OWNERS.items() if header in names), "core")


def fault_of(source: Path, included: str, rules: dict[str, set[str]]) -> str | None:
    is_public = source.parts[0] == "include"
    folder = owner_of(source.name) if is_public else source.parts[0]
    top, _, rest = included.partition("/")
    if top in FRAMEWORKS and folder not in WITH_FRAMEWORK:
        return f"{folder}/ has to build without LibTorch"
    if "cuda" in included.lower() and not source.name.startswith("cuda_"):
        return "only files named cuda_* may use CUDA"
    if top == ".." or (is_public and top in rules):
        return "name a header by its folder, and in a public header only a public one"
    if top == PUBLIC and PUBLIC not in rules[folder]:
        top = owner_of(rest)
    if (top in rules or top in ("bench", "examples", "tests")) and top not in rules[folder]:
        return f"{folder}/ may not use {top}/"
    return None


def faults(root: Path) -> Iterator[str]:
    rules = read_rules(root / "docs/architecture.md")
    if "core" not in rules:
        yield "docs/architecture.md has no table of folders"
        return
    for folder in ("include", *rules):
        for path in sorted((root / folder).rglob("*")):
            if path.suffix not in (".h", ".cc"):
                continue
            source = path.relative_to(root)
            for number, line in enumerate(path.read_text().splitlines(), 1):
                if re.match(r"\s*#\s*(el)?if.*CUDA", line):
                    yield f"{source}:{number}: choose a back end by the files that are linked"
                found = re.match(r'\s*#\s*include\s*[<"](.+)[>"]', line)
                if found and (fault := fault_of(source, found[1], rules)):
                    yield f"{source}:{number}: {found[1]}: {fault}"


if __name__ == "__main__":
    checkout = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).resolve().parents[1]
    sys.exit("\n".join(faults(checkout)) or 0)
