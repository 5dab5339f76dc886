"""Log lines, as text or as JSON."""

import json
import logging
from datetime import UTC, datetime


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        facts = (f" {name}={value}" for name, value in getattr(record, "facts", {}).items() if value is not None)
        return super().formatMessage(record) + "".join(facts)


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line | getattr(record, "facts", {}))


def configure(as_json: bool) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Json() if as_json else _Text("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S"))
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.captureWarnings(as_json)
    for package in "stagewise", "stagewise_router", "stagewise_stage":
        logging.getLogger(package).setLevel(logging.INFO)


def is_json() -> bool:
    return any(isinstance(handler.formatter, _Json) for handler in logging.getLogger().handlers)
