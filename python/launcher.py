#!python
"""pip installs this as `spillway`. It runs the program in the package without importing torch."""

import importlib.util
import os
import sys
from pathlib import Path

package = importlib.util.find_spec("spillway")
if package is None or package.origin is None:
    sys.exit(f"spillway: {sys.executable} does not find the spillway package; check PYTHONPATH")
os.execv(Path(package.origin).with_name("spillway"), sys.argv)
