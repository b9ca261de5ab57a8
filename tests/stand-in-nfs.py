"""Serves a folder as NFS does with root_squash: stand-in-nfs.py FOLDER MOUNT_POINT."""

import errno
import os
import sys

from fusepy import FUSE, FuseOSError, Operations, fuse_get_context

NOBODY = 65534
FIELDS = ["mode", "nlink", "uid", "gid", "size", "atime", "mtime", "ctime"]


class Squashed(Operations):
    def __call__(self, name, path, *arguments):
        uid, gid, _ = fuse_get_context()
        os.setegid(gid or NOBODY)
        os.seteuid(uid or NOBODY)
        try:
            return super().__call__(name, sys.argv[1] + path, *arguments)
        finally:
            os.seteuid(0)

    def access(self, path, mode):
        if not os.access(path, mode, effective_ids=True):
            raise FuseOSError(errno.EACCES)

    def getattr(self, path, handle=None):
        facts = os.lstat(path)
        return {f"st_{field}": getattr(facts, f"st_{field}") for field in FIELDS}

    def opendir(self, path):
        self.access(path, os.R_OK)
        return 0

    def readdir(self, path, handle):
        return os.listdir(path)

    def create(self, path, mode):
        return os.open(path, os.O_RDWR | os.O_CREAT, mode)

    def read(self, path, size, offset, handle):
        return os.pread(handle, size, offset)

    def write(self, path, data, offset, handle):
        return os.pwrite(handle, data, offset)

    def truncate(self, path, length, handle=None):
        os.truncate(path, length)

    def release(self, path, handle):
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
