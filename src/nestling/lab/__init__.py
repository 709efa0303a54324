"""The recall lab: small models on synthetic tasks, to learn why a memory fails to recall."""

from nestling.lab.arms import arm_names
from nestling.lab.diagnosis import Diagnosis, diagnose
from nestling.lab.findings import Finding, Outcome
from nestling.lab.running import Report, run, sweep
from nestling.lab.trial import Trial

__all__ = ["Diagnosis", "Finding", "Outcome", "Report", "Trial", "arm_names", "diagnose", "run", "sweep"]
