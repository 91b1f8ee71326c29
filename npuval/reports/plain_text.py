"""Text that is safe to show. `npuval --help` imports this, so it imports no model."""

import re

# Terminal codes, what XML and UTF-8 cannot hold, and the marks that make text read backwards.
_UNPRINTABLE = re.compile(
    r"\x1b\[[0-?]*[ -/]*[@-~]"
    r"|[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


def plain(text: object) -> str:
    return _UNPRINTABLE.sub("", str(text))
