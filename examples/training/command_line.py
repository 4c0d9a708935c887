"""Options that every training script takes, and how a script reports a user's mistake."""

import argparse
import io
import math
import os
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from fastconvlstm.data.files import DataError, DataWarning

Recipes = Mapping[str, Mapping[str, Any]]


class UsageError(Exception):
    """The command cannot run as given."""


def run_script(main: Callable[[], object]) -> None:
    """Runs `main`, with one line in place of a traceback for what the user can put right."""
    if sys.getfilesystemencoding() == "ascii":
        # Accents in names and arguments would be escapes, which torch and matplotlib refuse.
        os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])
    if isinstance(sys.stdout, io.TextIOWrapper):  # A notebook's is not.
        sys.stdout.reconfigure(errors="backslashreplace")
    usual_format = warnings.formatwarning

    def format_warning(message: Any, category: Any, *place: Any, **more: Any) -> str:
        is_ours = category is DataWarning
        return (
            f"warning: {message}\n" if is_ours else usual_format(message, category, *place, **more)
        )

    warnings.formatwarning = format_warning
    try:
        main()
        sys.stdout.flush()
    except BrokenPipeError:  # The reader, such as `head`, has had enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes at exit.
        sys.exit(141)
    except (DataError, UsageError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def script_parser(description: str | None, epilog: str | None = None) -> argparse.ArgumentParser:
    """A parser whose help keeps the lines of a script's docstring."""
    return argparse.ArgumentParser(
        description=description, epilog=epilog, formatter_class=argparse.RawDescriptionHelpFormatter
    )


def check_loss(loss: float, step: int) -> None:
    if not math.isfinite(loss):
        advice = "lower --learning-rate" if step else "nothing was updated yet, so check the data"
        raise UsageError(f"the loss is {loss} at step {step + 1}; {advice}")


def number(kind: type, least: float, most: float = math.inf) -> Callable[[str], Any]:
    """An argparse type for a finite int or float in a range."""

    def parse(text: str) -> Any:
        value = kind(text)
        if not (least <= value <= most and value != math.inf):
            expected = f"at least {least}" if most == math.inf else f"{least} to {most}"
            raise argparse.ArgumentTypeError(f"expected {expected}, got {text}")
        return value

    parse.__name__ = kind.__name__  # argparse prints it when the text is not a number
    return parse


def training_parser(description: str | None, recipes: Recipes) -> argparse.ArgumentParser:
    table = [
        f"  {name.replace('_', '-'):<20}{value!s:<12}{recipes['paper'][name]}"
        for name, value in recipes["default"].items()
    ]
    heading = f"{'recipes:':<22}{'default':<12}paper"
    parser = script_parser(description, "\n".join([heading, *table]))
    add = parser.add_argument
    add("--data", type=Path, required=True, help="the folder or file to learn from")
    add("--out", type=Path, required=True, help="the run's folder; the same command resumes it")
    add("--seed", type=number(int, 0, 2**31), default=0)
    add("--repeats", type=number(int, 1, 1000), default=1, help="runs, with seeds from --seed up")
    add("--recipe", choices=recipes, default="default", help="fills in options that are not given")
    add("--batch-size", type=number(int, 1), help="over all processes together")
    add("--learning-rate", type=number(float, 0))
    add("--mixed-precision", choices=("no", "bf16", "fp16"), default="no")
    add("--cpu", action="store_true", help="train on the CPU even if there is a GPU")
    return parser


def parse_with_recipe(
    parser: argparse.ArgumentParser, recipes: Recipes, arguments: Sequence[str] | None
) -> argparse.Namespace:
    parser.set_defaults(**recipes[parser.parse_args(arguments).recipe])
    return parser.parse_args(arguments)
