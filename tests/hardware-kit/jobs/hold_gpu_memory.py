"""Holds so many MiB of the first GPU that it sees, for five minutes. It needs only the driver."""

import ctypes
import os
import sys
import time

CUDA_ERROR_OUT_OF_MEMORY = 2

os.environ.setdefault("CUDA_VISIBLE_DEVICES", "0")
cuda = ctypes.CDLL("libcuda.so.1")


def call(function: str, *arguments: object) -> None:
    code = getattr(cuda, function)(*arguments)
    if code == CUDA_ERROR_OUT_OF_MEMORY:
        sys.exit(f"{function}: out of GPU memory")
    if code != 0:
        sys.exit(f"{function}: CUDA error {code}")


context = ctypes.c_void_p()
address = ctypes.c_uint64()
size = ctypes.c_size_t(int(sys.argv[1]) << 20)
call("cuInit", 0)
call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
call("cuCtxSetCurrent", context)
call("cuMemAlloc_v2", ctypes.byref(address), size)
print("holding", flush=True)
time.sleep(300)
