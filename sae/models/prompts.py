"""Converting prompts, plain or chat, to the token ids that the model continues."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jinja2 import TemplateError

from sae.dictionary.origin import Origin
from sae.errors import InputError
from sae.models.language_model import LanguageModel

MAX_CHARACTERS_PER_TOKEN = 64  # bounds the text that is worth tokenizing for a given token count
CONTINUATION_ANCHORS = ("\n", "0", "=")  # tokenizers rarely merge all of these with the text after them

Prompt = str | Sequence[Mapping[str, str]]
"""A text to continue, or a conversation: `[{"role": "user", "content": "Hello"}]`."""


def is_single_prompt(value: Any) -> bool:
    if isinstance(value, str):
        return True
    return isinstance(value, Sequence) and any(isinstance(item, Mapping) for item in value)


def convert_to_list(value: Any) -> list[Any]:
    """The items of an iterable. A single prompt, text or number becomes a list of one."""
    return [value] if is_single_prompt(value) or not isinstance(value, Iterable) else list(value)


def require_text(text: str) -> str:
    if not isinstance(text, str):
        raise InputError(f"expected a text, got {text!r:.60}")
    if not text:
        raise InputError("the text is empty")
    return text


def tokenize_prompt(
    model: LanguageModel,
    prompt: Prompt,
    chat: bool = False,
    reserved_token_count: int = 0,
    origin: Origin | None = None,
) -> list[int]:
    """The whole prompt, never truncated. `reserved_token_count` more tokens must fit the context.

    It starts with a BOS if the model has its own and `origin.prepend_bos` is not False.
    """
    if not is_single_prompt(prompt):
        raise InputError(f"a prompt is a text or a list of chat messages, got {prompt!r:.60}")
    character_count = len(str(prompt))
    if character_count > MAX_CHARACTERS_PER_TOKEN * model.max_positions:
        raise InputError(f"{character_count} characters will not fit the model's {model.max_positions} tokens")
    if not isinstance(prompt, str):
        token_ids = _tokenize_conversation(model, prompt)
    elif chat:
        token_ids = _tokenize_conversation(model, [{"role": "user", "content": prompt}])
    else:
        token_ids = model.tokenize_texts([prompt])[0]
        if origin is None or origin.prepend_bos is not False:
            token_ids = model.add_special_tokens(token_ids)
        token_ids = token_ids or [get_start_token_id(model)]
    if len(token_ids) + reserved_token_count > model.max_positions:
        subject = f"a prompt of {len(token_ids)} tokens"
        if reserved_token_count:
            subject += f" and {reserved_token_count} new ones"
        raise InputError(f"{subject} will not fit the model's context of {model.max_positions}")
    return token_ids


def get_start_token_id(model: LanguageModel) -> int:
    """The token that generation starts from when there is no prompt.

    Without a BOS it is the config's, as in transformers: Qwen's separates documents, whereas its EOS ends a chat turn.
    """
    config_token_id: Any = getattr(model.model.config.get_text_config(), "bos_token_id", None)
    if model.has_own_bos or config_token_id not in model.special_token_ids.tolist():
        return model.bos_token_id
    return config_token_id


def tokenize_continuation(model: LanguageModel, prompt_text: str, continuation: str) -> list[int]:
    """The tokens that append `continuation` to the tokens of `prompt_text`.

    Tokenized alone, it would get SentencePiece's leading space. Tokenized with the prompt, it may merge with the
    prompt's last token; it then follows a neutral text instead.
    """
    for anchor in (prompt_text, *CONTINUATION_ANCHORS):
        anchor_ids, joined_ids = model.tokenize_texts([anchor, anchor + continuation])
        is_anchor_lost = anchor != prompt_text and not anchor_ids  # a normalizer removed it
        if joined_ids[: len(anchor_ids)] == anchor_ids and not is_anchor_lost:
            return joined_ids[len(anchor_ids) :]
    return model.tokenize_texts([continuation])[0]


def _tokenize_conversation(model: LanguageModel, messages: Sequence[Mapping[str, str]]) -> list[int]:
    if not model.tokenizer.chat_template:
        raise InputError(f"{model.name} has no chat template; give it plain text")
    if not all(isinstance(message, Mapping) and {"role", "content"} <= message.keys() for message in messages):
        raise InputError("each chat message needs a role and a content")
    try:
        # The template writes whichever first token the model was tuned with, so none is added.
        return model.tokenizer.apply_chat_template(list(messages), add_generation_prompt=True, return_dict=False)
    except TemplateError as error:
        raise InputError(f"the model's chat template refuses these messages: {error}") from None
