"""Device selection, memory checks and CPU capabilities."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Literal

import psutil
import torch

from sae.errors import InputError

CGROUP_ROOT = Path("/sys/fs/cgroup")
PROCESS_CGROUPS = Path("/proc/self/cgroup")


def select_device(name: str | torch.device | None = None) -> torch.device:
    """The named device, validated; by default CUDA or MPS when it is available, else the CPU."""
    if name is None:
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"cannot use device '{name}': {str(error).splitlines()[0].split('. ')[0]}") from None


def require_memory(device: torch.device, job: str, byte_count: int) -> None:
    """Raise `InputError` if `job` needs more bytes than the device has in total."""
    total_bytes = torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else get_host_memory_limit()
    if byte_count > total_bytes:
        raise InputError(
            f"{job} needs {byte_count / 1e9:,.1f} GB of memory, but {device} has {total_bytes / 1e9:,.1f} GB"
        )


def get_host_memory_limit() -> int:
    """The machine's memory in bytes, or the lowest limit of the cgroups (v1 or v2) that contain this process."""
    limits = [psutil.virtual_memory().total]
    for line in PROCESS_CGROUPS.read_text().splitlines() if PROCESS_CGROUPS.exists() else []:
        _, controllers, group_name = line.split(":", 2)
        if controllers not in ("", "memory"):
            continue
        file_name = "memory.limit_in_bytes" if controllers else "memory.max"
        group = Path(group_name.lstrip("/"))
        for ancestor in (group, *group.parents):
            with suppress(OSError, ValueError):  # not mounted in this container, or "max"
                limits.append(int((CGROUP_ROOT / controllers / ancestor / file_name).read_text()))
    return min(limits)


def is_cpu_extension_allowed(extension: Literal["VNNI", "BF16", "AMX"]) -> bool:
    """Whether ONEDNN_MAX_CPU_ISA, which restricts a CPU to an older instruction set, allows `extension`."""
    max_isa = os.environ.get("ONEDNN_MAX_CPU_ISA", "").upper()
    if not max_isa.startswith(("SSE", "AVX")) or "AMX" in max_isa:  # oneDNN ignores an unknown name
        return True
    if extension == "AMX" or not max_isa.startswith(("AVX512_CORE_", "AVX10")):
        return False
    return extension == "VNNI" or max_isa != "AVX512_CORE_VNNI"
