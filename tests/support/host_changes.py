"""Asks a router to add or drain hosts."""

import re

FLAGS = "--max-num-batched-tokens", 64, "--max-num-seqs", 8, "--kv-cache-tokens", 2048, "--speculative-tokens", 0


def ask(server, action, address):
    return server.http.post(f"/cluster/{action}", json={"address": address})


def assert_refused(server, action, address, reason):
    """Check that a change is refused for a reason that matches this pattern, and return the match."""
    response = ask(server, action, address)
    assert response.status_code == 409, response.text
    match = re.search(f"^Cannot {action} .*{reason}", response.json()["error"]["message"])
    assert match, response.text
    return match
