"""One self-contained HTML page for a run, several runs or a sweep."""

from jaxmoe.experiments.report.write import report

__all__ = ["report"]
