"""Reading a log of any size, as people save it."""

import codecs
import itertools
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from npuval.diagnosis.scan import BLOCK_BYTES, Diagnosis, diagnose_blocks
from npuval.errors import UsageError

_GZIP = b"\x1f\x8b"
_OTHER_ARCHIVES = (b"PK\x03\x04", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"BZh9", b"7z\xbc\xaf", b"Rar!")


def diagnose_file(path: Path | str) -> Diagnosis:
    """The cause in a log: UTF-8, UTF-16 or GB18030, plain or gzipped. Raises UsageError."""
    try:
        with open(path, "rb") as file:
            return diagnose_stream(file, str(path))
    except OSError as error:
        raise UsageError(f"{path}: {(error.strerror or str(error)).lower()}") from None


def diagnose_stream(stream: IO[bytes], name: str) -> Diagnosis:
    """The same for an open file or a pipe. Errors call it `name`."""
    blocks = iter(lambda: stream.read(BLOCK_BYTES), b"")
    first, blocks = _peek(blocks)
    if first.startswith(_OTHER_ARCHIVES):
        raise UsageError(
            f"{name}: this is an archive; unpack it first (only gzip is read as it is)"
        )
    if first.startswith(_GZIP):
        first, blocks = _peek(_unzipped(blocks, name))
    if encoding := _wide_encoding(first):
        blocks = (text.encode() for text in codecs.iterdecode(blocks, encoding, "replace"))
    return diagnose_blocks(blocks)


def _peek(blocks: Iterator[bytes]) -> tuple[bytes, Iterator[bytes]]:
    first = next(blocks, b"")
    return first, itertools.chain([first], blocks)


def _unzipped(blocks: Iterator[bytes], name: str) -> Iterator[bytes]:
    """A file that ends early, as a killed job leaves it, gives what it has."""
    unzipper = zlib.decompressobj(wbits=31)
    try:
        for block in blocks:
            while block:
                if unzipper.eof:  # Files that were joined with `cat`, or padded with zeros.
                    if not (block := block.lstrip(b"\0")):
                        break
                    unzipper = zlib.decompressobj(wbits=31)
                if data := unzipper.decompress(block, BLOCK_BYTES):
                    yield data
                block = unzipper.unused_data if unzipper.eof else unzipper.unconsumed_tail
        yield unzipper.flush()
    except zlib.error:
        raise UsageError(f"{name}: the gzip data is damaged") from None


def _wide_encoding(start: bytes) -> str | None:
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    even, odd = start[:512:2].count(0), start[1:512:2].count(0)
    if abs(even - odd) > len(start[:512]) / 4:
        return "utf-16-be" if even > odd else "utf-16-le"
    return None
