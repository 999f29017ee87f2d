"""The page that ends a run: the machine, the targets, what was left out and what failed."""

from collections import Counter
from collections.abc import Collection

from benchmarks.gpu_check.findings import Session

_SECTIONS = {
    "Figures": ("measured",),
    "Targets, which are for an H100": ("met", "missed"),
    "Not run": ("not run",),
    "Failures": ("FAILED",),
}


def summarise(session: Session, only: Collection[str]) -> str:
    findings, lines = session.findings(), []
    if machine := session.machine:
        versions = ", ".join(f"{name} {version}" for name, version in machine.versions.items())
        memory = "" if session.rehearsal else f", {machine.memory / 1e9:.0f} GB for JAX"
        lines += [f"{machine.devices} x {machine.card}{memory}; {versions}."]
        lines += [f"Sizes, in bf16: {session.sizes}."]
    if session.rehearsal:
        lines += ["A rehearsal on the CPU: it says nothing about any GPU."]
    for title, statuses in _SECTIONS.items():
        if rows := [f"  {finding}" for finding in findings if finding.status in statuses]:
            lines += ["", f"{title}:", *rows]
    counts = Counter(finding.status for finding in findings)
    scope = f", in {' and '.join(only)} alone" if only else ""
    lines += [
        "",
        f"{'FAILED' if counts['FAILED'] else 'Passed'}: {counts['passed']} checks passed and "
        f"{counts['FAILED']} failed{scope}. The results and the log are in {session.folder}.",
    ]
    return "\n".join(lines).lstrip() + "\n"
