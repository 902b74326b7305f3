"""Running a program in a process of its own."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path


def python(program, *arguments, **environment):
    command = [sys.executable, "-c", textwrap.dedent(program), *map(str, arguments)]
    root = Path(__file__).parents[2]
    return subprocess.run(command, capture_output=True, text=True, cwd=root, env=os.environ | environment, timeout=300)
