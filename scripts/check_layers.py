"""Checks the #include lines of the given files, named from the checkout's root, against the library's layers."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

# A folder of src/ includes only itself and the rows above it.
ROWS = (
    ("base",),
    ("os",),
    ("compat",),
    ("config",),
    ("cpu",),
    ("device", "cluster"),
    ("launch", "comm"),
    ("graph",),
    ("precision", "data", "logging", "checkpoint"),
    ("parallel", "optim"),
    ("step",),
    ("state",),
    ("fabric",),
)
ROW_OF = {layer: row for row, layers in enumerate(ROWS) for layer in layers}

INCLUDE = re.compile(r'\s*#\s*include\s*([<"])([^>"]+)[>"]')
C10D = re.compile(r"(^|/)(c10d|gloo)/")
CUDA = re.compile(r"(^|/)(cuda|cudnn|cublas|nccl)", re.IGNORECASE)
UMBRELLAS = ("torch/torch.h", "torch/all.h")


def public_header_problem(header: str, quoted: bool) -> str | None:
    if quoted:
        return "public headers include each other as <heddle/x.h>, and no private header"
    if header in UMBRELLAS:
        return "it would cost every user 20 seconds per file; include the narrow headers"
    if CUDA.search(header):
        return "public headers must compile without CUDA"
    return None


def source_problem(layer: str, header: str, quoted: bool) -> str | None:
    target = header.split("/")[0]
    if not quoted:
        return 'write private headers as "layer/file.h"' if target in ROW_OF else None
    if target not in ROW_OF or ".." in header:
        return 'write private headers as "layer/file.h" and all others in angle brackets'
    if target != layer and ROW_OF[target] >= ROW_OF[layer]:
        allowed = [name for name, row in ROW_OF.items() if row < ROW_OF[layer]]
        return f"src/{layer} may include only: {', '.join([*allowed, layer])}"
    return None


def include_problem(file: Path, header: str, quoted: bool) -> str | None:
    if C10D.search(header) and not file.is_relative_to("src/comm") and not file.is_relative_to("tests"):
        return "only src/comm includes c10d"
    if file.is_relative_to("include"):
        return public_header_problem(header, quoted)
    if file.is_relative_to("src"):
        return source_problem(file.parts[1], header, quoted)
    return None


def problems(file: Path) -> Iterator[str]:
    if file.is_relative_to("src") and file.parts[1] not in ROW_OF:
        yield f"{file}: is in no layer; move it, or add its folder to ROWS in scripts/check_layers.py"
        return
    for number, line in enumerate(file.read_text(encoding="utf-8").splitlines(), start=1):
        if (match := INCLUDE.match(line)) and (problem := include_problem(file, match[2], match[1] == '"')):
            yield f"{file}:{number}: includes {match[2]}: {problem}"


if __name__ == "__main__":
    sys.exit("\n".join(problem for name in sys.argv[1:] for problem in problems(Path(name))) or None)
