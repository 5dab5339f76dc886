"""Guesses tokens on the last stage, with a small draft model or with the checkpoint's own prediction layer."""
