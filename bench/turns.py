"""Times processes in short turns, so that a machine whose speed drifts treats them all alike."""

import os
import random
import signal
import subprocess
from collections.abc import Callable

from measure import BenchError


def time_of_turn(process: subprocess.Popen[str]) -> float:
    assert process.stdout is not None
    line = process.stdout.readline()
    if not line:
        raise BenchError(f"{process.args!r} ended with status {process.wait()}")
    os.waitpid(process.pid, os.WUNTRACED)
    return float(line)


def take_turns(
    commands: dict[str, list[str]], turns: int, at_end: Callable[[str, int], None] | None = None
) -> dict[str, list[float]]:
    """Each command must print a time and stop itself, whenever it is started or continued. Its first turn warms up.

    `at_end` is given each command's name and process id after the last turn.
    """
    processes: dict[str, subprocess.Popen[str]] = {}
    times: dict[str, list[float]] = {name: [] for name in commands}
    order = random.Random(0)
    try:
        for name, command in commands.items():
            processes[name] = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
            time_of_turn(processes[name])
        for _ in range(turns):
            for name in order.sample(list(commands), len(commands)):
                os.kill(processes[name].pid, signal.SIGCONT)
                times[name].append(time_of_turn(processes[name]))
        if at_end:
            for name, process in processes.items():
                at_end(name, process.pid)
    finally:
        for process in processes.values():
            process.kill()
            process.wait()
    return times
