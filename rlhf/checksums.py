"""CRC-32 checksums, which detect a changed or corrupt file."""

import zlib
from pathlib import Path


def file_checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            checksum = zlib.crc32(block, checksum)
    return checksum
