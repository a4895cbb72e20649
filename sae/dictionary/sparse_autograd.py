"""Differentiable products over the active (token, latent) pairs, in memory proportional to the number of pairs.

Each backward pass is written with these same functions, so higher derivatives work too.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from sae.kernels import select_kernels
from sae.kernels.reference import compute_offsets
from sae.kernels.types import DictionaryShape, WeightMatrix

CPU_GATHER_ELEMENTS = 1 << 18  # per temporary; it stays in the cache
GPU_GATHER_ELEMENTS = 1 << 24
STRIDED_GATHER_COST = 4  # per row, relative to transposing the whole table


class SparsePattern(NamedTuple):
    """The nonzero entries of an [n, m] matrix in CSR order, as int32 tensors."""

    offsets: Tensor
    rows: Tensor
    columns: Tensor
    use_reference_kernels: bool


def sum_weighted_rows(values: Tensor, table: Tensor, pattern: SparsePattern) -> Tensor:
    """[n, d]: the sparse matrix with entries `values` [pairs], times `table` [m, d]."""
    return _WeightedRowSum.apply(values, table, pattern)


def compute_pair_products(left: Tensor, right: Tensor, pattern: SparsePattern) -> Tensor:
    """[pairs]: the entries of `left` [n, d] @ `right` [m, d].T that `pattern` lists."""
    return _PairProducts.apply(left, right, pattern)


def attach_encoder_gradient(
    values: Tensor, inputs: Tensor, encoder: Tensor, bias: Tensor, pattern: SparsePattern
) -> Tensor:
    """Make `values`, the already computed entries of `inputs @ encoder.T + bias`, differentiable in those three."""
    return _EncoderGradient.apply(inputs, encoder, bias, values, pattern)


def substitute_copy(tensor: Tensor, copy: Tensor) -> Tensor:
    """`copy`, which has the values of `tensor` in another layout or dtype, with its gradient passed to `tensor`."""
    return _CopySubstitution.apply(tensor, copy)


def _sum_weighted_rows_transposed(values: Tensor, table: Tensor, pattern: SparsePattern, column_count: int) -> Tensor:
    """[m, d]: the transpose of the sparse matrix, times `table` [n, d]."""
    columns, order = pattern.columns.sort(stable=True)
    offsets = compute_offsets(columns, column_count)
    transposed = SparsePattern(offsets, columns, pattern.rows[order], pattern.use_reference_kernels)
    return sum_weighted_rows(values[order], table, transposed)


def _gather_contiguous_rows(table: Tensor, indexes: Tensor) -> tuple[Tensor, Tensor]:
    """A contiguous table, and the indexes of the same rows in it. A few rows need no full transposition."""
    if table.is_contiguous() or len(indexes) * STRIDED_GATHER_COST > len(table):
        return table.contiguous(), indexes
    return table[indexes].contiguous(), torch.arange(len(indexes), dtype=indexes.dtype, device=indexes.device)


def _backpropagate_pair_products(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
    """The gradients of the two saved operands, which must be the function's first two arguments."""
    left, right = context.saved_tensors
    left_gradient = None
    right_gradient = None
    if context.needs_input_grad[0]:
        left_gradient = sum_weighted_rows(gradient, right, context.pattern)
    if context.needs_input_grad[1]:
        right_gradient = _sum_weighted_rows_transposed(gradient, left, context.pattern, len(right))
    return left_gradient, right_gradient


class _WeightedRowSum(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor, table: Tensor, pattern: SparsePattern) -> Tensor:
        context.save_for_backward(values, table)
        context.pattern = pattern
        if len(values) == 0:
            return table.new_zeros(len(pattern.offsets) - 1, table.shape[1])
        use_reference = pattern.use_reference_kernels or table.dtype != torch.float32
        kernels = select_kernels(table.device, DictionaryShape(*table.shape), reference=use_reference)
        table, columns = _gather_contiguous_rows(table.detach(), pattern.columns)
        matrix = WeightMatrix(table)
        return kernels.decode_pairs(pattern.offsets, columns, values.detach().contiguous(), matrix)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        values, table = context.saved_tensors
        value_gradient = None
        table_gradient = None
        if context.needs_input_grad[0]:
            value_gradient = compute_pair_products(gradient, table, context.pattern)
        if context.needs_input_grad[1]:
            table_gradient = _sum_weighted_rows_transposed(values, gradient, context.pattern, len(table))
        return value_gradient, table_gradient, None


class _PairProducts(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, left: Tensor, right: Tensor, pattern: SparsePattern) -> Tensor:
        context.save_for_backward(left, right)
        context.pattern = pattern
        left = left.contiguous()
        right, columns = _gather_contiguous_rows(right, pattern.columns)
        products = left.new_empty(len(pattern.rows))
        chunk_size = max(1, (CPU_GATHER_ELEMENTS if left.is_cpu else GPU_GATHER_ELEMENTS) // left.shape[1])
        for start in range(0, len(products), chunk_size):
            chunk = slice(start, start + chunk_size)
            terms = left.index_select(0, pattern.rows[chunk]).mul_(right.index_select(0, columns[chunk]))
            torch.sum(terms, 1, out=products[chunk])
        return products

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return *_backpropagate_pair_products(context, gradient), None


class _CopySubstitution(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor, copy: Tensor) -> Tensor:
        return copy.detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient, None


class _EncoderGradient(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, inputs: Tensor, encoder: Tensor, bias: Tensor, values: Tensor, pattern: SparsePattern
    ) -> Tensor:
        context.save_for_backward(inputs, encoder)
        context.pattern = pattern
        context.width = len(bias)
        return values.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        bias_gradient = None
        if context.needs_input_grad[2]:
            bias_gradient = gradient.new_zeros(context.width).index_add(0, context.pattern.columns, gradient)
        return *_backpropagate_pair_products(context, gradient), bias_gradient, None, None
