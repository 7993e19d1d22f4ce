"""Runs the Python snippets of a JSON file in turn, and writes what each printed, or its error, to a second file."""

import io
import json
import sys
from contextlib import redirect_stdout
from pathlib import Path

if __name__ == "__main__":
    printed = {}
    for name, code in json.loads(Path(sys.argv[1]).read_text()).items():
        with redirect_stdout(io.StringIO()) as output:
            try:
                exec(code, {})
            except Exception as error:
                print(f"{type(error).__name__}: {error}")
        printed[name] = output.getvalue()
    Path(sys.argv[2]).write_text(json.dumps(printed))
