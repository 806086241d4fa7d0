"""Runs clang-tidy on the given sources, from the checkout's root. Headers are checked through their includers.

Parsing LibTorch would be most of the time, so the build's precompiled headers are made again for clang, and sources
that the build compiles as one file are checked as one. A file that passed is not checked again until it, a project
header that it reaches, its flags, the checks or the tools change.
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
import tempfile
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

INCLUDE = re.compile(r'^\s*#\s*include\s*[<"]([^>"]+)[>"]', re.MULTILINE)
LIBTORCH_INCLUDE = re.compile(r"^\s*#\s*include\s*<(ATen|c10|torch)/", re.MULTILINE)
USING_DECLARATION = re.compile(r"^\s*using ([\w:]*::[\w:, ]+);", re.MULTILINE)
# These need the headers of another system, so they are checked only with a build that compiles them.
FOREIGN = (
    Path("src/comm/nccl/present.cpp"),
    Path("src/device/cuda_graph/present.cpp"),
    Path("src/os/platform_macos.cpp"),
)


def digest(parts: Iterable[str]) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()


@dataclass
class Compilation:
    """The parts of a compile command that decide what the code means. The rest is for a compiler that is not clang."""

    flags: list[str] = field(default_factory=list)
    precompiled: str = ""  # The text of the precompiled header.
    unit: str = ""  # The file that the compiler is given.


def parse_command(command: str, unit: str) -> Compilation:
    compilation = Compilation(unit=unit)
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


def may_have_unused_using(source: Path) -> bool:
    """Whether a using-declaration names something that the code never mentions without its namespace."""
    code = re.sub(r"//.*", "", source.read_text(encoding="utf-8"))
    names = [name.rpartition("::")[2] for names in USING_DECLARATION.findall(code) for name in names.split(",")]
    return any(not re.search(rf"(?<!::)\b{name}\b", code) for name in names)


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
            source.resolve(): parse_command(entry["command"], entry["file"])
            for entry in entries
            for source in members(Path(entry["file"]))
        }

    def compilation(self, source: Path) -> Compilation:
        return self.compilations.get(source.resolve(), Compilation())

    @functools.cached_property
    def shared_flags(self) -> list[str]:
        """What linking Heddle gives every file, and the folder that a conda compiler searches unasked."""
        first, *others = (compilation.flags for compilation in self.compilations.values() if compilation.precompiled)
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

    def batches(self, sources: list[Path]) -> list[list[Path]]:
        """Groups the sources by the file that compiles them, largest first."""
        groups: dict[str, list[Path]] = {}
        for source in sources:
            # misc-unused-using-decls looks only at the file that clang-tidy is given.
            unit = "" if may_have_unused_using(source) else self.compilation(source).unit
            groups.setdefault(unit or str(source), []).append(source)
        return sorted(groups.values(), key=len, reverse=True)

    def precompile(self, batch: list[Path]) -> list[str]:
        """Returns the flags that load a precompiled header for `batch`, if one would save time."""
        compiler = self.tools / "clang++"  # PyPI's clang-tidy comes without it.
        text = self.compilation(batch[0]).precompiled
        # Several checks walk every declaration that is loaded, whether the file uses it or not.
        files = {file for source in batch for file in project_files(source, self.flags(source))}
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
            options = ["-c", "-w", "-x", "c++-header", "-fpch-instantiate-templates", "-Xclang", "-fno-pch-timestamp"]
            subprocess.run([compiler, *flags, *options, header, "-o", pch], check=True)
        return ["-include-pch", str(pch)]

    def check(self, batch: list[Path], pch_flags: list[str]) -> bool:
        stamps = [self.stamp(source) for source in batch]
        with tempfile.NamedTemporaryFile("w", suffix=".cpp", encoding="utf-8") as unit:
            unit.writelines(f'#include "{source.resolve()}"  // NOLINT\n' for source in batch)
            unit.flush()
            file = unit.name if len(batch) > 1 else str(batch[0])
            command = [str(self.tools / "clang-tidy"), "--quiet", "--config-file=.clang-tidy", file]
            command += ["--", *self.flags(batch[0]), *pch_flags]
            result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)
        if result.returncode != 0:
            print(result.stdout.replace(f"{self.build}/source/", ""), end="", flush=True)
            return False
        for source, stamp in zip(batch, stamps, strict=True):
            if stamp == self.stamp(source):  # It was not edited meanwhile.
                stamp.touch()
        return True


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
    batches = tidy.batches(changed)
    pch_flags = [tidy.precompile(batch) for batch in batches]
    with ThreadPoolExecutor(args.jobs) as pool:
        results = list(pool.map(tidy.check, batches, pch_flags))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
