"""Clamping features: x becomes x + (value - code) * decoder row, which keeps the reconstruction error."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import groupby

import torch
from torch import Tensor

from sae.analysis.steering.blocks import ContextWarning, InterventionBlock, list_site_interventions
from sae.analysis.steering.feature_values import CodeValues, convert_to_float
from sae.analysis.steering.positions import select_positions
from sae.dictionary.sae import SAE
from sae.models.hook_points import HookPoint
from sae.models.hooks import HookCall, InterventionHandle
from sae.models.language_model import LanguageModel

CANDIDATE_MULTIPLIER = 16  # times k: the number of latents that a clamped one is first ranked among, under TopK


@dataclass(frozen=True, eq=False)
class Clamp:
    """One edit of a dictionary's hook point."""

    values: CodeValues = field(default_factory=dict)
    """The code at which to hold each feature."""
    additions: CodeValues = field(default_factory=dict)
    """What to add to each feature's code."""
    shift: Tensor | None = None
    """[d_out]: a vector to add, in the decoder's units."""
    positions: Tensor | None = None
    """As `resolve_positions` returns them."""
    context_warning: ContextWarning = field(default_factory=ContextWarning)
    """Clamps that share it print one message between them."""

    @property
    def is_empty(self) -> bool:
        return not self.values and not self.additions and self.shift is None


def apply_clamp(model: LanguageModel, sae: SAE, clamp: Clamp) -> InterventionBlock[None]:
    """A `with` block inside which `clamp` applies. Blocks may close in any order.

    Consecutive clamps of one dictionary act as one at each position: the latest value of a feature wins, and additions
    sum.
    """

    def register_clamp() -> tuple[InterventionHandle | None, None]:
        if clamp.is_empty:
            return None, None
        edit = _ClampEdit(model, sae, clamp)
        return model.register_intervention(edit.hook_point, edit), None

    return InterventionBlock(register_clamp)


def list_open_clamps(model: LanguageModel, sae: SAE) -> list[Clamp]:
    """The open clamps of this dictionary object, oldest first."""
    return [edit.clamp for group in _group_open_edits(model, sae) for edit in group]


def has_open_clamps(model: LanguageModel, hook_point: HookPoint) -> bool:
    """Whether a clamp of any dictionary edits the output of `hook_point`."""
    return any(isinstance(function, _ClampEdit) for function in list_site_interventions(model, hook_point))


def get_clamped_values(model: LanguageModel, sae: SAE, token_ids: Sequence[int]) -> list[dict[int, float]]:
    """For each token of one sequence, the features that the open clamps of `sae` hold there, and their codes.

    `token_ids` is the sequence as the model receives it, with its BOS if it has one. A code includes the additions to
    its feature. A feature that is only added to is not held, and so is not listed.
    """
    clamps = list_open_clamps(model, sae)
    clamped_values: list[dict[int, float]] = [{} for _ in token_ids]
    if not clamps:
        return clamped_values
    is_content = model.get_content_mask(model.create_batch([token_ids]))[0].tolist()
    for position, values in enumerate(clamped_values):
        selected = [clamp for clamp in clamps if _is_position_selected(clamp.positions, position, is_content[position])]
        for clamp in selected:
            values.update({feature_id: convert_to_float(value) for feature_id, value in clamp.values.items()})
        for clamp in selected:
            for feature_id in clamp.additions.keys() & values.keys():
                values[feature_id] += convert_to_float(clamp.additions[feature_id])
    return clamped_values


def _is_position_selected(positions: Tensor | None, position: int, is_content: bool) -> bool:
    if positions is None:
        return is_content
    if positions.dtype == torch.bool:
        return bool(positions[0, position : position + 1].any())
    return position in positions


class _FeatureVector:
    """`CodeValues` as tensors on the dictionary's device."""

    def __init__(self, sae: SAE, values: CodeValues):
        self._sae = sae
        self._dtype = torch.promote_types(sae.decoder.dtype, torch.float32)
        self.ids = torch.tensor(list(values), dtype=torch.long, device=sae.device)
        constants = [convert_to_float(value) for value in values.values()]
        self._constants = torch.tensor(constants, dtype=self._dtype, device=sae.device)
        self._tensors = {index: value for index, value in enumerate(values.values()) if isinstance(value, Tensor)}

    def compute_values(self) -> Tensor:
        """[n]. Tensors are read in every pass, so that they receive gradients and follow an optimizer."""
        if not self._tensors:
            return self._constants
        values = self._constants.clone()
        for index, tensor in self._tensors.items():
            values[index] = tensor.reshape(())
        return values

    def decode_codes(self, codes: Tensor) -> Tensor:
        """[..., d_out], from `codes` [..., n]."""
        return codes @ self._sae.decoder[self.ids].to(self._dtype)


