"""Users' text, made safe to print."""

import json


def plain(text: str) -> str:
    """Without the control characters that would steer a terminal."""
    return "".join(each if each.isprintable() else json.dumps(each)[1:-1] for each in text)
