"""One self-contained HTML page about a run."""

from pipeline.reporting.page import Report, report

__all__ = ["Report", "report"]
