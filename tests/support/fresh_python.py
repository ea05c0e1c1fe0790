"""For what only a new interpreter shows: imports and peak memory."""

import json
import os
import subprocess
import sys
import textwrap


def run_in_fresh_python(source):
    """Runs `source` with this process's import path, and returns the JSON that it prints."""
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(source)],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)
