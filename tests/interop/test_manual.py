"""The manual's commands print what its pages show. docs/contributing.md describes the blocks that this reads."""

import contextlib
import math
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PREFIX = Path(os.environ["HEDDLE_PREFIX"])  # of an installed Heddle
SECONDS_PER_PAGE = 600
NUMBER = re.compile(r"(?<![\w.])-?\d+(?:\.\d+)?(?:e[-+]?\d+)?")  # but not the digits of a word, such as bf16
TOKEN = re.compile(rf"\.\.\.|{NUMBER.pattern}|.")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def files(page):
    """The name and text of each block whose first line names a file."""
    named = (re.match(r"(?://|#) (\w+\.(?:cpp|py))\n", block) for block in blocks(page, "(?:cpp|python)"))
    return {match[1]: match.string for match in named if match}


def commands(page):
    """Each command, with the output that the page shows for it."""
    found = []
    for block in blocks(page, "console"):
        assert block.startswith("$ "), f"a console block starts without a command:\n{block}"
        found += re.findall(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", block, re.MULTILINE)
    return found


PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))] if files(page) or commands(page)]


def matches(shown, printed, same):
    """Whether two lists have the same items, where "..." in the first stands for any run of them."""
    ends = {0}  # the lengths of printed that the items so far can account for
    for item in shown:
        if item == "..." and ends:
            ends = set(range(min(ends), len(printed) + 1))
        else:
            ends = {end + 1 for end in ends if end < len(printed) and same(item, printed[end])}
    return len(printed) in ends


def same_token(shown, printed):
    # Another CPU rounds differently, and training makes the difference grow.
    if NUMBER.fullmatch(shown) and NUMBER.fullmatch(printed):
        return math.isclose(float(shown), float(printed), rel_tol=0.1, abs_tol=1e-3)
    return shown == printed


def same_output(shown, printed):
    def lines(text):
        return [" ".join(line.split()) for line in text.splitlines() if line.strip()]

    return matches(lines(shown), lines(printed), lambda a, b: matches(TOKEN.findall(a), TOKEN.findall(b), same_token))


def run_in_one_shell(lines, folder, log):
    """What each command printed. As in a terminal, a command sees the variables, jobs and $? of those before it."""
    # A zero byte ends each command's output.
    script = "mark() { local status=$?; printf '\\0'; return $status; }\n" + "".join(f"{x}\nmark\n" for x in lines)
    variables = {name: value for name, value in os.environ.items() if not name.startswith("HEDDLE_")}
    variables["PATH"] = f"{PREFIX / 'bin'}:{Path(sys.executable).parent}:{variables['PATH']}"
    with log.open("w") as output:
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        shell = subprocess.Popen(["bash", "-c", script], cwd=folder, env=variables, start_new_session=True, **streams)
    try:
        with contextlib.suppress(subprocess.TimeoutExpired):
            shell.wait(SECONDS_PER_PAGE)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)
        shell.wait()
    *printed, rest = log.read_text().split("\0")
    assert len(printed) == len(lines), f"`{lines[len(printed)]}` did not finish. It printed:\n{rest}"
    return printed


@pytest.fixture(scope="module")
def build_tree(tmp_path_factory):
    """Configured for all of the manual's programs, so that they share one precompiled header."""
    sources, tree = tmp_path_factory.mktemp("sources"), tmp_path_factory.mktemp("build")
    for page in PAGES:
        for name, text in files(page).items():
            assert not (sources / name).exists(), f"two pages have a file named {name}"
            (sources / name).write_text(text)
    project = Path(__file__).with_name("manual")
    subprocess.run(["cmake", "-S", project, "-B", tree, f"-DPROGRAMS={sources}", f"-Dheddle_ROOT={PREFIX}"], check=True)
    return tree


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_a_pages_commands_print_what_it_shows(page, build_tree, tmp_path):
    folder = tmp_path / "page"
    (folder / "build").mkdir(parents=True)
    for name, text in files(page).items():
        (folder / name).write_text(text)
    programs = [name.removesuffix(".cpp") for name in files(page) if name.endswith(".cpp")]
    if programs:
        subprocess.run(["cmake", "--build", build_tree, "--parallel", "2", "--target", *programs], check=True)
    for program in programs:
        shutil.move(build_tree / program, folder / "build")

    expected = commands(page)
    outputs = run_in_one_shell([command for command, _ in expected], folder, tmp_path / "output")
    differences = [
        f"$ {command}\n--- the page shows:\n{shown}--- it printed:\n{printed}"
        for (command, shown), printed in zip(expected, outputs, strict=True)
        if not same_output(shown, printed)
    ]
    if differences:
        pytest.fail("\n".join(differences), pytrace=False)


@pytest.mark.parametrize(
    ("shown", "printed", "same"),
    [
        ("loss  0.500 on 2 ranks", "loss 0.52 on 2 ranks\n", True),
        ("differs by 1e-07", "differs by 0", True),
        ("a\n...\nd", "a\nb\nc\nd", True),
        ("a\n...\nd", "a\nd", True),
        ("saved to .../last in ... s", "saved to /tmp/x1/last in 3.5 s", True),
        ("loss 0.5", "loss 0.7", False),
        ("loss 0.5", "loss -0.5", False),
        ("loss 0.5", "loss nan", False),
        ("2 ranks", "1 ranks", False),
        ("layer20", "layer21", False),
        ("a ...", "a b\nc", False),
        ("a\n...\nd", "b\nd", False),
        ("", "a warning", False),
    ],
)
def test_words_are_compared_exactly_and_numbers_loosely(shown, printed, same):
    assert same_output(shown, printed) == same
