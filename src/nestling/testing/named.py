"""The test module that `nestling check` hands to pytest."""

import json
import os

from nestling.testing import MemoryContract, cases_of


class TestMemory(MemoryContract):
    cases = cases_of(**json.loads(os.environ["NESTLING_CHECK"]))
    device = os.environ["NESTLING_CHECK_DEVICE"]
    cases = cases if device == "cpu" else cases[:1]  # The native back end is for the CPU.
