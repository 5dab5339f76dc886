"""Turns images into embeddings on the first stage, with the vision towers of transformers."""