class _ClampEdit:
    """The intervention of one open clamp."""

    def __init__(self, model: LanguageModel, sae: SAE, clamp: Clamp):
        self.model = model
        self.sae = sae
        self.clamp = clamp
        self.hook_point = HookPoint.from_origin(sae.origin)
        with torch.inference_mode(False):  # a pass inside the block may need gradients
            self.held = _FeatureVector(sae, clamp.values)
            self.added = _FeatureVector(sae, clamp.additions)
            self.encode_latents = create_latent_encoder(sae, list(clamp.values))

    def __call__(self, call: HookCall) -> Tensor:
        # The last of consecutive clamps applies all of them, so that each code is read from the unedited activation.
        earlier_edits: list[_ClampEdit] = []
        for group in _group_open_edits(self.model, self.sae):
            if group[-1] is self:
                change = _compute_change(group, call)
                if earlier_edits and self.hook_point.site == "transcoder":
                    # A transcoder's input does not show the earlier edits, which its output already has.
                    change = _compute_change(earlier_edits + group, call) - _compute_change(earlier_edits, call)
                return call.outputs + change * self.sae.compute_output_scale(call.inputs)
            earlier_edits += group
        return call.outputs


def _group_open_edits(model: LanguageModel, sae: SAE) -> list[list[_ClampEdit]]:
    """The open clamps of `sae`, oldest first, in groups that no other intervention at their site separates."""
    groups = groupby(
        list_site_interventions(model, HookPoint.from_origin(sae.origin)),
        key=lambda function: isinstance(function, _ClampEdit) and function.sae is sae,
    )
    return [list(group) for is_own_clamp, group in groups if is_own_clamp]


def _compute_change(edits: list[_ClampEdit], call: HookCall) -> Tensor:
    """[B, T, d_out]: what the clamps add together, in the decoder's units."""
    masks = [select_positions(edit.clamp.positions, call)[..., None] for edit in edits]
    changes = []
    for index, (edit, mask) in enumerate(zip(edits, masks, strict=True)):
        if edit.clamp.shift is not None:
            changes.append(mask * edit.clamp.shift)
        if edit.clamp.additions:
            changes.append(mask * edit.added.decode_codes(edit.added.compute_values()))
        if edit.clamp.values:
            edit.clamp.context_warning.check_positions(edit.sae, call, mask[..., 0])
            is_held = mask
            for later_edit, later_mask in zip(edits[index + 1 :], masks[index + 1 :], strict=True):
                is_held = is_held & ~(later_mask & torch.isin(edit.held.ids, later_edit.held.ids))
            code_changes = edit.held.compute_values() - edit.encode_latents(call.inputs)
            changes.append(edit.held.decode_codes(torch.where(is_held, code_changes, 0)))
    return sum(changes[1:], changes[0])


def create_latent_encoder(sae: SAE, latent_ids: Sequence[int]) -> Callable[[Tensor], Tensor]:
    """A function from x [..., d_in] to the codes [..., len(latent_ids)] of these latents.

    Under TopK a code depends on all the others. But a latent outside the top k of a subset is outside the top k of
    all, so most tokens need only that subset. It is a copy, so a trainable dictionary does not use it; nor does a GPU,
    where selecting the other tokens would synchronize with the host.
    """
    ids = torch.tensor(latent_ids, dtype=torch.long, device=sae.device)
    is_trainable = any(parameter.requires_grad for parameter in sae.parameters())
    if sae.k is None or not latent_ids or is_trainable or sae.device.type != "cpu":
        return lambda x: sae.encode_latents(x, ids)
    candidate_ids = torch.arange(min(CANDIDATE_MULTIPLIER * sae.k, sae.width), device=sae.device)
    subset = sae.select_latents(torch.cat([ids, candidate_ids[~torch.isin(candidate_ids, ids)]]))
    subset = subset.to(torch.promote_types(sae.decoder.dtype, torch.float32))
    subset_ids = torch.arange(len(ids), device=sae.device)

    def encode_latents(x: Tensor) -> Tensor:
        codes = subset.encode_latents(x, subset_ids)
        may_be_active = codes.any(-1)
        if may_be_active.any():
            return codes.index_put((may_be_active,), sae.encode_latents(x[may_be_active], ids))
        return codes

    return encode_latents
