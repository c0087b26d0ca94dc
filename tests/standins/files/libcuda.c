/* A stand-in libcuda: the functions that kit/cuda_check.py calls, on the GPUs that the stand-in nvidia-smi lists.
 *
 * A line such as cuInit=802 in a GPU's file makes that function fail with that code.
 */
#include <glob.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static glob_t gpus;
static char line[512];

/* The value of a field in a GPU's file, or "". */
static const char *field(int device, const char *name) {
    FILE *file = fopen(gpus.gl_pathv[device], "r");
    size_t length = strlen(name);
    const char *value = "";
    while (!*value && fgets(line, sizeof line, file)) {
        line[strcspn(line, "\n")] = 0;
        if (!strncmp(line, name, length) && line[length] == '=') value = line + length + 1;
    }
    fclose(file);
    return value;
}

int cuInit(unsigned flags) {
    const char *state = getenv("NVIDIA_STANDIN_STATE");
    char pattern[4096];
    snprintf(pattern, sizeof pattern, "%s/gpus/*", state ? state : "/var/lib/nvidia-standin");
    if (glob(pattern, 0, NULL, &gpus)) return 100;
    for (int device = 0; device < gpus.gl_pathc; device++) {
        int code = atoi(field(device, "cuInit"));
        if (code) return code;
    }
    return 0;
}

int cuDriverGetVersion(int *version) {
    *version = atoi(field(0, "driver_version")) >= 580 ? 13000 : 12040;
    return 0;
}

int cuDeviceGetCount(int *count) {
    *count = gpus.gl_pathc;
    return 0;
}

int cuDeviceGet(int *device, int index) {
    *device = index;
    return 0;
}

int cuDeviceGetPCIBusId(char *bus, int size, int device) {
    snprintf(bus, size, "%s", field(device, "pci.bus_id") + 4);
    return 0;
}

int cuDevicePrimaryCtxRetain(void **context, int device) { return atoi(field(device, "cuDevicePrimaryCtxRetain")); }

int cuDevicePrimaryCtxRelease(int device) { return 0; }

int cuGetErrorName(int code, const char **name) {
    *name = code == 100 ? "CUDA_ERROR_NO_DEVICE" : code == 802 ? "CUDA_ERROR_SYSTEM_NOT_READY" : NULL;
    return !*name;
}
