"""Collective operations between the ranks of a `torchrun` job. With one process, each returns immediately."""

import importlib
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from sae.errors import InputError

T = TypeVar("T")

# A context variable, so that a stream's prefetch thread keeps its mode while the main thread changes its own.
_is_single_rank = ContextVar("is_single_rank", default=False)


def get_rank() -> int:
    return dist.get_rank() if dist.is_initialized() and not _is_single_rank.get() else 0


def get_world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() and not _is_single_rank.get() else 1


def use_single_rank() -> AbstractContextManager[None]:
    """A context in which this process acts as rank 0 of 1: it runs no collectives, and writes its own runs."""
    return _set_single_rank(True)


def use_all_ranks() -> AbstractContextManager[None]:
    """A context that suspends `use_single_rank`, for collectives that every rank reaches. Do not yield inside it."""
    return _set_single_rank(False)


@contextmanager
def _set_single_rank(is_single_rank: bool) -> Iterator[None]:
    token = _is_single_rank.set(is_single_rank)
    try:
        yield
    finally:
        _is_single_rank.reset(token)


def get_shard_slice(item_count: int) -> slice:
    """This rank's contiguous slice of `item_count` items."""
    return slice(item_count * get_rank() // get_world_size(), item_count * (get_rank() + 1) // get_world_size())


@contextmanager
def join_process_group(device: str | None) -> Iterator[None]:
    """Join the job that started this process, if there is one: NCCL between GPUs, gloo between CPUs."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1 or dist.is_initialized():
        yield
        return
    use_cuda = torch.cuda.is_available() and str(device or "cuda").startswith("cuda")
    if use_cuda:
        torch.cuda.set_device(_get_local_gpu_index(str(device or "cuda")))
    # This module's default arguments hold the process group that exists when it is imported, e.g. by transformers.
    # gloo's threads would then outlive `destroy_process_group`, and can abort the process as the interpreter exits.
    importlib.import_module("torch.distributed.nn.functional")
    dist.init_process_group("cpu:gloo,cuda:nccl" if use_cuda else "gloo")
    try:
        yield
    except BaseException:
        # NCCL's shutdown waits for the other ranks, which may be waiting for this one. Exiting lets torchrun stop them.
        if not use_cuda:
            dist.destroy_process_group()
        raise
    dist.destroy_process_group()


def _get_local_gpu_index(device: str) -> int:
    local_rank = int(os.environ["LOCAL_RANK"])
    gpu_count = torch.cuda.device_count()
    if device not in ("cuda", f"cuda:{local_rank}"):
        raise InputError(
            f"under torchrun each process takes its own GPU, so {device} cannot be given; "
            "use --device cuda, and choose the GPUs with CUDA_VISIBLE_DEVICES"
        )
    if local_rank >= gpu_count:
        raise InputError(f"torchrun started more processes on this machine than it has GPUs ({gpu_count})")
    return local_rank


def all_reduce_sum(tensor: Tensor) -> Tensor:
    """Sum `tensor` over the ranks, in place."""
    if get_world_size() > 1:
        dist.all_reduce(tensor)
    return tensor


def all_reduce_max(tensor: Tensor) -> Tensor:
    """Take the elementwise maximum of `tensor` over the ranks, in place."""
    if get_world_size() > 1:
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return tensor


def all_gather_objects(value: T) -> list[T]:
    """Every rank's `value`, in rank order."""
    values = [value] * get_world_size()
    if get_world_size() > 1:
        dist.all_gather_object(values, value)
    return values


def wait_for_all_ranks() -> None:
    all_gather_objects(None)  # over gloo, so that no GPU is synchronized


def all_gather_rows(rows: Tensor, same_shape: bool = False) -> Tensor:
    """Every rank's rows, in rank order. `same_shape` skips the exchange of lengths and its host synchronization."""
    if get_world_size() == 1:
        return rows
    lengths = [len(rows)] * get_world_size() if same_shape else all_gather_objects(len(rows))
    padded = torch.cat([rows, rows.new_zeros(max(lengths) - len(rows), *rows.shape[1:])])
    shards = [torch.empty_like(padded) for _ in lengths]
    dist.all_gather(shards, padded)
    return torch.cat([shard[:length] for shard, length in zip(shards, lengths, strict=True)])
