"""The functions behind the command line: `suggest` a recipe, `check` data against one, `show` a batch."""

from varlen.inspection.checking import check
from varlen.inspection.report import Finding, Report
from varlen.inspection.showing import View, show
from varlen.inspection.suggesting import Suggestion, suggest

__all__ = ["Finding", "Report", "Suggestion", "View", "check", "show", "suggest"]
