"""Writes docs/api.md from the public headers, which must be formatted. --check only says whether it is current."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PAGE = ROOT / "docs/api.md"
INTRODUCTION = """# API

The public declarations of `<heddle/heddle.h>`, in `namespace heddle`. `./dev format` makes this page from the headers.
Names in `detail` are not API.
"""
NOT_API = re.compile(r"\s*(#|friend (class|struct|void|\w+;)|class \w+;|(}  // )?namespace heddle( \{)?$|using Braced)")
TYPE = re.compile(r"\s*(class|struct|enum) ")


def indent_of(line: str) -> str:
    return line[: len(line) - len(line.lstrip())]


def skip_to(lines: Iterator[str], start: str) -> str:
    return next(line for line in lines if line.startswith(start))


def declarations(header: str) -> Iterator[str]:
    """The header's lines, without function bodies, private members and `detail`."""
    lines = iter(header.splitlines())
    statement_indent = ""
    starts_statement = True
    for whole in lines:
        line = re.sub(r" *// NOLINT.*", "", whole)
        if starts_statement:
            statement_indent = indent_of(line)
        starts_statement = not line or line.endswith((";", "{", "}", ":")) or "//" in line
        if line == "namespace detail {":
            skip_to(lines, "}  // namespace detail")
        elif line.startswith("struct detail::"):
            skip_to(lines, "};")
        elif line.strip() in ("private:", "protected:"):
            yield skip_to(lines, indent_of(line)[:-1] + "};")
        elif NOT_API.match(line):
            continue
        elif line.lstrip().startswith(": "):  # A constructor's initialisers.
            if not line.endswith("{}"):
                skip_to(lines, statement_indent + "}")
            yield ";"
        elif line.startswith("namespace"):
            yield line
        elif line.endswith("{") and not TYPE.match(line):
            skip_to(lines, statement_indent + "}")
            yield line.removesuffix(" {") + ";"
        else:
            yield re.sub(r"(\)(?: const)?(?: override)?)(?: : .*)? \{.*}$", r"\1;", line) if "= [" not in line else line


def section(header: Path) -> str:
    code = "\n".join(declarations(header.read_text(encoding="utf-8"))).replace("\n;", ";")
    code = re.sub(r"namespace \w+ \{\n}.*", "", code)  # It held only forward declarations.
    code = re.sub(r"\n{3,}", "\n\n", re.sub(r"\n+(\n *};)", r"\1", code)).strip()
    name = header.relative_to(ROOT / "include/heddle")
    return f"\n## {name}\n\n```cpp\n{code}\n```\n" if code else ""


def main() -> int:
    headers = sorted(header for header in (ROOT / "include/heddle").rglob("*.h") if header.parent.name != "detail")
    headers.sort(key=lambda header: header.name != "fabric.h")
    page = INTRODUCTION + "".join(map(section, headers))
    if "--check" not in sys.argv:
        PAGE.write_text(page, encoding="utf-8")
    elif PAGE.read_text(encoding="utf-8") != page:
        print("docs/api.md does not match the headers.", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
