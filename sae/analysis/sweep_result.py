"""The result of a steering sweep, and its files."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sae.display import Displayable
from sae.errors import InputError
from sae.files import read_json, require_version, write_atomically, write_json

if TYPE_CHECKING:
    from matplotlib.figure import Figure

VERSION = 2
DATA_FILE = "sweep.json"
PLOT_FILE = "sweep.png"
SWEEP_FILES = (DATA_FILE, PLOT_FILE)
IDENTITY_NAMES = ("dictionary", "model", "model_fingerprint")  # absent from version 1
METRIC_NAMES = ("activation", "keyword_rate", "perplexity", "repetition")


@dataclass(frozen=True, repr=False)
class Sweep(Displayable):
    """The scored continuations of one feature and its controls, at each strength. It prints as a table.

    Attributes:
        feature: The feature's id.
        prompts: The prompts, repeated to one per sample.
        settings: The seed, the keywords and the sampling settings.
        rows: One dict per method and strength, the unsteered one first, with the columns of `table` and `texts`:
            the continuations, in the order of `prompts`.
        directory: Where the sweep is saved; None before that.
        dictionary: The `fingerprint` of the dictionary that steered. This and the next two are None in a sweep of
            format version 1.
        model: The model's hub id or directory.
        model_fingerprint: A hash of the model's weights.
    """

    feature: int
    prompts: list[Any]
    settings: dict[str, Any]
    rows: list[dict[str, Any]]
    directory: Path | None = None
    dictionary: str | None = None
    model: str | None = None
    model_fingerprint: str | None = None

    @property
    def best(self) -> float | None:
        """The strongest value that is fluent, as is each weaker one of its sign; None if there is no such value."""
        feature_rows = [row for row in self.rows if row["method"] == "feature"]
        disfluent_strengths = [row["strength"] for row in feature_rows if not row["fluent"]]

        def is_below_limit(strength: float) -> bool:
            return not any(limit * strength > 0 and abs(limit) < abs(strength) for limit in disfluent_strengths)

        fluent_strengths = [row["strength"] for row in feature_rows if row["fluent"]]
        return max(filter(is_below_limit, fluent_strengths), key=abs, default=None)

    @property
    def metric_names(self) -> list[str]:
        """The metrics that were measured. `keyword_rate` is among them only if keywords were given."""
        return [name for name in METRIC_NAMES if self.rows[0][name] is not None]

    @property
    def table(self) -> list[dict[str, Any]]:
        """The rows without their texts, ready for `pandas.DataFrame`."""
        columns = ["method", "strength", *self.metric_names, "fluent"]
        return [{name: row[name] for name in columns} for row in self.rows]

    def __repr__(self) -> str:
        return str(self)

    def plot(self) -> "Figure":
        """Plot each metric against strength. Hollow markers are not fluent.

        Returns:
            A matplotlib figure with one panel per metric.
        """
        return self._render_figure()

    def save(self, directory: str | Path | None = None) -> None:
        """Write `sweep.json` and `sweep.png`, replacing any earlier ones.

        Args:
            directory: Where to write. Defaults to the sweep's own `directory`.

        Raises:
            InputError: If there is neither.
        """
        directory = directory or self.directory
        if directory is None:
            raise InputError("this sweep has no directory; pass one to `save`")
        directory = Path(directory).expanduser()
        names = (*IDENTITY_NAMES, "feature", "best", "settings", "prompts", "rows")
        content = {name: getattr(self, name) for name in names}
        with write_atomically(directory / PLOT_FILE) as temporary_path:
            self.plot().savefig(temporary_path, dpi=100)
        write_json(directory / DATA_FILE, {"version": VERSION} | content)

    @classmethod
    def load(cls, folder: str | Path) -> "Sweep":
        """Open a saved sweep.

        Args:
            folder: The directory that holds `sweep.json`.

        Raises:
            InputError: If the file is damaged, or of a later format version.
        """
        path = Path(folder).expanduser() / DATA_FILE
        content = read_json(path)
        require_version(path, content.get("version"), VERSION)
        try:
            fields = {name: content[name] for name in ("feature", "prompts", "settings", "rows")}
        except KeyError as missing_key:
            raise InputError(f"{path} is damaged: it has no {missing_key}") from None
        fields |= {name: content.get(name) for name in IDENTITY_NAMES}
        return cls(**fields, directory=path.parent)
