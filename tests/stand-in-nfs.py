"""Serves a directory as NFS does with root_squash: stand-in-nfs.py DIRECTORY MOUNT_POINT."""

import errno
import os
import sys

from fusepy import FUSE, FuseOSError, Operations, fuse_get_context

NOBODY = 65534
FIELDS = ["mode", "nlink", "uid", "gid", "size", "atime", "mtime", "ctime"]


class Squashed(Operations):
    def __call__(self, name: str, path: str, *arguments: object) -> object:
        uid, gid, _ = fuse_get_context()
        os.setegid(gid or NOBODY)
        os.seteuid(uid or NOBODY)
        try:
            return super().__call__(name, sys.argv[1] + path, *arguments)
        finally:
            os.seteuid(0)

    def access(self, path: str, mode: int) -> None:
        if not os.access(path, mode, effective_ids=True):
            raise FuseOSError(errno.EACCES)

    def getattr(self, path: str, handle: int | None = None) -> dict[str, float]:
        facts = os.lstat(path)
        return {f"st_{field}": getattr(facts, f"st_{field}") for field in FIELDS}

    def opendir(self, path: str) -> int:
        self.access(path, os.R_OK)
        return 0

    def readdir(self, path: str, handle: int) -> list[str]:
        return os.listdir(path)

    def create(self, path: str, mode: int) -> int:
        return os.open(path, os.O_RDWR | os.O_CREAT, mode)

    def read(self, path: str, size: int, offset: int, handle: int) -> bytes:
        return os.pread(handle, size, offset)

    def write(self, path: str, data: bytes, offset: int, handle: int) -> int:
        return os.pwrite(handle, data, offset)

    def truncate(self, path: str, length: int, handle: int | None = None) -> None:
        os.truncate(path, length)

    def release(self, path: str, handle: int) -> None:
        os.close(handle)

    open = staticmethod(os.open)
    mkdir = staticmethod(os.mkdir)


os.setgroups([])
FUSE(
    Squashed(),
    sys.argv[2],
    foreground=True,
    nothreads=True,
    allow_other=True,
    # As with NFS, each lookup is checked, and whoever has a handle gets its attributes.
    attr_timeout=60,
    entry_timeout=0,
)
