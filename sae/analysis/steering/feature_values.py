"""Validating the feature ids and values of an intervention, and converting the values to their features' units."""

import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sae.dictionary.sae import SAE
from sae.errors import InputError

FeatureValue = float | str | Tensor
"""A number in the feature's own units, or a string such as "4x": a multiple of its maximum activation."""
FeatureValues = Mapping[int, FeatureValue]
CodeValues = Mapping[int, float | Tensor]
"""Values in their features' own units. A value is a one-element tensor only if it requires a gradient."""

MAX_EDIT_NORM = 1e15  # above this, the square in the model's next normalization overflows and the logits are NaN


def convert_to_float(value: Any) -> float:
    return float(value.detach() if isinstance(value, Tensor) else value)


@dataclass(frozen=True)
class FeatureValueResolver:
    """Resolves user input for one dictionary. `get_max_activation(feature_id)` is called only for relative values."""

    sae: SAE
    model_dtype: torch.dtype
    get_max_activation: Callable[[int], float]

    def resolve_values(self, values: FeatureValues | None) -> CodeValues:
        if values is None:
            return {}
        if not isinstance(values, Mapping):
            raise InputError(f"expected feature ids and their values, as in {{123: 8.5}}, got {values!r}")
        resolved_values: dict[int, float | Tensor] = {}
        for key, value in values.items():
            feature_id = self.resolve_id(key)
            resolved_values[feature_id] = self.resolve_value(feature_id, value)
            if isinstance(value, Tensor) and value.requires_grad:
                resolved_values[feature_id] = value
        return resolved_values

    def resolve_id(self, key: Any) -> int:
        try:
            feature_id = operator.index(key)
        except TypeError:
            raise InputError(f"a feature id must be an integer, got {key!r}") from None
        if not 0 <= feature_id < self.sae.width:
            raise InputError(f"no feature {feature_id}: the ids run from 0 to {self.sae.width - 1}")
        return feature_id

    def resolve_value(self, feature_id: int, value: FeatureValue) -> float:
        """`value` in the feature's own units."""
        is_relative = isinstance(value, str) and value.lower().endswith("x")
        try:
            number = convert_to_float(str(value)[:-1] if is_relative else value)
        except (TypeError, ValueError, OverflowError, RuntimeError):
            number = math.nan
        if not math.isfinite(number):
            raise InputError(f"feature {feature_id} needs a finite value such as 8.5 or 4x, got {value!r}")
        if is_relative and number:
            max_activation = self.get_max_activation(feature_id)
            if not max_activation:
                raise InputError(
                    f"feature {feature_id} never fired in the index, so {value} is undefined; give a number"
                )
            number *= max_activation
        edit_norm = abs(number) * float(self.sae.decoder[feature_id].detach().float().norm())
        if not edit_norm < min(torch.finfo(self.model_dtype).max, MAX_EDIT_NORM):
            raise InputError(f"{value} for feature {feature_id} overflows the model's {self.model_dtype}")
        return number
