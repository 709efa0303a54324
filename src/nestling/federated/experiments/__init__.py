"""FedNL's experiments and baselines, each federation run in one process."""

from nestling.federated.experiments.running import EXPERIMENTS, run_experiment

__all__ = ["EXPERIMENTS", "run_experiment"]
