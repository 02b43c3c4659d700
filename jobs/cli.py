"""The `rayrcnn` console script."""

from jobs.detect_bucket import detect
from jobs.evaluate import evaluate
from jobs.export import export
from jobs.pack import pack
from jobs.report import report
from jobs.shell import run
from jobs.train import train

COMMANDS = (detect, train, evaluate, report, export, pack)


def main() -> None:
    run(*COMMANDS)
