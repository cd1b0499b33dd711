"""Describes the CPU. It loads no back end."""

import os
import platform
import re
import zlib
from functools import cache
from pathlib import Path

MAX_CONCURRENT_BATCHES = 2
_CPU_INFO_PATH = Path("/proc/cpuinfo")


@cache
def _read_cpu_info() -> str:
    return _CPU_INFO_PATH.read_text() if _CPU_INFO_PATH.exists() else ""


def has_cpu_flag(flag: str) -> bool:
    """Return whether Linux lists `flag`, such as "avx512f", for the CPU. It is false on other systems."""
    return flag in _read_cpu_info()


def has_cpu_bfloat16() -> bool:
    """Return whether the CPU has bfloat16 instructions."""
    return has_cpu_flag("avx512_bf16")


def hash_cpu_flags() -> str:
    """Return a short digest of the instruction sets, on which compiled code depends."""
    match = re.search(r"^(?:flags|Features)\s*: (.*)", _read_cpu_info(), re.MULTILINE)
    return f"{zlib.crc32((match[1] if match else platform.machine()).encode()):08x}"


def count_usable_cores() -> int:
    """Return the number of cores on which this process may run."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def describe_cpu() -> str:
    """Return the CPU's name, its core count and whether it has bfloat16, as stored with each run."""
    match = re.search(r"model name\s*: (.*)", _read_cpu_info())
    name = match[1] if match else platform.machine()
    suffix = ", bfloat16" if has_cpu_bfloat16() else ""
    return f"{name}, {count_usable_cores()} cores{suffix}"
