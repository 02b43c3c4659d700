"""The `rayrcnn` console script."""

from jobs.shell import run


def main() -> None:
    run(
    )
