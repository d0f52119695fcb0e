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


def run(command: Command, folder: Path, seconds: float) -> tuple[int | None, str]:
    """Returns the exit code, or None if the time ran out, and the end of the output."""
    with tempfile.TemporaryFile() as output:
        process = subprocess.Popen(
            command.words,
            cwd=folder,
            env=command.env,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        code = None
        try:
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
