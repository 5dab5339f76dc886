"""Prints the dependencies in ./pyproject.toml, except those named, for an image to install before the code."""

import re
import sys
import tomllib
from pathlib import Path

for requirement in tomllib.loads(Path("pyproject.toml").read_text())["project"]["dependencies"]:
    if re.split(r"[^\w.-]", requirement)[0] not in sys.argv[1:]:
        print(requirement)
