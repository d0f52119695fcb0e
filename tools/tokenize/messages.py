"""What the tool tells its caller on standard error."""

import sys


class InputError(Exception):
    """A mistake of the caller's, told without a traceback."""


def warn(message: str) -> None:
    print(f"tokenize: warning: {message}", file=sys.stderr)


def refuse_lfs_pointer(name: object, head: bytes) -> None:
    if head.startswith(b"version https://git-lfs"):
        raise InputError(f"{name} is a Git LFS pointer; run `git lfs pull`")
