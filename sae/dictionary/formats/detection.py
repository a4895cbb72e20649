"""Selection of the reader for a weights file."""

from pathlib import Path

from sae.dictionary.formats import dictionary_learning, gemma_scope, openai, saelens, sparsify
from sae.dictionary.formats.published import PublishedDictionary
from sae.dictionary.formats.tensors import read_state_dict
from sae.errors import InputError


def read_published_dictionary(weights_path: Path) -> PublishedDictionary:
    """Read a weights file and its configs. The readers parse the path, so symbolic links are not resolved."""
    weights_path = weights_path.absolute()
    if weights_path.name == saelens.WEIGHTS_FILE:
        return saelens.read_saelens(weights_path.parent)
    if weights_path.name == sparsify.WEIGHTS_FILE:
        return sparsify.read_sparsify(weights_path)
    if weights_path.name == gemma_scope.VERSION_2_WEIGHTS_FILE:
        return gemma_scope.read_gemma_scope_2(weights_path)
    if weights_path.suffix.lower() == ".npz":
        return gemma_scope.read_gemma_scope(weights_path)
    if weights_path.suffix.lower() in (".pt", ".pth"):
        state = read_state_dict(weights_path)
        if "pre_bias" in state:
            return openai.read_openai(weights_path, state)
        return dictionary_learning.read_dictionary_learning(weights_path, state)
    file_names = ", ".join([saelens.WEIGHTS_FILE, sparsify.WEIGHTS_FILE, gemma_scope.VERSION_2_WEIGHTS_FILE])
    raise InputError(f"{weights_path} is not a supported weights file: expected {file_names}, *.npz or *.pt")
