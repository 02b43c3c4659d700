"""Scores a finished run against labels."""

from pipeline.evaluation.pairing import Pairing, pair_run
from pipeline.evaluation.summary import Evaluation, evaluate, summarize

__all__ = ["Evaluation", "Pairing", "evaluate", "pair_run", "summarize"]
