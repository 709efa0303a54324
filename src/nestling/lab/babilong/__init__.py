"""Training a small model of any mixer to answer BABILong (Kuratov et al., 2024) from its recurrent state."""

from nestling.lab.babilong.run import BabilongResult, train_babilong
from nestling.lab.babilong.settings import BabilongSettings

__all__ = ["BabilongResult", "BabilongSettings", "train_babilong"]
