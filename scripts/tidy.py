"""Runs clang-tidy on the given sources, from the checkout's root. Headers are checked through their includers.

Parsing LibTorch would be most of the time, so the build's precompiled headers are made again for clang. A file that
passed is not checked again until it, a project header that it reaches, its flags, the checks or the tools change.
"""

import argparse
import functools
import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

INCLUDE = re.compile(r'^\s*#\s*include\s*[<"]([^>"]+)[>"]', re.MULTILINE)
LIBTORCH_INCLUDE = re.compile(r"^\s*#\s*include\s*<(ATen|c10|torch)/", re.MULTILINE)
# These need the headers of another system, so they are checked only with a build that compiles them.
FOREIGN = (Path("src/comm/nccl/present.cpp"), Path("src/os/platform_macos.cpp"))


def digest(parts: Iterable[str]) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()


@dataclass
class Compilation:
    """The parts of a compile command that decide what the code means. The rest is for a compiler that is not clang."""

    flags: list[str] = field(default_factory=list)
    precompiled: str = ""  # The text of the precompiled header.


def parse_command(command: str) -> Compilation:
    compilation = Compilation()
    words = iter(shlex.split(command))
    for word in words:
        if word == "-isystem":
            compilation.flags.append(word + next(words))
        elif word.startswith(("-D", "-U", "-I", "-isystem", "-std=")):
            compilation.flags.append(word)
        elif word.endswith("cmake_pch.hxx"):
            compilation.precompiled = Path(word).read_text(encoding="utf-8")
    return compilation


def members(source: Path) -> list[Path]:
    """The sources that the build compiles through `source`: several, if cmake/Unity.cmake wrote it."""
    if source.parent.suffix != ".units":
        return [source]
    return [source.parent / name for name in INCLUDE.findall(source.read_text(encoding="utf-8"))]


def project_files(source: Path, flags: list[str]) -> set[Path]:
    """`source` and every project header that it might include, whichever way its #if lines go."""
    folders = [Path(flag.removeprefix("-I")) for flag in flags if flag.startswith("-I")]
    found = set()
    pending = [source]
    while pending:
        file = pending.pop().resolve()
        if file.is_file() and file not in found:
            found.add(file)
            names = INCLUDE.findall(file.read_text(encoding="utf-8"))
            pending += [folder / name for name in names for folder in (file.parent, *folders)]
    return found


@dataclass
class Tidy:
    tools: Path
    build: Path
    libtorch: Path
    cache: Path

    @functools.cached_property
    def compilations(self) -> dict[Path, Compilation]:
        entries = json.loads((self.build / "compile_commands.json").read_text(encoding="utf-8"))
        return {
            source.resolve(): parse_command(entry["command"])
            for entry in entries
            for source in members(Path(entry["file"]))
        }

    def compilation(self, source: Path) -> Compilation:
        return self.compilations.get(source.resolve(), Compilation())

    @functools.cached_property
    def shared_flags(self) -> list[str]:
        """What linking Heddle gives every file, and the folder that a conda compiler searches unasked."""
        first, *others = (compilation.flags for compilation in self.compilations.values())
        shared = [flag for flag in first if all(flag in other for other in others)]
        return [*shared, f"-isystem{self.libtorch}/include"]

    def flags(self, source: Path) -> list[str]:
        return [flag for flag in self.compilation(source).flags if flag not in self.shared_flags] + self.shared_flags

    def stamp(self, source: Path) -> Path:
        """The file whose existence says that `source` passed as it is now. No path of the checkout goes into it."""
        flags = self.flags(source)
        configs = [folder / ".clang-tidy" for folder in source.parents]
        inputs = [*project_files(source, flags), *filter(Path.exists, configs), Path(__file__)]
        contents = sorted(file.read_text(encoding="utf-8") for file in inputs)
        portable_flags = [flag.replace(str(self.build), "") for flag in flags]
        return self.cache / "passed" / digest([str(self.tools), str(source), *portable_flags, *contents])

    def precompile(self, source: Path) -> list[str]:
        """Returns the flags that load a precompiled header for `source`, if one would save time."""
        compiler = self.tools / "clang++"  # PyPI's clang-tidy comes without it.
        text = self.compilation(source).precompiled
        # Several checks walk every declaration that is loaded, whether the file uses it or not.
        files = project_files(source, self.flags(source))
        uses_libtorch = any(LIBTORCH_INCLUDE.search(file.read_text(encoding="utf-8")) for file in files)
        if not (text and uses_libtorch and compiler.exists()):
            return []
        flags = [flag for flag in self.shared_flags if not flag.startswith("-I")]
        # clang refuses a precompiled header once a timestamp changes, as when an environment is made again.
        ages = [str(folder.stat().st_mtime_ns) for folder in (self.tools, self.libtorch / "include")]
        header = self.cache / f"{digest([str(compiler), text, *flags, *ages])}.h"
        pch = header.with_suffix(".pch")
        if not pch.exists():
            header.write_text(text, encoding="utf-8")
            options = ["-c", "-x", "c++-header", "-fpch-instantiate-templates", "-Xclang", "-fno-pch-timestamp"]
            subprocess.run([compiler, *flags, *options, header, "-o", pch], check=True)
        return ["-include-pch", str(pch)]

    def check(self, source: Path, pch_flags: list[str]) -> bool:
        stamp = self.stamp(source)
        command = [str(self.tools / "clang-tidy"), "--quiet", str(source), "--", *self.flags(source), *pch_flags]
        result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)
        if result.returncode != 0:
            print(result.stdout.replace(f"{self.build}/source/", ""), end="", flush=True)
        elif stamp == self.stamp(source):  # It was not edited meanwhile.
            stamp.touch()
        return result.returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tools", type=Path, required=True, help="the folder of clang-tidy and clang++")
    parser.add_argument("--build", type=Path, required=True, help="the folder of compile_commands.json")
    parser.add_argument("--libtorch", type=Path, required=True)
    parser.add_argument("--cache", type=Path, required=True)
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("files", type=Path, nargs="+")
    args = parser.parse_args()

    (args.cache / "passed").mkdir(parents=True, exist_ok=True)
    tidy = Tidy(args.tools, args.build, args.libtorch, args.cache)
    sources = [file for file in args.files if file.suffix == ".cpp"]
    sources = [source for source in sources if source not in FOREIGN or source.resolve() in tidy.compilations]
    changed = [source for source in sources if not tidy.stamp(source).exists()]
    print(f"{len(changed)} of {len(sources)} sources to check", file=sys.stderr)
    pch_flags = [tidy.precompile(source) for source in changed]
    with ThreadPoolExecutor(args.jobs) as pool:
        results = list(pool.map(tidy.check, changed, pch_flags))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
