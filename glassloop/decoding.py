"""Turns the bytes of a user's data file or config into text."""

import logging
import re
from pathlib import Path

from charset_normalizer import from_bytes

from glassloop.errors import LineError

log = logging.getLogger(__name__)

UTF_16_OR_32 = ["utf_16", "utf_16_le", "utf_16_be", "utf_32"]
# Matches if the first non-ASCII character, if any, is UTF-8. An early zero byte rules UTF-8 out.
STARTS_AS_UTF_8 = re.compile(
    rb"(?s)(?!.{,7}\0)[\0-\x7f]*+(\Z|[\xc2-\xdf][\x80-\xbf]|[\xe0-\xf4][\x80-\xbf]{2})"
)


def decode(path: Path, data: bytes) -> str:
    """The text of the file `path`, with no byte-order mark and with LF for every line end."""
    # Given a free choice, the library takes short sums such as "½+¼" for another encoding, and
    # reads all of a UTF-8 file as Windows-1252 if one byte is damaged. So the choice is narrowed.
    others = UTF_16_OR_32 if b"\0" in data else ["cp1252"]
    allowed = ["utf_8"] if STARTS_AS_UTF_8.match(data) else others
    match = from_bytes(data, cp_isolation=allowed, threshold=0.5).best()
    if match is None:
        readable = re.split("[\0\udc80-\udcff]", data.decode(errors="surrogateescape"), maxsplit=1)
        cause = "the text is damaged, or is not UTF-8, UTF-16 or Windows-1252. Save it as UTF-8."
        raise LineError(path, readable[0].count("\n") + 1, cause)
    if match.encoding != "utf_8" and not match.bom:
        log.warning("%s is not UTF-8; reading it as %s.", path, match.encoding)
    return str(match).removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
