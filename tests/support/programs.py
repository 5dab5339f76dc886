"""Other projects' programs, which `.ci/programs` installs."""

import os
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def program(name):
    """Its path. Without it the test is skipped, except in CI."""
    found = shutil.which(name, path=f"{ROOT}/.programs/bin:{os.environ['PATH']}")
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed: run .ci/programs")
    return found
