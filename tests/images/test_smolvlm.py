"""Serves real weights that see."""

import pytest

from support.smolvlm import check_smolvlm


@pytest.mark.slow
def test_smolvlm_matches_transformers_and_names_shapes():
    check_smolvlm(size={"longest_edge": 1024})  # That makes a third of the tiles. `make models` has them all.
