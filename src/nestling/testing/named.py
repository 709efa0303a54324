"""The test module that `nestling check` hands to pytest."""

import json
import os

from nestling.testing import MemoryContract, cases_of


class TestMemory(MemoryContract):
    cases = cases_of(**json.loads(os.environ["NESTLING_CHECK"]))
