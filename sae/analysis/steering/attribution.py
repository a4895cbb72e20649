"""Attributing a next-token logit to features, with one backward pass."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sae.dictionary.codes import Codes
from sae.dictionary.sae import SAE
from sae.errors import InputError
from sae.models.hook_points import HookPoint
from sae.models.hooks import HookCall
from sae.models.language_model import LanguageModel
from sae.models.prompts import Prompt, tokenize_continuation, tokenize_prompt
from sae.models.token_batch import TokenBatch
from sae.models.token_decoding import decode_tokens_in_context
from sae.side_effects import use_default_tensor_settings


@dataclass(frozen=True)
class Attribution:
    """One feature's effect on a logit.

    Attributes:
        id: The feature's id.
        effect: To first order, how far the logit falls, relative to the mean logit or to that of `versus`, when the
            feature is clamped to 0.
        position: Where the effect is largest. The first token, usually the BOS, is position 0.
        token: The token at `position`, as the whole characters that it is part of.
        activation: The feature's code at `position`.
    """

    id: int
    effect: float
    position: int
    token: str
    activation: float


@use_default_tensor_settings()
@torch.no_grad()
def attribute_logit(
    model: LanguageModel,
    sae: SAE,
    prompt: Prompt,
    target_token: str | int,
    versus: str | int | None = None,
    chat: bool = False,
) -> list[Attribution]:
    """The prompt's active features, by decreasing effect on the logit of `target_token` minus that of `versus`.

    Without `versus` the mean logit is subtracted, since a shift of all logits changes no probability.
    """
    model.require_causal("attribute")
    assert sae.origin is not None
    token_ids = tokenize_prompt(model, prompt, chat, origin=sae.origin)
    if len(token_ids) > sae.origin.context:
        raise InputError(
            f"the prompt has {len(token_ids)} tokens, but the dictionary's codes are valid only within its context of "
            f"{sae.origin.context}; shorten the prompt, or train with a larger --context"
        )
    prompt_text = prompt if isinstance(prompt, str) and not chat else model.tokenizer.decode(token_ids)
    target_id = _resolve_token_id(model, prompt_text, target_token)
    versus_id = None if versus is None else _resolve_token_id(model, prompt_text, versus)
    batch = model.create_batch([token_ids])
    positions = model.get_content_mask(batch)[0].nonzero()[:, 0]
    if not len(positions):
        return []
    inputs, gradients = _compute_logit_gradients(model, sae, batch, target_id, versus_id)
    inputs = inputs[positions]
    codes = sae.encode(inputs)
    effects = _compute_code_effects(sae, codes, gradients[positions] * sae.compute_output_scale(inputs))
    total_effects = effects.new_zeros(codes.width).index_add_(0, codes.latents, effects).tolist()

    order = effects.abs().argsort()
    occurrences = zip(positions[codes.rows[order]].tolist(), codes.values[order].tolist(), strict=True)
    # A later entry overwrites an earlier one, so each feature keeps its largest effect.
    strongest_occurrences = dict(zip(codes.latents[order].tolist(), occurrences, strict=True))
    tokens = decode_tokens_in_context(model, token_ids)
    attributions = [
        Attribution(feature_id, total_effects[feature_id], position, tokens[position], code)
        for feature_id, (position, code) in strongest_occurrences.items()
    ]
    return sorted(attributions, key=lambda attribution: -attribution.effect)


def _compute_logit_gradients(
    model: LanguageModel, sae: SAE, batch: TokenBatch, target_id: int, versus_id: int | None
) -> tuple[Tensor, Tensor]:
    """The dictionary's inputs, and the gradient at the hook point's outputs: [T, d] each."""
    recorded: dict[str, Tensor] = {}

    def track_outputs(call: HookCall) -> Tensor:
        recorded["inputs"] = call.inputs.detach()
        recorded["outputs"] = call.outputs.detach().requires_grad_()
        return recorded["outputs"]

    hook_point = HookPoint.from_origin(sae.origin)
    with torch.inference_mode(False), torch.enable_grad(), model.register_intervention(hook_point, track_outputs):
        # Autograd cannot save token ids that were created in inference mode.
        batch = replace(batch, input_ids=batch.input_ids.clone(), attention_mask=batch.attention_mask.clone())
        logits = model.compute_logits(batch, logits_to_keep=1)[0, -1].float()
        baseline = logits.mean() if versus_id is None else logits[versus_id]
        (gradients,) = torch.autograd.grad(logits[target_id] - baseline, recorded["outputs"])
    return recorded["inputs"][0], gradients[0].float()


def _compute_code_effects(sae: SAE, codes: Codes, gradients: Tensor) -> Tensor:
    """[active]: each code times the gradient along its decoder row."""
    latents_by_row = codes.latents.split(codes.offsets.diff().tolist())
    code_gradients = [
        sae.decoder[latents].to(gradients.dtype) @ gradients[row] for row, latents in enumerate(latents_by_row)
    ]
    return codes.values * torch.cat(code_gradients)


def _resolve_token_id(model: LanguageModel, prompt_text: str, token: str | int) -> int:
    """The id that `token` has when it follows `prompt_text`."""
    if not isinstance(token, str):
        if token not in range(len(model.tokenizer)):
            raise InputError(f"no token {token}: the ids run from 0 to {len(model.tokenizer) - 1}")
        return int(token)
    token_ids = tokenize_continuation(model, prompt_text, token)
    if len(token_ids) != 1:
        tokens = decode_tokens_in_context(model, token_ids)[:8]
        raise InputError(
            f"{token!r:.60} is {len(token_ids)} tokens, not one: {tokens} (a word usually starts with a space)"
        )
    return token_ids[0]
