/* The calls that the hardware kit's hold_gpu_memory.py makes. Each succeeds and does nothing.
   guest/report_gpu_processes.py makes the stand-in NVML list the process that called them. */

int cuInit(void) { return 0; }
int cuDevicePrimaryCtxRetain(void) { return 0; }
int cuCtxSetCurrent(void) { return 0; }
int cuMemAlloc_v2(void) { return 0; }
