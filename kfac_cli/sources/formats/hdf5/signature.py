"""Tells an HDF5 file from others, without loading the library."""

HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"
MATLAB_MAGIC = b"MATLAB 7.3"
SMALLEST_USER_BLOCK = 512


def superblock_offset(path: str) -> int | None:
    """Return where HDF5's signature lies in the file at `path`, or None if it is no HDF5 file.

    It is at the start, or after a user block of 512 bytes times a power of two.
    """
    with open(path, "rb") as stream:
        offset = 0
        while candidate := stream.read(len(HDF5_MAGIC)):
            if candidate == HDF5_MAGIC:
                return offset
            offset = max(SMALLEST_USER_BLOCK, 2 * offset)
            stream.seek(offset)
    return None
