"""Tells an HDF5 file from others, without loading the library."""

HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"
MATLAB_MAGIC = b"MATLAB 7.3"


def superblock_offset(path: str) -> int | None:
    """HDF5's signature is at the start, or after a user block of 512 bytes times a power of two."""
    with open(path, "rb") as stream:
        offset = 0
        while found := stream.read(8):
            if found == HDF5_MAGIC:
                return offset
            offset = max(512, 2 * offset)
            stream.seek(offset)
    return None
