"""Finds the code samples of the manual. `samples.py OUT.cc` writes those in C++ as one source."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def samples(language: str) -> Iterator[tuple[Path, str]]:
    for page in PAGES:
        yield from (
            (page, text) for tag, text in FENCE.findall(page.read_text()) if tag == language
        )


def as_one_source() -> str:
    includes, functions = ['#include "tests/docs/given.h"'], []
    for index, (page, text) in enumerate(samples("cpp")):
        includes += re.findall(r"^#include .*", text, re.MULTILINE)
        # Without its launch parameters, a CUDA kernel is a plain function.
        body = re.sub(r"^#include .*|<<<.*>>>", "", text, flags=re.MULTILINE)
        functions.append(f"int sample_{index}_of_{page.stem}() {{\n{body}return 0;\n}}\n")
    return "\n".join(includes + functions)


if __name__ == "__main__":
    source, output = as_one_source(), Path(sys.argv[1])
    # A change to the prose then costs no compilation.
    if not output.exists() or output.read_text() != source:
        output.write_text(source)
