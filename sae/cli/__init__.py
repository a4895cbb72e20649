"""The `sae` command. Each subcommand is a module in this package with a `main(args)`."""

import atexit
import gc
import io
import os
import signal
import sys
from importlib import import_module
from typing import NamedTuple, NoReturn, cast

from sae.errors import InputError
from sae.escaping import escape_control_characters


class Command(NamedTuple):
    module_name: str
    description: str


COMMANDS = {
    "harvest": Command("harvest", "store a language model's activations"),
    "train": Command("train", "train a sparse autoencoder"),
    "eval": Command("evaluate", "measure a dictionary on held-out text"),
    "features": Command("features", "index, show and search the features"),
    "steer": Command("steer", "generate text with features clamped"),
    "probe": Command("probe", "classify labelled texts from their features"),
    "mnist": Command("mnist", "train and compare the MNIST baseline autoencoders"),
    "import": Command("importing", "convert another library's dictionary to a run"),
}


def run_as_process() -> NoReturn:
    """Run `main` and exit without garbage collection, which takes 2 seconds with torch and transformers loaded."""
    exit_code = None

    @atexit.register  # registered before any library's handler, so it runs after them all
    def exit_immediately() -> None:
        # CUDA's profilers and NCCL's log write from C's exit handlers, which `_exit` skips.
        cuda = sys.modules.get("torch.cuda")
        if exit_code == 0 and not (cuda and cuda.is_initialized()):
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(0)

    # Corpus text must print even into a pipe with a legacy encoding, as on Windows.
    cast(io.TextIOWrapper, sys.stdout).reconfigure(errors="backslashreplace")
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    exit_code = main()
    sys.exit(exit_code)


def main(argv: list[str] | None = None) -> int:
    name, *args = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if name in ("-h", "--help"):
        _print_usage()
        return 0
    if name == "--version":
        from importlib.metadata import version

        print("sparsescope", version("sparsescope"))
        return 0
    # A scheduler's SIGTERM raises KeyboardInterrupt, as Ctrl-C does.
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        if name not in COMMANDS:
            raise InputError(f"no command {name!r}; choose from {', '.join(COMMANDS)}")
        import_module(f"sae.cli.{COMMANDS[name].module_name}").main(args)
    except (InputError, OSError) as error:
        print(f"sae: error: {escape_control_characters(' '.join(str(error).splitlines()))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt as interrupt:
        print(f"sae: {str(interrupt) or 'interrupted'}", file=sys.stderr)
        return 130
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
    return 0


def _print_usage() -> None:
    print("usage: sae COMMAND [options]\n")
    for name, command in COMMANDS.items():
        print(f"  {name:<10}{command.description}")
    print("\n`sae COMMAND --help` lists a command's options, and `sae --version` prints the release.")
