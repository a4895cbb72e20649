"""How a model's matrix products run: in 16 bits, or in fp32 through oneDNN, where the hardware makes that faster."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sae.devices import is_cpu_extension_allowed
from sae.errors import InputError
from sae.models.module_overrides import override_forward

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
UNFUSED_TANH_GELU_NAMES = ("NewGELUActivation", "FastGELUActivation")
MIN_16_BIT_HIDDEN_SIZE = 128  # in a narrower model, 16 bits save no time
PRECISION_TOLERANCE = 0.03  # the error that "auto" accepts, as a fraction of the activations' standard deviation


def require_precision(precision: str) -> None:
    if precision != "auto" and precision not in DTYPES:
        raise InputError(f"precision must be auto, {', '.join(DTYPES)}; got {precision!r}")


def list_fast_precisions(device: torch.device) -> list[str]:
    """The 16-bit types that `device` has instructions for. Emulated ones are slower than fp32."""
    if device.type == "cuda":
        return ["bf16", "fp16"] if torch.cuda.is_bf16_supported(including_emulation=False) else ["fp16"]
    if device.type != "cpu" or not torch.backends.mkldnn.is_available() or not is_cpu_extension_allowed("BF16"):
        return []
    capabilities = torch.cpu.get_capabilities()
    return ["bf16"] if capabilities.get("avx512_bf16") or capabilities.get("amx_bf16") else []


def select_precision(
    model: Any, model_name: str, requested: str, policy: "PrecisionPolicy", capture: Callable[[], Iterable[Tensor]]
) -> str:
    """Resolve `auto` to the fastest accurate precision. `capture` gives a trial text's [1, positions, d] tensors."""
    for name in ("bf16", "fp16"):
        if model.dtype == DTYPES[name]:
            if requested not in ("auto", name):
                raise InputError(f"precision is {requested}, but the weights of {model_name} are {name}")
            return name
    if requested != "auto":
        return requested
    if model.config.get_text_config().hidden_size < MIN_16_BIT_HIDDEN_SIZE:
        return "fp32"
    for name in list_fast_precisions(model.device):
        with policy.use_dtype(DTYPES[name]):
            rounded = capture()
        if all(_is_accurate(actual[0, 1:], exact[0, 1:]) for actual, exact in zip(rounded, capture(), strict=True)):
            return name
        policy.release_rounded_weights()
    return "fp32"


def _is_accurate(actual: Tensor, expected: Tensor) -> bool:
    """False for NaN."""
    return bool((actual - expected).norm() <= PRECISION_TOLERANCE * (expected - expected.mean(0)).norm())


def is_onednn_fp32_faster() -> bool:
    """On AMD's AVX-512, oneDNN takes half the time of MKL, which torch calls. With AVX2 alone it gains nothing."""
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512" and is_cpu_extension_allowed("VNNI")
    return has_avx512 and torch.backends.mkldnn.is_available()


@dataclass(frozen=True)
class _RoundedWeights:
    source_key: tuple
    """Changes whenever the copy is stale."""
    weight: Tensor
    bias: Tensor | None


