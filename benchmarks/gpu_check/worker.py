"""The entry point of the process that runs one part."""

import faulthandler
import json
import pkgutil
import sys
from pathlib import Path

from benchmarks.gpu_check.findings import Report, Session


def main(job: str) -> None:
    name, function, seconds, fields = json.loads(job)
    # The log then shows where a part was when it crashed, or when its time ran out.
    faulthandler.enable()
    faulthandler.dump_traceback_later(max(seconds - 2, 1))
    paths = {key: Path(fields[key]) for key in ("folder", "scratch")}
    report = Report(Session(**fields | paths), name)
    report.session.share_the_card()
    with report.attempt("finishing"):
        pkgutil.resolve_name(function)(report)


if __name__ == "__main__":
    main(sys.argv[1])
