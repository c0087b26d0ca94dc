"""The advice for a job that failed for want of a module that the project's requirements would install."""

from provision.agent.jobs.spec import Spec
from provision.doctor.findings import Finding


def refine(finding: Finding, spec: Spec) -> Finding:
    return finding
