"""Times processes in short turns, so that a machine whose speed drifts treats them all alike."""

import contextlib
import os
import random
import shlex
import signal
import subprocess
import tempfile
from collections.abc import Callable, Iterator

from measure import BenchError


class Player:
    """A command that prints a time and stops itself, whenever it is started or continued. Its ranks stop with it."""

    def __init__(self, command: list[str], errors: int) -> None:
        self.command, self.errors = command, errors
        # With several threads, torch.compile now and then fails to start its C++ compiler. Compiling is not timed.
        environment = os.environ | {"TORCHINDUCTOR_COMPILE_THREADS": "1"}
        # A group, and not a session: the kernel ends a stopped group whose parent has gone.
        self.process = subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=errors, text=True, env=environment, preexec_fn=os.setpgrp
        )

    def failure(self) -> BenchError:
        status = self.process.wait()
        errors = os.pread(self.errors, os.fstat(self.errors).st_size, 0).decode(errors="replace")
        return BenchError(f"{shlex.join(self.command)} ended with status {status}:\n{errors}")

    def turn(self) -> float:
        assert self.process.stdout is not None
        os.killpg(self.process.pid, signal.SIGCONT)
        time = next((line for line in self.process.stdout if line[0].isdigit()), None)  # Gloo also writes to stdout.
        if time is None:
            raise self.failure()
        os.waitpid(self.process.pid, os.WUNTRACED)
        os.killpg(self.process.pid, signal.SIGSTOP)
        return float(time)

    def finish(self) -> str:
        """What it prints after its last turn."""
        assert self.process.stdout is not None
        os.killpg(self.process.pid, signal.SIGCONT)
        output = self.process.stdout.read()
        if self.process.wait() != 0:
            raise self.failure()
        return output


@contextlib.contextmanager
def playing(command: list[str]) -> Iterator[Player]:
    with tempfile.TemporaryFile() as errors:
        player = Player(command, errors.fileno())
        try:
            yield player
        finally:
            if player.process.returncode is None:
                os.killpg(player.process.pid, signal.SIGKILL)
                player.process.wait()


def take_turns(
    commands: dict[str, list[str]], turns: int, at_end: Callable[[str, Player], None] | None = None
) -> dict[str, list[float]]:
    """Each command's times, after a first turn that warms up. `at_end` is given each after the last turn."""
    players: dict[str, Player] = {}
    times: dict[str, list[float]] = {name: [] for name in commands}
    order = random.Random(0)
    with contextlib.ExitStack() as stack:
        for name, command in commands.items():
            players[name] = stack.enter_context(playing(command))
            players[name].turn()
        for _ in range(turns):
            for name in order.sample(list(commands), len(commands)):
                times[name].append(players[name].turn())
        if at_end:
            for name, player in players.items():
                at_end(name, player)
    return times
