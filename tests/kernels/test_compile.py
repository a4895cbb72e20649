"""Triton's kernels compile for real GPUs, without a GPU."""

import os
import subprocess
import sys

import pytest

pytest.importorskip("triton")


@pytest.mark.parametrize(("capability", "instruction"), [(80, "mma.sync"), (90, "wgmma")])
def test_every_kernel_compiles_ahead_of_time(capability, instruction):
    # Triton reads TRITON_INTERPRET on import, so this needs a process of its own.
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, __file__, str(capability), instruction]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    compiled = dict(line.split() for line in process.stdout.splitlines())
    assert set(compiled) == {
        "quantize_rows",
        "screen_tile",
        "count_candidates",
        "expand_bitmask",
        "score_pairs",
        "decode_pairs",
        "sum_by_latent",
        "sum_segments",
        "update_weights",
    }
    assert compiled["screen_tile"] == "True"


def compile_every_launch(capability, instruction):
    import torch
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource
    from triton.runtime.jit import JITFunction, mangle_type

    from sae.kernels.cuda import CudaKernels
    from sae.kernels.self_check import run_all_kernels

    def compile_kernel(kernel, *args, grid, warmup, **kwargs):
        options = {name: kwargs.pop(name) for name in ("num_warps", "num_stages") if name in kwargs}
        values = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
        constants = {p.name: values[p.name] for p in kernel.params if p.is_constexpr or values[p.name] is None}
        signature = {name: "constexpr" if name in constants else mangle_type(values[name]) for name in kernel.arg_names}
        source = ASTSource(kernel, signature, constants)
        target = GPUTarget("cuda", capability, 32)
        compiled = triton.compile(source, target=target, options=options)
        assert compiled.asm["cubin"]
        print(kernel.__name__, instruction in compiled.asm["ptx"])

    JITFunction.run = compile_kernel
    torch.Tensor.new_empty = torch.Tensor.new_zeros  # nothing runs, so outputs must be valid as they are
    run_all_kernels(CudaKernels(training=True), torch.device("cpu"), n=64, m=256, d=768, k=4, capacity=4096)


if __name__ == "__main__":
    compile_every_launch(int(sys.argv[1]), sys.argv[2])
