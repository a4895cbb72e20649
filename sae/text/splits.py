"""Assigning the files of a directory to splits, by their paths."""

import re
from dataclasses import dataclass
from pathlib import Path

from sae.errors import InputError
from sae.text.file_formats import remove_compression_suffix

ALL_SPLITS = "all"
SPLIT_BY_WORD = {
    "train": "train", "training": "train",
    "validation": "validation", "valid": "validation", "val": "validation", "dev": "validation", "eval": "validation",
    "test": "test", "testing": "test", "heldout": "test", "holdout": "test",
}  # fmt: skip
# These further words are too common to name a split alone, as in a source tree's `tests/`.
SPLIT_BY_PAIRED_WORD = SPLIT_BY_WORD | {"tests": "test", "devtest": "test", "evaluation": "validation"}
PAIRED_WORD_PATTERN = re.compile("|".join(sorted(SPLIT_BY_PAIRED_WORD, key=len, reverse=True)))
IGNORED_WORDS = {"", "of"}  # as in train-00000-of-00002


@dataclass(frozen=True)
class SplitName:
    split: str
    is_whole_name: bool
    """True for `train/` and `train-01.txt`; False for `night-train.txt`."""


def select_split(root: Path, paths: list[Path], split: str) -> tuple[list[Path], list[Path]]:
    """The files under `root` that belong to `split`. If no path names a split, every split has all files.

    The second list has those of them that are `train` only by default, although another file names that split.
    """
    if split == ALL_SPLITS:
        return paths, []
    requested_split = SPLIT_BY_WORD.get(split, split)
    split_by_word = {split: split} | SPLIT_BY_WORD
    paired_names = _find_paired_names(root, paths)
    name_by_path = {path: _find_split_name(root, path, split_by_word) or paired_names.get(path) for path in paths}
    names = {name for name in name_by_path.values() if name}
    if not names:
        return paths, []
    # Beside an explicit `train`, a file such as `unseen.csv` may be test data.
    default_split = None if SplitName("train", is_whole_name=True) in names else "train"
    split_by_path = {path: name.split if name else default_split for path, name in name_by_path.items()}
    if selected_paths := [path for path in paths if split_by_path[path] == requested_split]:
        has_named_train_file = any(name.split == "train" for name in names)
        return selected_paths, [path for path in selected_paths if has_named_train_file and not name_by_path[path]]
    available_splits = ", ".join(sorted(set(filter(None, split_by_path.values()))))
    raise InputError(f"{root} has no split '{split}'; it has {available_splits}, and '{ALL_SPLITS}' for every file")


def _find_split_name(root: Path, path: Path, split_by_word: dict[str, str]) -> SplitName | None:
    """The split that the path below `root` names. A whole name takes precedence over a word in a longer name."""
    names: set[SplitName] = set()
    for part in remove_compression_suffix(path).with_suffix("").relative_to(root).parts:
        words = _split_words(part)
        names.update(SplitName(split_by_word[word], len(words) == 1) for word in words if word in split_by_word)
    names = {name for name in names if name.is_whole_name} or names
    if len(names) > 1:
        splits = " and ".join(sorted(name.split for name in names))
        raise InputError(f"{path} names the splits {splits}; rename it, or read every file as the split '{ALL_SPLITS}'")
    return next(iter(names), None)


def _find_paired_names(root: Path, paths: list[Path]) -> dict[Path, SplitName]:
    """The splits of paths that differ only in "train" and another split's word, as `mytrain.csv` and `mytest.csv`."""
    path_by_name = {str(path.relative_to(root)).lower(): path for path in paths}
    names = {}
    for name, path in path_by_name.items():
        for match in PAIRED_WORD_PATTERN.finditer(name):
            split = SPLIT_BY_PAIRED_WORD[match[0]]
            for train_word in ("train", "training"):
                train_path = path_by_name.get(name[: match.start()] + train_word + name[match.end() :])
                if train_path and split != "train":
                    names[train_path] = SplitName("train", is_whole_name=False)
                    names[path] = SplitName(split, is_whole_name=False)
    return names


def _split_words(name: str) -> list[str]:
    """The lower-case words of a name, without a final "set" or "data": `TestSet_2` and `testset` give ["test"]."""
    name = re.sub("([a-z])([A-Z])", r"\1 \2", name).lower()
    name = re.sub("(held|hold)[ _-]out", r"\1out", name)
    words = (re.sub("(data)?(set)?$", "", word) for word in re.findall(r"[^\W\d_]+", name))
    return [word for word in words if word not in IGNORED_WORDS]
