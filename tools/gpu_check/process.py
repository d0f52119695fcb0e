"""Runs one command for a limited time."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import tempfile
from pathlib import Path

from .stages import Command

MAX_OUTPUT_BYTES = 256 << 10
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def run(command: Command, folder: Path, seconds: float) -> tuple[int | None, str]:
    """Returns the exit code, or None if the time ran out, and the end of the output."""
    with tempfile.TemporaryFile() as output:
        # A signal ends the check, so it must wait until the `try` can end the process too.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)

        def unblock() -> None:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

        try:
            process = subprocess.Popen(
                command.words,
                cwd=folder,
                env=command.env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
                preexec_fn=unblock,
            )
        except BaseException:
            unblock()
            raise
        code = None
        try:
            unblock()
            with contextlib.suppress(subprocess.TimeoutExpired):
                code = process.wait(seconds)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        # A process that is stuck in the driver may not even die.
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(5)
        output.seek(max(0, output.seek(0, os.SEEK_END) - MAX_OUTPUT_BYTES))
        return code, output.read().decode(errors="replace")
