"""Screening and sparse products: numba on CPUs, Triton on CUDA, and a reference implementation in stock torch."""

from functools import cache
from importlib.util import find_spec

import torch

from sae.kernels.reference import Kernels
from sae.kernels.types import DictionaryShape
from sae.progress import log_message


def select_kernels(
    device: torch.device, shape: DictionaryShape, *, reference: bool = False, training: bool = False, fp32: bool = False
) -> Kernels:
    """The fastest kernels that work on `device`. `training` allows more rounding; `fp32` forbids all low precision."""
    if reference:
        return Kernels(training)
    if device.type == "cpu":
        from sae.kernels.cpu import CpuKernels

        return CpuKernels(training, "fp32" if fp32 else None)
    if not fp32 and _supports_triton(device):
        return _select_cuda_kernels_type(device, shape, training)(training)
    return Kernels(training)


def _supports_triton(device: torch.device) -> bool:
    """Triton's int8 products need compute capability 8.0, and torch for Windows comes without Triton."""
    is_nvidia = device.type == "cuda" and torch.version.hip is None
    return is_nvidia and torch.cuda.get_device_capability(device) >= (8, 0) and find_spec("triton") is not None


@cache
def _select_cuda_kernels_type(device: torch.device, shape: DictionaryShape, training: bool) -> type[Kernels]:
    """Triton's kernels if they compile and match the reference at this shape, else the reference."""
    from sae.kernels.self_check import find_incorrect_kernels

    try:
        from sae.kernels.cuda import CudaKernels

        incorrect_names = find_incorrect_kernels(CudaKernels(training), device, shape)
        if not incorrect_names:
            return CudaKernels
        cause = f"{', '.join(incorrect_names)} disagree with stock torch"
    except Exception as error:  # Triton has many error types, such as for a missing C compiler
        cause = (str(error).splitlines() or [type(error).__name__])[0]
    log_message(f"using slower stock torch operators, since the Triton kernels failed on {device}: {cause}")
    return Kernels
