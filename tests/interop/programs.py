"""Runs this build's programs, and compares what they computed."""

import os
import subprocess
from pathlib import Path

BIN = Path(os.environ["HEDDLE_BIN"])


def run(program, *arguments, **options):
    variables = {f"HEDDLE_{name.upper()}": str(value) for name, value in options.items()}
    command = [str(BIN / program), *map(str, arguments)]
    result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stderr
    return result.stdout


def assert_within(actual, expected, bound):
    difference = (actual - expected).abs().max().item()
    print(f"largest difference {difference:.1e}")
    assert actual.shape == expected.shape
    assert difference <= bound
