"""Running a model's blocks in int8 on a CPU, for training rows and sampled text. No reported figure uses it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from sae.devices import is_cpu_extension_allowed
from sae.models.hook_points import HookPoint
from sae.models.language_model import LanguageModel
from sae.models.precision import find_gelu_inputs, get_weight_matrix
from sae.models.token_batch import TokenBatch
from sae.models.trial_passes import TRIAL_TEXT
from sae.side_effects import use_default_tensor_settings

MIN_HIDDEN_SIZE = 256  # in a narrower model, the products are a small part of the time
MIN_CONVERTED_FRACTION = 0.9  # the other weights run in fp32, even where bf16 is several times faster
ERROR_TOLERANCE = 0.07  # of a median token, relative to its distance from the median; 0.5% of the variance
CALIBRATION_TEXT = (
    "Dr. Okafor's committee met on 3 March 2019 to review the budget, which had grown by 12.5% since the war ended. "
    '"I never said that," he whispered, and closed the door behind him. Why do leaves turn red in autumn? Chlorophyll '
    "breaks down, so other pigments show.\n\nfor (int i = 0; i < n; i++) {\n    total += values[i];\n}\n\nLa ville est "
    "située au bord de la mer. Die Kinder spielen im Garten. 今天天气很好。 See example.org, or call 010-2368!\n"
    "1. Preheat the oven to 180 °C.\n2. Mix flour, sugar and eggs.\nLet x = 2y + 7, where y is an even integer. The "
    "Supreme Court ruled that states must pay. lol that movie was SO good, you should totally watch it tonight"
)


class Int8Blocks:
    """int8 replacements for the linear layers up to the deepest hook point. They do not follow later weight changes."""

    def __init__(self, model: LanguageModel, hook_points: Sequence[HookPoint]):
        self._model = model
        self._forwards: dict[nn.Module, Callable] = {}
        self._weight_counts: dict[nn.Module, int] = {}  # of the matrices of each module that has run

        def convert_module(module: Any, args: tuple) -> None:
            matrices = [parameter for parameter in module.parameters(recurse=False) if parameter.ndim > 1]
            self._weight_counts[module] = sum(matrix.numel() for matrix in matrices)
            if module in layers and args[0].ndim == 3:  # otherwise the tokens are flattened, and position 0 is unknown
                self._forwards[module] = _Int8Layer(module, args[0], apply_gelu=module in gelus)
                if module in gelus:
                    self._forwards[gelus[module]] = lambda x: x

        with model.lock, ExitStack() as stack:  # another thread's pass would override the layers, or run these hooks
            layers = set(model.precision_policy.list_plain_linears(model.blocks))
            gelus = find_gelu_inputs(model.blocks, layers, exact=False)
            for module in model.blocks.modules():
                stack.enter_context(module.register_forward_pre_hook(convert_module))
            model.capture_activations(create_calibration_batch(model), hook_points, exact=True)

    @property
    def converted_fraction(self) -> float:
        """Of the weights up to the deepest hook point. Experts and subclasses of `Linear` are not converted."""
        converted_count = sum(count for module, count in self._weight_counts.items() if module in self._forwards)
        return converted_count / max(1, sum(self._weight_counts.values()))

    @contextmanager
    def use_int8(self) -> Iterator[None]:
        """Replace the layers for the model's own passes inside the block."""
        with self._model.lock, self._model.precision_policy.use_rounded_forwards(self._forwards):
            yield

    def measure_error(self, hook_points: Sequence[HookPoint]) -> float:
        """The largest over `hook_points` of the median token's relative error, on a text that did not calibrate."""
        batch = _create_text_batch(self._model, TRIAL_TEXT)
        expected = self._model.capture_activations(batch, hook_points, exact=True)
        with self.use_int8():
            actual = self._model.capture_activations(batch, hook_points)
        errors = []
        for hook_point, activations in expected.items():
            # [positions, parts, d]: a transcoder's input and target have unrelated scales.
            rows = activations[0, 1:].unflatten(1, (-1, self._model.hidden_size))
            distances = (rows - rows.median(0).values).norm(dim=2).median(0).values
            differences = actual[hook_point][0, 1:].reshape_as(rows) - rows
            errors.append(differences.norm(dim=2).median(0).values / distances)
        return float(torch.cat(errors).max())


@use_default_tensor_settings()
def create_int8_blocks(model: LanguageModel, hook_points: Sequence[HookPoint]) -> Int8Blocks | None:
    """None if a precision was requested, or if int8 would be slower or inaccurate at one of `hook_points`."""
    is_eligible = model.is_precision_automatic and model.model.dtype == torch.float32 and model.device.type == "cpu"
    if not is_eligible or model.hidden_size < MIN_HIDDEN_SIZE or not is_int8_faster():
        return None
    blocks = Int8Blocks(model, hook_points)
    if blocks.converted_fraction < MIN_CONVERTED_FRACTION:
        return None
    return blocks if blocks.measure_error(hook_points) <= ERROR_TOLERANCE else None


def is_int8_faster() -> bool:
    """With AMX, bf16 products are already a small part of a pass."""
    capabilities = torch.cpu.get_capabilities()
    has_amx = capabilities.get("amx_bf16") and is_cpu_extension_allowed("AMX")
    return bool(capabilities.get("avx2")) and not has_amx and torch.backends.mkldnn.is_available()


class _Int8Layer:
    """Position 0 stays exact: its activations are huge, and every later token attends to it."""

    def __init__(self, layer: Any, sample_inputs: Tensor, apply_gelu: bool):
        from sae.kernels.cpu.int8_linear import Int8Linear

        self._layer = layer
        self._apply_gelu = apply_gelu
        self._linear = Int8Linear(get_weight_matrix(layer), layer.bias, sample_inputs[0, 1:], apply_gelu)
        self._first_input = sample_inputs[0, 0].clone()
        self._first_output = self._compute_exact_outputs(self._first_input)

    def __call__(self, x: Tensor) -> Tensor:
        outputs = self._linear(x)
        if x.shape[1] > 1:  # a single position is a later step of generation
            # After a BOS, every sequence has the same first input, which saves reading the fp32 weights.
            is_repeated = (x[:, 0] - self._first_input).norm(dim=1).max() <= 1e-4 * self._first_input.norm()
            outputs[:, 0] = self._first_output if is_repeated else self._compute_exact_outputs(x[:, 0])
        return outputs

    def _compute_exact_outputs(self, x: Tensor) -> Tensor:
        outputs = nn.functional.linear(x, get_weight_matrix(self._layer), self._layer.bias)
        return nn.functional.gelu(outputs, approximate="tanh") if self._apply_gelu else outputs


def create_calibration_batch(model: LanguageModel) -> TokenBatch:
    return _create_text_batch(model, CALIBRATION_TEXT)


def _create_text_batch(model: LanguageModel, text: str) -> TokenBatch:
    token_ids = model.tokenize_texts([text])[0][: model.max_positions - len(model.add_special_tokens([]))]
    return model.create_batch([model.add_special_tokens(token_ids)])
