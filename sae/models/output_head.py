"""Next-token logits for a few tokens at a time, without a [batch, positions, vocabulary] tensor."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from sae.models.language_model import LanguageModel
from sae.models.module_overrides import override_forward
from sae.models.precision import DTYPES
from sae.models.token_batch import TokenBatch


class OutputHead:
    """The unembedding in the model's precision. Its logits are correct up to one constant per token."""

    @torch.no_grad()
    def __init__(self, model: LanguageModel):
        model.require_causal("computing next-token logits")
        self._model = model
        self._layer = model.model.get_output_embeddings()
        self._transform = model.logit_transform
        if self._transform is None:  # an unknown transform, which only the model's own pass can apply
            return
        self._weight = self._layer.weight
        self._bias = self._layer.bias
        if self._transform.cap is not None:
            return
        # Without a cap, softmax ignores a shift of all logits, and centered logits are small enough to round well.
        dtype = DTYPES[model.precision]
        if dtype != self._weight.dtype:
            mean_row = self._weight.mean(0)
            self._weight = torch.cat([(rows - mean_row).to(dtype) for rows in self._weight.split(4096)])
        if self._bias is not None:
            self._bias = (self._bias - self._bias.mean()).to(dtype)

    @contextmanager
    def defer_projection(self, exact: bool = False) -> Iterator[None]:
        """Run the model as `use_precision(exact)` does, and make its `logits` the states for `compute_logits`."""
        head_inputs: list[Tensor] = []

        def skip_projection(states: Tensor) -> Tensor:
            head_inputs.append(states)
            return states.new_zeros(*states.shape[:-1], 1)  # for the model to scale or cap

        def return_states(_: nn.Module, args: tuple, output: Any) -> None:
            output["logits"] = head_inputs.pop()

        with self._model.use_precision(exact), ExitStack() as stack:
            if self._transform is not None:
                stack.enter_context(override_forward(self._layer, skip_projection))
                stack.enter_context(self._model.model.register_forward_hook(return_states))
            yield

    @torch.no_grad()
    def compute_logits(self, states: Tensor) -> Tensor:
        """[n, vocabulary], from `states` [n, ...]."""
        if self._transform is None:
            return states
        head_outputs = nn.functional.linear(states.to(self._weight.dtype), self._weight, self._bias)
        return self._transform.apply_in_place(head_outputs)

    def convert_to_int8(self, calibration_batch: TokenBatch) -> Callable[[Tensor], Tensor]:
        """An approximate `compute_logits`, for an fp32 model on the CPU."""
        from sae.kernels.cpu.int8_linear import Int8Linear

        transform = self._transform
        if transform is None:
            return self.compute_logits
        with self.defer_projection(exact=True):
            sample_states = self._model.compute_logits(calibration_batch)[0, 1:]
        linear = Int8Linear(self._layer.weight, self._layer.bias, sample_states.float())
        return lambda states: transform.apply_in_place(linear(states))
