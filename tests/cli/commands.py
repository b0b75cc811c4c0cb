"""Running the installed commands."""

import subprocess
import sys
from pathlib import Path

BIN = Path(sys.executable).parent


def run(*arguments, program="bentobelt", **options):
    return subprocess.run([BIN / program, *map(str, arguments)], capture_output=True, text=True, **options)
