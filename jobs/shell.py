"""What every command shares: options from the environment, the summary, and exit codes."""

import atexit
import dataclasses
import gc
import json
import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer

from pipeline import RunError, UsageError

Json = Annotated[bool, typer.Option("--json", help="Print the summary as one JSON object.")]
Results = Annotated[
    str, typer.Argument(envvar="RAYRCNN_OUTPUT", help="The OUTPUT of `rayrcnn detect`.")
]
Split = Annotated[
    str | None, typer.Option(help="Which part of the dataset. By default the validation split.")
]


def show(summary: Any, *, as_json: bool) -> None:
    """Print a summary dataclass on stdout: its fields as JSON, or its `str` for people."""
    print(json.dumps(dataclasses.asdict(summary)) if as_json else summary)


def build_app(*commands: Callable[..., None]) -> typer.Typer:
    app = typer.Typer(
        help="Faster R-CNN over buckets of images." if len(commands) > 1 else None,
        add_completion=False,
        no_args_is_help=len(commands) > 1,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    for command in commands:
        app.command(context_settings={"auto_envvar_prefix": "RAYRCNN"})(command)
    return app


def run(*commands: Callable[..., None]) -> None:
    """Run the command that `sys.argv` names, or the only one given."""
    atexit.register(gc.freeze)  # else exiting spends a second on torch's and Ray's objects
    try:
        build_app(*commands)()
    except (UsageError, RunError) as error:
        print(f"rayrcnn: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)
