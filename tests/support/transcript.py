"""Runs the `vlp` and `python` commands of a JSON file in this process, so that torch is imported once.

Each is a folder and the words to type there. A second file gets each one's exit status and all that it printed.
"""

import io
import json
import runpy
import sys
import traceback
from contextlib import chdir, redirect_stderr, redirect_stdout
from pathlib import Path

from accelerate.state import AcceleratorState

from vlp.cli import main


def exit_status(program, *words):
    try:
        if program == "vlp":
            main(words)
        else:
            sys.argv = list(words)
            runpy.run_path(words[0], run_name="__main__")
    except SystemExit as stop:
        return stop.code
    except Exception:
        traceback.print_exc()
        return 1
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
    return 0


if __name__ == "__main__":
    source, target = map(Path, sys.argv[1:])
    results = []
    for folder, words in json.loads(source.read_text()):
        with chdir(folder), redirect_stdout(io.StringIO()) as printed, redirect_stderr(printed):
            results.append((exit_status(*words), printed.getvalue()))
    target.write_text(json.dumps(results))
