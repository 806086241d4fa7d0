"""Runs contenders in interleaved rounds and collects what they print."""

import json
import shlex
import subprocess
import sys
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass


class BenchError(Exception):
    """The comparison could not be made, or would not be fair."""


@dataclass(frozen=True)
class Contender:
    """A program that takes workload names after `command` and prints a line of JSON for each."""

    name: str
    ranks: int
    command: Sequence[str]
    # The workloads that it runs, if not all.
    only: Collection[str] | None = None

    def runs(self, workload: str) -> bool:
        return self.only is None or workload in self.only


@dataclass(frozen=True)
class Sample:
    """One workload in one process. The last two fields count from the process's start, so from the first workload."""

    contender: str
    workload: str
    ranks: int
    threads: int
    parameters: int
    ms_per_step: float
    seconds_to_first_step: float
    peak_rss_mb: float


def output_of(command: Sequence[str]) -> str:
    """Runs `command` and returns its stdout. Its stderr shows only if it fails."""
    try:
        process = subprocess.run(command, capture_output=True, text=True, check=False)
    except OSError as error:
        raise BenchError(f"cannot run {command[0]}: {error.strerror}") from error
    if process.returncode != 0:
        raise BenchError(f"{shlex.join(command)} failed with status {process.returncode}:\n{process.stderr}")
    return process.stdout


def run_once(contender: Contender, workloads: Sequence[str]) -> list[Sample]:
    workloads = [name for name in workloads if contender.runs(name)]
    if not workloads:
        return []
    started_at = time.time()
    return samples_in(output_of([*contender.command, *workloads]), contender, workloads, started_at)


def samples_in(output: str, contender: Contender, workloads: Sequence[str], started_at: float) -> list[Sample]:
    samples = []
    for line in output.splitlines():
        if line.startswith("{"):  # Gloo also writes to stdout.
            fields = json.loads(line)
            seconds = fields.pop("first_step_at") - started_at
            samples.append(Sample(contender=contender.name, seconds_to_first_step=seconds, **fields))

    expected = [(workload, contender.ranks) for workload in workloads]
    if [(sample.workload, sample.ranks) for sample in samples] != expected:
        raise BenchError(
            f"{contender.name} was asked for {', '.join(workloads)} on {contender.ranks} rank(s), but printed:\n"
            f"{output}Is a HEDDLE_* variable overriding its options?"
        )
    return samples


def check_same_models(samples: Sequence[Sample]) -> None:
    first: dict[str, Sample] = {}
    for sample in samples:
        other = first.setdefault(sample.workload, sample)
        if sample.parameters != other.parameters:
            raise BenchError(
                f"{sample.workload} has {sample.parameters} parameters in {sample.contender} "
                f"and {other.parameters} in {other.contender}. Make their definitions agree."
            )


def run_rounds(contenders: Sequence[Contender], workloads: Sequence[str], rounds: int) -> list[Sample]:
    """Runs every contender once per round. Alternate rounds run backwards, so that drift favours none of them."""
    samples = []
    for index in range(rounds):
        for contender in reversed(contenders) if index % 2 else contenders:
            print(f"round {index + 1} of {rounds}: {contender.name}, {contender.ranks} rank(s)", file=sys.stderr)
            samples += run_once(contender, workloads)
            check_same_models(samples)
    return samples
