"""Loaded by schemathesis, to get its bodies past the rules that an OpenAPI document cannot state.

A random body has dozens of fields, and nearly always names another model or a token that does not exist. So one that
is refused is sent again without the field that the error names, and every answer counts.
"""

from pathlib import Path

import schemathesis

_NEEDED = {"prompt": "the", "messages": [{"role": "user", "content": "the"}]}


def _blamed(error, body):
    """The field that an error names, as its parameter or in its message."""
    named = (error["param"] or "").partition(".")[0]
    formats = [name for name in body if name.startswith(("guided_", "structured_", "response_format"))]
    if named == "response_format" or "schema" in error["message"]:
        return next(iter(formats), None)
    mentioned = [name for name in body if len(name) > 1 and name in error["message"]]
    return named if named in body else next(iter(mentioned), None)


@schemathesis.hook
def before_call(context, case, kwargs):
    """Keeps each reply short."""
    if case.path.endswith("completions") and isinstance(body := case.body, dict):
        body.setdefault("max_tokens", 8)
        for name, most in ("max_tokens", 8), ("max_completion_tokens", 8), ("n", 3):
            if type(body.get(name)) is int and body[name] > most:
                body[name] = most


def _send_again(case, response):
    for _ in range(12):
        if response.status_code not in (400, 404) or not (name := _blamed(response.json()["error"], case.body)):
            break
        case.body = {key: value for key, value in case.body.items() if key != name}
        case.body |= {name: _NEEDED[name]} if name in _NEEDED else {}
        response = case.call()
    return response


@schemathesis.check
def generation_does_not_fail(context, response, case):
    if case.path.endswith("completions") and isinstance(case.body, dict):
        response = _send_again(case, response)
        with Path("outcomes").open("a") as outcomes:
            print(case.path, response.status_code, file=outcomes)
        assert response.status_code < 500, response.text
        assert 'data: {"error"' not in response.text
