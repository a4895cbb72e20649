"""The dictionary: a trained sparse autoencoder, in the units of raw activations."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self, get_args

import numpy as np
import torch
from torch import Tensor, nn

from sae.devices import select_device
from sae.dictionary.codes import NORMALIZATION_ATTRIBUTE, Codes
from sae.dictionary.encoder import Encoder
from sae.dictionary.formats import saelens
from sae.dictionary.inputs import clone_inference_tensor, convert_vectors
from sae.dictionary.normalization import Normalization, denormalize_tokens, normalize_tokens
from sae.dictionary.origin import Origin
from sae.dictionary.parameters import (
    PARAMETER_NAMES,
    convert_to_parameter,
    has_finite_norm,
    require_consistent_shapes,
)
from sae.dictionary.screen import Screen
from sae.dictionary.sparse_autograd import (
    SparsePattern,
    attach_encoder_gradient,
    compute_pair_products,
    substitute_copy,
    sum_weighted_rows,
)
from sae.dictionary.weights import DictionaryWeights
from sae.errors import InputError, require_positive
from sae.fingerprint import compute_fast_fingerprint
from sae.kernels.reference import compute_offsets
from sae.side_effects import use_default_tensor_settings

DENSE_ENCODE_MAX_ROWS = 16  # up to this row count a product is memory-bound, and the screen saves nothing


class SAE(nn.Module):
    """A sparse autoencoder or a transcoder, for activations of any leading shape.

    The codes are `relu(x @ W_enc + b_enc)`, kept where they are above `threshold` (JumpReLU) or among a token's `k`
    largest (TopK). The output is `codes @ W_dec + b_dec`. Gradients flow to the input and to the weights through the
    active codes; `threshold` receives none. A 16-bit module computes in fp32, and its threshold stays fp32.

    For more than 16 tokens, `encode` caches copies of the encoder, which follow optimizer steps, assignments and
    in-place edits. A call with under 512 tokens (8,192 on a GPU) can miss an edit of a large encoder through
    `.data` that spans under a sixteenth of both its rows and its columns, so edit under `torch.no_grad()` instead.

    Args:
        encoder: [width, d_in], one row per latent.
        b_enc: [width].
        decoder: [width, d_out], one row per latent. d_out differs from d_in only for a transcoder.
        b_dec: [d_out].
        threshold: [width], for JumpReLU. Default None.
        k: The maximum number of active latents per token, for TopK. Default None.
        subtract_b_dec: Whether `b_dec` is subtracted from the input. Default False.
        normalize: The per-token normalization, which decoding inverts: `none` (default), `center`, `layer_norm` or
            `constant_norm_rescale`.
        origin: The model, layer and site that the dictionary reads. Default None.
        metadata: JSON values that are saved with the dictionary. Default empty.
        copy: If False, the parameters may share memory with the arguments. Default True.

    Attributes:
        W_enc: [d_in, width] parameter.
        b_enc: [width] parameter.
        W_dec: [width, d_out] parameter.
        b_dec: [d_out] parameter.
        threshold: [width] parameter, or None.

    Raises:
        InputError: The shapes disagree, `k` is not above 0, or `normalize` is unknown.
    """

    W_enc: Tensor
    b_enc: Tensor
    W_dec: Tensor
    b_dec: Tensor
    threshold: Tensor | None

    def __init__(
        self,
        encoder: Tensor,
        b_enc: Tensor,
        decoder: Tensor,
        b_dec: Tensor,
        *,
        threshold: Tensor | None = None,
        k: int | None = None,
        subtract_b_dec: bool = False,
        normalize: Normalization = "none",
        origin: Origin | None = None,
        metadata: dict[str, Any] | None = None,
        copy: bool = True,
    ):
        super().__init__()
        require_positive(k=k)
        if normalize not in get_args(Normalization):
            raise InputError(f"normalize must be one of {', '.join(get_args(Normalization))}, got {normalize!r}")
        tensors = {"W_enc": encoder.t(), "b_enc": b_enc, "W_dec": decoder, "b_dec": b_dec, "threshold": threshold}
        require_consistent_shapes(tensors)
        for name, tensor in tensors.items():
            if tensor is not None:
                tensor = tensor.detach().to(torch.float32, copy=copy, memory_format=torch.contiguous_format)
            setattr(self, name, tensor)
        self.k = k
        self.subtract_b_dec = subtract_b_dec
        self.normalize = normalize
        self.origin = origin
        self.metadata = metadata or {}
        self._screen = Screen()

    @classmethod
    def from_weights(cls, weights: DictionaryWeights) -> Self:
        """Wrap the tensors that a file format produced, without copying them.

        Args:
            weights: The tensors, the settings and the metadata, by the names of the constructor's parameters.

        Returns:
            The dictionary.
        """
        return cls(**vars(weights), copy=False)

    @classmethod
    @use_default_tensor_settings()
    def load(cls, folder: str | Path, device: str | torch.device = "cpu") -> Self:
        """Open a run or any SAELens directory.

        Args:
            folder: The directory with `cfg.json` and `sae_weights.safetensors`.
            device: The device for the weights. Default `cpu`.

        Returns:
            The dictionary, in fp32. Its `origin` is None if the files do not determine one.

        Raises:
            InputError: A file is missing or damaged, or uses an unsupported setting.
        """
        return cls.from_weights(saelens.load_weights(Path(folder))).to(select_device(device))

    @use_default_tensor_settings()
    def save(self, folder: str | Path) -> None:
        """Write the dictionary in SAELens's format, in fp32.

        `metadata["evaluation"]` is omitted if the weights have changed since that evaluation.

        Args:
            folder: The output directory. It is created if necessary, and other files in it are kept.

        Raises:
            InputError: A weight is not finite, or SAELens has no architecture with this combination of settings.
        """
        saelens.save_weights(replace(self._export_weights(), metadata=self._select_current_metadata()), Path(folder))

    @property
    def encoder(self) -> Tensor:
        """[width, d_in]: `W_enc.T`, a view. Assigning to it replaces `W_enc`."""
        return self.W_enc.T

    @property
    def decoder(self) -> Tensor:
        """[width, d_out]: `W_dec`. Assigning to it replaces `W_dec`."""
        return self.W_dec

    @property
    def width(self) -> int:
        """The number of latents."""
        return self.W_enc.shape[1]

    @property
    def d_in(self) -> int:
        """The size of an input vector."""
        return self.W_enc.shape[0]

    @property
    def d_out(self) -> int:
        """The size of an output vector."""
        return self.W_dec.shape[1]

    @property
    def device(self) -> torch.device:
        """The device of the weights."""
        return self.W_enc.device

    @property
    def fingerprint(self) -> str:
        """A hash of the current weights and of the settings that affect the codes. `origin` is not included."""
        settings = repr((self.d_in, self.width, self.k and int(self.k), bool(self.subtract_b_dec), self.normalize))
        weights = [weight.float() for weight in self._get_weights().values() if weight is not None]
        return compute_fast_fingerprint([settings, *weights])

    def forward(self, x: Tensor | np.ndarray) -> Tensor:
        """Reconstruct activations: `decode(encode(x))`.

        Args:
            x: [..., d_in] activations.

        Returns:
            [..., d_out], in the dtype of the weights.
        """
        return self.decode(self.encode(x))

    def encode(self, x: Tensor | np.ndarray) -> Codes:
        """Compute the sparse codes of activations.

        Args:
            x: [..., d_in] activations of any dtype, on any device.

        Returns:
            Codes of shape [..., width], on the dictionary's device.

        Raises:
            InputError: The last dimension of `x` is not d_in, or `x` or the encoder contains NaN or infinite values.
        """
        require_consistent_shapes(self._get_weights())
        x = self._convert_activations(x)
        inputs, scale, shift = self._normalize_input(x.reshape(-1, self.d_in))
        encoder = self._create_encoder()
        cached_rows = None
        with torch.no_grad(), self._disable_autocast():
            if not has_finite_norm(inputs) or (scale is not None and not has_finite_norm(scale)):
                raise InputError("the activations contain NaN or infinite values, or their norm overflows")
            if len(inputs) > DENSE_ENCODE_MAX_ROWS:
                rows, latents, values, cached_rows = self._screen.select_active_pairs(inputs, encoder)
            else:
                rows, latents, values = encoder.select_active_pairs(inputs)
        pattern = _create_pattern(compute_offsets(rows, len(inputs)), rows, latents)
        if inputs.dtype != torch.float32:  # the screen's values have only fp32 precision
            values = compute_pair_products(inputs, self.encoder, pattern) + encoder.bias[latents]
        elif encoder.needs_gradient(inputs):
            encoder_rows = self.encoder.float() if cached_rows is None else substitute_copy(self.encoder, cached_rows)
            values = attach_encoder_gradient(values, inputs, encoder_rows, encoder.bias.float(), pattern)
        return Codes(pattern.offsets, rows, latents, values, self.width, scale, shift, tuple(x.shape[:-1]))

    def decode(self, codes: Codes | Tensor | np.ndarray, x: Tensor | np.ndarray | None = None) -> Tensor:
        """Compute the output for sparse or dense codes.

        Args:
            codes: The result of `encode`, or dense codes [..., width]. Dense codes receive a gradient for every
                latent, inactive ones included.
            x: [..., d_in], the activations that were encoded. Default None. It is required only if `normalize` is set
                and the codes are a tensor other than the one `Codes.to_dense` returned, which keeps each token's
                scale and mean.

        Returns:
            [..., d_out], in the dtype of the weights.

        Raises:
            InputError: The codes have another width, or `x` is required and missing.
        """
        require_consistent_shapes(self._get_weights())
        scale, shift = self._get_output_normalization(codes, x)
        decoder = self.W_dec.to(torch.promote_types(self.W_dec.dtype, torch.float32))
        if isinstance(codes, Codes):
            if codes.width != self.width:
                raise InputError(f"expected codes of width {self.width}, got {codes.width}")
            pattern = _create_pattern(codes.offsets, codes.rows, codes.latents)
            output = sum_weighted_rows(clone_inference_tensor(codes.values.to(decoder.dtype)), decoder, pattern)
        else:
            codes = convert_vectors(codes, self.width, "codes", decoder)
            with self._disable_autocast():
                output = codes.reshape(-1, self.width) @ decoder
        _require_token_count(len(output), scale, shift)
        if scale is not None:
            scale = clone_inference_tensor(scale)
        output = denormalize_tokens(output.add_(self.b_dec), scale, shift)
        return output.view(*codes.shape[:-1], self.d_out).to(self.W_dec.dtype)

    def encode_latents(self, x: Tensor | np.ndarray, latent_ids: Tensor | Sequence[int]) -> Tensor:
        """Compute the dense codes of a few latents.

        Args:
            x: [..., d_in] activations.
            latent_ids: [count] latent indexes.

        Returns:
            [..., count], equal to `encode(x).to_dense()[..., latent_ids]`.
        """
        inputs = self._normalize_input(self._convert_activations(x))[0]
        latent_ids = torch.as_tensor(latent_ids, dtype=torch.long, device=self.device)
        with self._disable_autocast():
            return self._create_encoder().compute_latent_codes(inputs, latent_ids)

    def compute_output_scale(self, x: Tensor | np.ndarray) -> Tensor | float:
        """Compute the factor by which decoding multiplies the decoder's rows.

        Args:
            x: [..., d_in] activations.

        Returns:
            [..., 1], or 1.0 if the dictionary does not rescale tokens.
        """
        if self.normalize == "none":
            return 1.0
        scale = normalize_tokens(self._convert_activations(x), self.normalize)[1]
        return 1.0 if scale is None else scale

    @torch.no_grad()
    def select_latents(self, latent_ids: Tensor | Sequence[int]) -> "SAE":
        """Copy some latents into a new dictionary.

        Args:
            latent_ids: [count] latent indexes.

        Returns:
            A frozen fp32 dictionary of width `count` with the same settings. Under TopK only those latents compete.
        """
        latent_ids = torch.as_tensor(latent_ids, dtype=torch.long, device=self.device)
        latent_weights: dict[str, Any] = {
            "encoder": self.W_enc[:, latent_ids].T,
            "b_enc": self.b_enc[latent_ids],
            "decoder": self.W_dec[latent_ids],
            "b_dec": self.b_dec.clone(),
            "threshold": None if self.threshold is None else self.threshold[latent_ids],
        }
        return SAE(**latent_weights, **self._get_settings(), copy=False).requires_grad_(False)

    def extra_repr(self) -> str:
        activation = f"top {self.k}" if self.k else "relu" if self.threshold is None else "jumprelu"
        return f"d_in={self.d_in}, width={self.width}, {activation}, origin={self.origin}"

    def __setattr__(self, name: str, value: Any) -> None:
        """Store a tensor that is assigned to a weight as a contiguous parameter."""
        if name == "encoder":
            if value.device == self.device and value.is_set_to(self.encoder):
                return  # `sae.encoder *= 2` assigns the view that it updated
            name = "W_enc"
            value = value.detach().T
        elif name == "decoder":
            name = "W_dec"
        if name in PARAMETER_NAMES and value is not None:
            current = getattr(self, name, None)
            value = convert_to_parameter(name, value, requires_grad=current is None or current.requires_grad)
        super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for name in PARAMETER_NAMES:  # a copy made in inference mode has inference tensors
            setattr(self, name, getattr(self, name))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """The implementation of `.to`, `.half` and `.cuda`, which here leave the threshold in fp32."""
        threshold = self.threshold

        def convert_tensor(tensor: Tensor) -> Tensor:
            converted = fn(tensor)
            if converted is not tensor:
                self._screen = Screen()  # releases the cached copy of the old weights
            is_threshold = threshold is not None and (tensor is threshold or tensor is threshold.grad)
            return tensor.to(converted.device) if is_threshold and converted.dtype != tensor.dtype else converted

        with torch.inference_mode(False):
            return super()._apply(convert_tensor, recurse)

    def _get_weights(self) -> dict[str, Tensor | None]:
        return {name: getattr(self, name) for name in PARAMETER_NAMES}

    def _get_settings(self) -> dict[str, Any]:
        return {"k": self.k, "subtract_b_dec": self.subtract_b_dec, "normalize": self.normalize, "origin": self.origin}

    def _select_current_metadata(self) -> dict[str, Any]:
        """`metadata`, without an evaluation that names other weights."""
        evaluation = self.metadata.get("evaluation")
        if isinstance(evaluation, dict) and "dictionary" in evaluation and evaluation["dictionary"] != self.fingerprint:
            return {name: value for name, value in self.metadata.items() if name != "evaluation"}
        return self.metadata

    def _export_weights(self) -> DictionaryWeights:
        require_consistent_shapes(self._get_weights())
        tensors = {name: getattr(self, name).detach().float() for name in ("encoder", "b_enc", "decoder", "b_dec")}
        threshold = None if self.threshold is None else self.threshold.detach()
        return DictionaryWeights(**tensors, threshold=threshold, **self._get_settings(), metadata=self.metadata)

    def _create_encoder(self) -> Encoder:
        return Encoder(self.W_enc, self.b_enc, self.threshold, self.k)

    def _disable_autocast(self) -> torch.autocast:
        """A caller's autocast, meant for the language model, would round the codes."""
        return torch.autocast(self.device.type, enabled=False)

    def _convert_activations(self, x: Tensor | np.ndarray) -> Tensor:
        return convert_vectors(x, self.d_in, "activations", self.W_enc)

    def _normalize_input(self, x: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The encoder's input, and the scale and the shift that invert each token's normalization."""
        inputs, scale, shift = normalize_tokens(x, self.normalize)
        return inputs - self.b_dec if self.subtract_b_dec else inputs, scale, shift

    def _get_output_normalization(
        self, codes: Codes | Tensor | np.ndarray, x: Tensor | np.ndarray | None
    ) -> tuple[Tensor | None, Tensor | None]:
        """The scale and the shift, each [n, 1] or None, that `decode` applies."""
        if self.normalize == "none":
            return None, None
        if x is not None:
            x = self._convert_activations(x)
            return normalize_tokens(x.reshape(-1, self.d_in), self.normalize)[1:]
        if isinstance(codes, Codes):
            return codes.scale, codes.shift
        if not hasattr(codes, NORMALIZATION_ATTRIBUTE):
            raise InputError(
                f"with normalize={self.normalize!r}, decoding needs each token's scale and mean, which these dense "
                "codes lack: call decode(codes, x) with the activations that were encoded"
            )
        return getattr(codes, NORMALIZATION_ATTRIBUTE)


def _create_pattern(offsets: Tensor, rows: Tensor, latents: Tensor) -> SparsePattern:
    return SparsePattern(offsets, rows, latents, use_reference_kernels=len(offsets) - 1 <= DENSE_ENCODE_MAX_ROWS)


def _require_token_count(token_count: int, *statistics: Tensor | None) -> None:
    for statistic in statistics:
        if statistic is not None and len(statistic) != token_count:
            raise InputError(f"the codes have {token_count} tokens, but the activations have {len(statistic)}")
