import unicodedata

from hypothesis import given, settings
from hypothesis import strategies as st

from sae.escaping import escape_control_characters


@settings(max_examples=100, derandomize=True)
@given(st.text(st.characters(max_codepoint=0xE000)))
def test_no_control_character_survives(text):
    assert not {unicodedata.category(character) for character in escape_control_characters(text)} & {
        "Cc",
        "Cs",
        "Zl",
        "Zp",
    }


def test_control_characters_are_escaped_and_other_text_is_untouched():
    assert escape_control_characters("a\x1b[2J\n\u202eb") == r"a\x1b[2J\n\u202eb"
    assert escape_control_characters("a\n\r", keep="\n") == "a\n\\r"
    assert escape_control_characters("café 猫 👩\u200d🚀 <b>") == "café 猫 👩\u200d🚀 <b>"
