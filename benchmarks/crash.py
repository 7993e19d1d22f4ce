"""SIGKILL at 20 random moments, on one process and on two ranks under ZeRO. From the project's root:

    python -m benchmarks.crash

After each kill the run is finished, and must have the uninterrupted run's sample keys, losses and weights exactly.
"""

import tempfile
from pathlib import Path

from tests.support.crashes import crash_test

KILLS = 20

if __name__ == "__main__":
    for name, stage in (("one process", 0), ("two ranks under ZeRO-2", 2)):
        with tempfile.TemporaryDirectory() as folder:
            inside_saves = crash_test(Path(folder), KILLS, stage)
        print(f"{name}: {KILLS} kills, {inside_saves} inside a save; every finished run was identical", flush=True)
        assert inside_saves
