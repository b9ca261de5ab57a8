"""Prints the driver's version, and then each GPU's model. It is a program, since NVML can hang."""

import ctypes
import sys

try:
    nvml = ctypes.CDLL("libnvidia-ml.so.1")
except OSError as error:
    sys.exit(str(error))


def call(function: str, *arguments: object) -> None:
    code = getattr(nvml, function)(*arguments)
    if code != 0:
        sys.exit(f"{function} gave NVML's error {code}")


text = ctypes.create_string_buffer(256)
count = ctypes.c_uint()
device = ctypes.c_void_p()
call("nvmlInit_v2")
call("nvmlSystemGetDriverVersion", text, len(text))
print(text.value.decode())
call("nvmlDeviceGetCount_v2", ctypes.byref(count))
for index in range(count.value):
    call("nvmlDeviceGetHandleByIndex_v2", index, ctypes.byref(device))
    call("nvmlDeviceGetName", device, text, len(text))
    print(text.value.decode())
