"""Checks that each folder includes only what the table in docs/architecture.md allows it.

usage: folders.py [ROOT]
"""

import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

# A public header is used under the rule of the folder that implements it. The rest are core's.
OWNERS = {
    "checkpoint": ("safetensors.h",),
    "engine": ("checkpoint.h", "engine.h", "store.h"),
    "libtorch": ("libtorch.h", "process_group.h", "recompute.h"),
}
PUBLIC = "spillway"
FRAMEWORKS = ("ATen", "c10", "torch")
WITH_FRAMEWORK = ("libtorch", "python")


@dataclass
class Rules:
    """What each top folder may use, and all folders in their order."""

    uses: dict[str, set[str]]
    order: list[Path]


def read_rules(page: Path) -> Rules:
    """In `uses`, `spillway` stands for every public header."""
    rules = Rules({}, [])
    for name, text in re.findall(r"^\| `([\w/]+)/` \|.*\|(.*)\|$", page.read_text(), re.MULTILINE):
        rules.order.append(Path(name))
        top = Path(name).parts[0]
        above = set(rules.uses)
        named = above if "All of the above" in text else above & set(re.findall(r"\w+", text))
        public = {PUBLIC} if "public headers" in text else set()
        rules.uses.setdefault(top, {top}).update(named, public)
    return rules


def owner_of(header: str) -> str:
    return next((folder for folder, names in OWNERS.items() if header in names), "core")


def fault_within(folder: Path, used: Path, order: list[Path]) -> str | None:
    if used in order and order.index(used) > order.index(folder):
        return f"{folder}/ comes before {used}/, and may not use it"
    return None


def fault_of(source: Path, included: str, rules: Rules) -> str | None:
    is_public = source.parts[0] == "include"
    folder = owner_of(source.name) if is_public else source.parts[0]
    top, _, rest = included.partition("/")
    if top in FRAMEWORKS and folder not in WITH_FRAMEWORK:
        return f"{folder}/ has to build without LibTorch"
    if "cuda" in included.lower() and not source.name.startswith("cuda_"):
        return "only files named cuda_* may use CUDA"
    if top == ".." or (is_public and top in rules.uses):
        return "name a header by its folder, and in a public header only a public one"
    if top == folder:
        return fault_within(source.parent, Path(included).parent, rules.order)
    if top == PUBLIC and PUBLIC not in rules.uses[folder]:
        top = owner_of(rest)
    if top in (*rules.uses, "bench", "examples", "tests") and top not in rules.uses[folder]:
        return f"{folder}/ may not use {top}/"
    return None


def faults(root: Path) -> Iterator[str]:
    rules = read_rules(root / "docs/architecture.md")
    if "core" not in rules.uses:
        yield "docs/architecture.md has no table of folders"
        return
    for folder in ("include", *rules.uses):
        for path in sorted((root / folder).rglob("*")):
            if path.suffix not in (".h", ".cc"):
                continue
            source = path.relative_to(root)
            if folder != "include" and source.parent not in rules.order:
                yield f"{source}:1: its folder is not in the table of docs/architecture.md"
                continue
            for number, line in enumerate(path.read_text().splitlines(), 1):
                if re.match(r"\s*#\s*(el)?if.*CUDA", line):
                    yield f"{source}:{number}: choose a back end by the files that are linked"
                found = re.match(r'\s*#\s*include\s*[<"](.+)[>"]', line)
                if found and (fault := fault_of(source, found[1], rules)):
                    yield f"{source}:{number}: {found[1]}: {fault}"


if __name__ == "__main__":
    checkout = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).resolve().parents[1]
    sys.exit("\n".join(faults(checkout)) or 0)
