"""What the processor is, and what it has for BF16."""

import contextlib
import enum
import os
import platform
import re
from pathlib import Path

_VECTOR_UNITS = ("avx2", "avx512f", "avx512_bf16", "amx_bf16")


class Bf16Unit(enum.Enum):
    """The best that a processor has. The values are flags of /proc/cpuinfo."""

    AMX = "amx_bf16"
    DOT_PRODUCTS = "avx512_bf16"
    # No unit, but PyTorch emulates one, and still trains in BF16 at a useful speed.
    EMULATED = "avx512f"
    NONE = ""


def _cpuinfo() -> dict[str, str]:
    with contextlib.suppress(OSError):
        return dict(re.findall(r"(?m)^(.*?)\s*: (.*)$", Path("/proc/cpuinfo").read_text()))
    return {}


def bf16_unit() -> Bf16Unit:
    flags = _cpuinfo().get("flags", "").split()
    return next((unit for unit in Bf16Unit if unit.value in flags), Bf16Unit.NONE)


def description() -> str:
    fields = _cpuinfo()
    units = [unit for unit in _VECTOR_UNITS if unit in fields.get("flags", "").split()]
    gib = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE") / 2**30
    return (
        f"{fields.get('model name', platform.machine())}, {len(os.sched_getaffinity(0))} cores, "
        f"{gib:.0f} GiB, {' '.join(units) or 'no AVX2'}"
    )
