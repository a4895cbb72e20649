from types import SimpleNamespace

import pytest
import torch

from sae import InputError, devices
from sae.devices import is_cpu_extension_allowed

EXTENSIONS = ["VNNI", "BF16", "AMX"]


@pytest.mark.parametrize(
    ("max_isa", "allowed_count"),
    [("", 3), ("ALL", 3), ("avx2_vnni", 0), ("AVX512_CORE", 0), ("AVX512_CORE_VNNI", 1), ("AVX512_CORE_BF16", 2),
     ("AVX10_1_512", 2), ("AVX512_CORE_AMX", 3)],
)  # fmt: skip
def test_max_isa_allows_the_extensions_up_to_its_own(monkeypatch, max_isa, allowed_count):
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", max_isa)
    assert list(filter(is_cpu_extension_allowed, EXTENSIONS)) == EXTENSIONS[:allowed_count]


@pytest.mark.parametrize(
    ("membership", "limits"),
    [
        ("0::/job/step", {"job/memory.max": "2000000000", "job/step/memory.max": "max"}),
        ("3:cpu:/\n2:memory:/docker/abc", {"memory/memory.limit_in_bytes": "2000000000"}),
    ],
)
def test_the_memory_check_sees_a_container_limit(monkeypatch, tmp_path, membership, limits):
    for name, content in (limits | {"cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content + "\n")
    monkeypatch.setattr(devices, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(devices, "PROCESS_CGROUPS", tmp_path / "cgroup")
    devices.require_memory(torch.device("cpu"), "the job", 2 * 10**9)
    with pytest.raises(InputError, match=r"needs 3\.0 GB of memory, but cpu has 2\.0 GB"):
        devices.require_memory(torch.device("cpu"), "the job", 3 * 10**9)


def test_mps_is_the_default_device_where_cuda_is_absent(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch, "empty", lambda size, device: SimpleNamespace(device=torch.device(device)))
    assert devices.select_device().type == "mps"
