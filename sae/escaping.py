"""Escaping of corpus and model text for display."""

import re

# Control characters, line separators, bidirectional marks and lone surrogates.
_CONTROL_PATTERN = re.compile(r"[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufeff]")


def escape_control_characters(text: str, keep: str = "") -> str:
    r"""`text` with each control character that is not in `keep` replaced by its escape sequence (`\n`, `\x1b`)."""
    return _CONTROL_PATTERN.sub(
        lambda match: match[0] if match[0] in keep else match[0].encode("unicode_escape").decode(), text
    )