class PrecisionPolicy:
    """Overrides the linear layers of one model. The caller holds the model's lock and disables gradients.

    The two modes nest in either order, and 16 bits take precedence in the blocks.
    """

    def __init__(self, model: nn.Module, blocks: nn.ModuleList):
        self._model = model
        self._blocks = blocks
        self._rounded_weights: dict[nn.Module, _RoundedWeights] = {}
        self.is_rounding = False
        self._onednn_layers: set[nn.Module] = set()
        self._weight_fingerprint: str | None = None

    @contextmanager
    def use_onednn(self) -> Iterator[None]:
        """Run the fp32 products on the CPU through oneDNN. Nothing is rounded or copied."""
        with ExitStack() as stack:
            if not self._onednn_layers and is_onednn_fp32_faster():
                stack.callback(self._onednn_layers.clear)
                for layer in self.list_plain_linears(self._model):
                    if layer.weight.is_cpu:
                        self._onednn_layers.add(layer)
                        stack.enter_context(override_forward(layer, partial(_multiply_with_onednn, layer)))
            yield

    @contextmanager
    def use_dtype(self, dtype: torch.dtype) -> Iterator[None]:
        """Like autocast, but for the blocks alone, and each weight is rounded once, when its layer first runs.

        The output head is excluded because GPT-2's logits lie near -100, where bf16 has a resolution of 0.5.
        """
        weight = next(self._blocks.parameters())
        is_needed = weight.dtype == torch.float32 and dtype != torch.float32 and not self.is_rounding
        with self.use_rounded_forwards(self._create_rounded_forwards(dtype, weight.device) if is_needed else {}):
            yield

    @contextmanager
    def use_rounded_forwards(self, forwards: Mapping[nn.Module, Callable]) -> Iterator[None]:
        """Replace these modules' `forward`. Inside, `use_dtype` has no effect."""
        with ExitStack() as stack:
            if forwards:
                stack.callback(setattr, self, "is_rounding", self.is_rounding)
                self.is_rounding = True
            for module, forward in forwards.items():
                stack.enter_context(override_forward(module, forward))
            yield

    def release_rounded_weights(self) -> None:
        self._rounded_weights.clear()

    def release_stale_weights(self, weight_fingerprint: str) -> None:
        """An edit through `.data` changes no tensor's version, so only the fingerprint reveals it."""
        if weight_fingerprint != self._weight_fingerprint:
            self.release_rounded_weights()
        self._weight_fingerprint = weight_fingerprint

    def _create_rounded_forwards(self, dtype: torch.dtype, device: torch.device) -> dict[nn.Module, Any]:
        # oneDNN's own weight layout is a tenth faster.
        is_packed = device.type == "cpu" and dtype == torch.bfloat16 and bool(list_fast_precisions(device))
        forwards: dict[nn.Module, Any] = {}
        for block in self._blocks:
            forwards[block] = torch.autocast(device.type, dtype)(block.forward)
        for layer in self.list_plain_linears(self._blocks):
            forwards[layer] = partial(self._multiply_rounded, layer, dtype, is_packed)
        # GPT-2's tanh GELU is four times cheaper when fused into the product before it.
        for layer, gelu in find_gelu_inputs(self._blocks, forwards, exact=True).items():
            forwards[layer] = partial(forwards[layer], apply_gelu=True)
            forwards[gelu] = lambda x: x
        return forwards

    def list_plain_linears(self, parent: nn.Module) -> list[Any]:
        """The fp32 layers that only multiply. A subclass or another `forward` may adapt or quantize the weight."""
        return [
            layer
            for layer in parent.modules()
            if (type(layer) is nn.Linear or type(layer).__name__ == "Conv1D")
            and ("forward" not in vars(layer) or layer in self._onednn_layers)
            and type(layer.weight) is nn.Parameter
            and layer.weight.dtype == torch.float32
        ]

    def _multiply_rounded(
        self, layer: Any, dtype: torch.dtype, is_packed: bool, x: Tensor, apply_gelu: bool = False
    ) -> Tensor:
        rounded = self._get_rounded_weights(layer, dtype, is_packed)
        if is_packed:
            activation: tuple[str, list, str] = ("gelu", [], "tanh") if apply_gelu else ("none", [], "")
            return torch.ops.mkldnn._linear_pointwise(x.to(dtype), rounded.weight, rounded.bias, *activation)
        output = nn.functional.linear(x.to(dtype), rounded.weight, rounded.bias)
        return nn.functional.gelu(output, approximate="tanh") if apply_gelu else output

    def _get_rounded_weights(self, layer: Any, dtype: torch.dtype, is_packed: bool) -> _RoundedWeights:
        source_key = (dtype, is_packed, _get_version(layer.weight), _get_version(layer.bias))
        rounded = self._rounded_weights.get(layer)
        if rounded is None or rounded.source_key != source_key:
            with torch.inference_mode(False):
                weight = get_weight_matrix(layer).detach().to(dtype)
                bias = None if layer.bias is None else layer.bias.detach().to(dtype)
                if is_packed:
                    weight = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous())
            rounded = _RoundedWeights(source_key, weight, bias)
            self._rounded_weights[layer] = rounded
        return rounded


def _multiply_with_onednn(layer: Any, x: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x.float(), get_weight_matrix(layer), layer.bias, "none", [], "")


def get_weight_matrix(layer: Any) -> Tensor:
    """[out, in]. GPT-2's Conv1D is a Linear that stores its weight transposed."""
    return layer.weight if isinstance(layer, nn.Linear) else layer.weight.T


def _get_version(parameter: Tensor | None) -> tuple[int, int] | None:
    """A value that changes when `parameter` is replaced or edited in place."""
    if parameter is None:
        return None
    return parameter.data_ptr(), 0 if parameter.is_inference() else parameter._version


def find_gelu_inputs(blocks: nn.ModuleList, layers: Collection[nn.Module], exact: bool) -> dict[nn.Module, nn.Module]:
    """Those of `layers` that feed only an MLP's GELU, each with that module. `exact` accepts only the tanh form."""
    gelus = {}
    for block in blocks:
        mlp = getattr(block, "mlp", None)
        layer = getattr(mlp, "c_fc", None) or getattr(mlp, "dense_h_to_4h", None)
        activation: Any = getattr(mlp, "act", None)
        name = type(activation).__name__
        is_tanh_form = getattr(activation, "approximate", None) == "tanh" or name in UNFUSED_TANH_GELU_NAMES
        if layer is not None and layer in layers and (is_tanh_form or (name == "GELUActivation" and not exact)):
            gelus[layer] = activation
    return gelus
