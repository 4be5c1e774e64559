// A stand-in for libcuda.so.1 and nvcuda.dll. It reports the GPUs named in TEST_GPUS, and appends each launch
// to the file TEST_LAUNCHES as a line of JSON. Like the driver, it takes the sizes of a kernel's parameters
// from the cubin, which must not be compressed.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { INVALID_VALUE = 1, NO_DEVICE = 100, INVALID_IMAGE = 200, INVALID_CONTEXT = 201, NOT_FOUND = 500 };
enum { COOPERATIVE_LAUNCH_TOO_LARGE = 720, INVALID_CLUSTER_SIZE = 912 };
enum { MAX_GPUS = 16, MAX_PARAMETERS = 64, SHARED_MEMORY_BY_DEFAULT = 48 << 10 };

typedef struct {
  char* symbol;
  int parameters, sizes[MAX_PARAMETERS], shared_memory_limit[MAX_GPUS];
} Kernel;

typedef struct {
  uint32_t grid[3], block[3], shared_memory;
  uint64_t stream;
  const unsigned char (*attributes)[72];
  uint32_t attribute_count;
} Config;

// A context is the address of its GPU's element here.
static char contexts[MAX_GPUS];
static __thread char* context_stack[8];
static __thread int depth;

static int number_in(const char* variable, int otherwise) {
  return getenv(variable) ? atoi(getenv(variable)) : otherwise;
}

static int capability(int device, int* major, int* minor) {
  char* text = getenv("TEST_GPUS");
  for (int index = 0; index <= device; ++index) {
    if (!strchr(text, '.')) return 0;
    *major = strtol(text, &text, 10);
    *minor = strtol(text + 1, &text, 10);
  }
  return 1;
}

static int gpu_count(void) {
  int count = 0, major, minor;
  while (capability(count, &major, &minor)) ++count;
  return count;
}

int cuInit(unsigned flags) { return gpu_count() ? 0 : NO_DEVICE; }
int cuDriverGetVersion(int* version) { return *version = number_in("TEST_DRIVER", 13000), 0; }
int cuDeviceGetCount(int* count) { return *count = gpu_count(), 0; }
int cuDeviceGet(int* device, int index) { return *device = index, 0; }
int cuDeviceGetName(char* name, int size, int device) {
  return snprintf(name, size, "Test GPU %d", device), 0;
}
int cuGetErrorString(int status, const char** meaning) { return *meaning = "the stand-in refused", 0; }

int cuGetErrorName(int status, const char** name) {
  return *name = status == NO_DEVICE ? "CUDA_ERROR_NO_DEVICE" : "CUDA_ERROR_INVALID_VALUE", 0;
}

int cuDeviceGetAttribute(int* value, int attribute, int device) {
  int major, minor;
  if (!capability(device, &major, &minor)) return INVALID_VALUE;
  if (attribute == 13) return *value = number_in("TEST_KILOHERTZ", 1980000), 0;
  if (attribute == 36) return *value = number_in("TEST_MEMORY_KILOHERTZ", 2619000), 0;
  if (attribute == 37) return *value = number_in("TEST_MEMORY_BUS_BITS", 5120), 0;
  if (attribute == 81) return *value = number_in("TEST_SHARED_MEMORY", 232448) + 1024, 0;
  if (attribute == 16) return *value = number_in("TEST_MULTIPROCESSORS", 132), 0;
  if (attribute == 75) return *value = major, 0;
  if (attribute == 76) return *value = minor, 0;
  if (attribute == 120) return *value = major >= 9 && number_in("TEST_LARGEST_CLUSTER", 8) > 1, 0;
  if (attribute == 95) return *value = 1, 0;
  if (attribute == 97) return *value = number_in("TEST_SHARED_MEMORY", 232448), 0;
  return INVALID_VALUE;
}

int cuDevicePrimaryCtxRetain(char** context, int device) { return *context = contexts + device, 0; }
int cuCtxGetCurrent(char** context) { return *context = context_stack[depth], 0; }
int cuCtxSetCurrent(char* context) { return context_stack[depth += !depth] = context, 0; }
int cuCtxPushCurrent_v2(char* context) { return context_stack[++depth] = context, 0; }
int cuCtxPopCurrent_v2(char** context) {
  return depth ? (*context = context_stack[depth--], 0) : INVALID_CONTEXT;
}
int cuCtxGetDevice(int* device) {
  return depth ? (*device = context_stack[depth] - contexts, 0) : INVALID_CONTEXT;
}

// In the tests, the top byte of an address says which GPU has the memory.
int cuPointerGetAttribute(int* value, int attribute, uint64_t address) {
  return attribute == 9 ? (*value = address >> 56, 0) : INVALID_VALUE;
}

// In the tests, one stream is being captured, and another has too few multiprocessors for a cooperative grid
// or a cluster.
enum { CAPTURED_STREAM = 900, SMALL_STREAM = 720 };
int cuStreamIsCapturing(uint64_t stream, int* status) { return *status = stream == CAPTURED_STREAM, 0; }

static uint64_t field(const char* bytes, int size) {
  uint64_t value = 0;
  return memcpy(&value, bytes, size), value;
}

int cuLibraryLoadData(char** library, const char* fatbin) {
  if (field(fatbin, 4) != 0xBA55ED50) return INVALID_IMAGE;
  const size_t size = 16 + field(fatbin + 8, 8);
  return *library = memcpy(malloc(size), fatbin, size), 0;
}

// Returns the section with this name from the first cubin that has one.
static const char* find_section(const char* fatbin, const char* name, uint64_t* size) {
  const char* end = fatbin + 16 + field(fatbin + 8, 8);
  for (const char* entry = fatbin + 16; entry < end; entry += field(entry + 4, 4) + field(entry + 8, 8)) {
    const char* elf = entry + field(entry + 4, 4);
    if (memcmp(elf, "\177ELF", 4)) continue;
    const char* headers = elf + field(elf + 40, 8);
    const char* names = elf + field(headers + 64 * field(elf + 62, 2) + 24, 8);
    for (const char* each = headers; each < headers + 64 * field(elf + 60, 2); each += 64) {
      if (!strcmp(names + field(each, 4), name))
        return *size = field(each + 32, 8), elf + field(each + 24, 8);
    }
  }
  return NULL;
}

int cuLibraryGetKernel(Kernel** found, const char* library, const char* symbol) {
  char* name = strcat(strcpy(malloc(strlen(symbol) + 10), ".nv.info."), symbol);
  uint64_t size;
  const char* info = find_section(library, name, &size);
  if (!info) return NOT_FOUND;
  Kernel* kernel = *found = calloc(1, sizeof(Kernel));
  kernel->symbol = name + 9;
  for (int gpu = 0; gpu < MAX_GPUS; ++gpu) kernel->shared_memory_limit[gpu] = SHARED_MEMORY_BY_DEFAULT;
  // Each record has a format, an attribute and two bytes, which in format 4 are the size of what follows.
  for (const char* record = info; record < info + size; record += 4 + (*record == 4) * field(record + 2, 2)) {
    const int describes_parameter = record[1] == 0x17;
    if (describes_parameter) kernel->sizes[field(record + 8, 2)] = field(record + 12, 4) >> 18;
    kernel->parameters += describes_parameter;
  }
  return 0;
}

int cuLibraryGetGlobal(uint64_t* address, size_t* size, const char* library, const char* symbol) {
  if (!depth) return INVALID_CONTEXT;
  return *address = (uint64_t)(context_stack[depth] - contexts) << 56 | 256, *size = strlen(symbol), 0;
}

int cuKernelGetAttribute(int* value, int attribute, const Kernel* kernel, int device) {
  int major, minor;
  if (attribute == 5 && capability(device, &major, &minor))
    return *value = number_in("TEST_COMPILED_FOR", major * 10 + minor), 0;
  return *value = attribute == 0 ? 1024 : attribute == 8 ? kernel->shared_memory_limit[device] : 0, 0;
}

int cuKernelSetAttribute(int attribute, int value, Kernel* kernel, int device) {
  if (attribute == 8) kernel->shared_memory_limit[device] = value;
  return 0;
}

// Here only shared memory and threads limit occupancy. Each thread block takes 1 KB more than it asks for.
int cuOccupancyMaxActiveBlocksPerMultiprocessor(int* count, const Kernel* kernel, int threads, size_t bytes) {
  const int by_memory = (number_in("TEST_SHARED_MEMORY", 232448) + 1024) / (bytes + 1024);
  return *count = by_memory < 1024 / threads ? by_memory : 1024 / threads, depth ? 0 : INVALID_CONTEXT;
}

int cuOccupancyMaxActiveClusters(int* count, const Kernel* kernel, const Config* config) {
  const int status =
      cuOccupancyMaxActiveBlocksPerMultiprocessor(count, kernel, config->block[0], config->shared_memory);
  const int size = field((const char*)config->attributes[0] + 8, 4);
  if (size > number_in("TEST_LARGEST_CLUSTER", 8)) return INVALID_CLUSTER_SIZE;
  return *count = *count * number_in("TEST_MULTIPROCESSORS", 132) / size, status;
}

// The map holds its arguments: the address, the two sizes, the stride, the box and the swizzle.
int cuTensorMapEncodeTiled(uint64_t* map, int type, uint32_t rank, uint64_t address, const uint64_t* sizes,
                           const uint64_t* strides, const uint32_t* box, const uint32_t* steps,
                           int interleave, int swizzle) {
  if (!depth) return INVALID_CONTEXT;
  if ((uintptr_t)map % 64 || address % 16 || strides[0] % 16 || !sizes[0] || !sizes[1]) return INVALID_VALUE;
  const uint64_t fields[16] = {address, sizes[0], sizes[1], strides[0], box[0], box[1], swizzle};
  return memcpy(map, fields, sizeof fields), 0;
}

static char* write_hex(char* text, const unsigned char* bytes, int size, int is_first) {
  text += sprintf(text, is_first ? "\"" : ", \"");
  for (int at = 0; at < size; ++at) text += sprintf(text, "%02x", bytes[at]);
  return text + sprintf(text, "\"");
}

int cuLaunchKernelEx(const Config* config, const Kernel* kernel, unsigned char** arguments, void** extra) {
  static volatile char is_writing;
  int device;
  if (cuCtxGetDevice(&device)) return INVALID_CONTEXT;
  const uint32_t *grid = config->grid, *block = config->block;
  const int too_large = grid[1] > 65535 || config->shared_memory > kernel->shared_memory_limit[device];
  if (too_large || !grid[0] || extra) return INVALID_VALUE;
  for (uint32_t at = 0; config->stream == SMALL_STREAM && at < config->attribute_count; ++at) {
    if (config->attributes[at][0] == 2) return COOPERATIVE_LAUNCH_TOO_LARGE;
    if (config->attributes[at][0] == 4) return INVALID_CLUSTER_SIZE;
  }
  if (!getenv("TEST_LAUNCHES")) return 0;

  // Other threads run while this one waits, so the arguments would change if they shared their memory.
  while (__atomic_test_and_set(&is_writing, __ATOMIC_ACQUIRE));
  FILE* file = fopen(getenv("TEST_LAUNCHES"), "ab");
  static char line[1 << 16];
  char* end = line;
  end += sprintf(end, "{\"symbol\": \"%s\", \"device\": %d, ", kernel->symbol, device);
  end += sprintf(end, "\"grid\": [%u, %u, %u], ", grid[0], grid[1], grid[2]);
  end += sprintf(end, "\"block\": [%u, %u, %u], ", block[0], block[1], block[2]);
  end += sprintf(end, "\"shared_memory\": %u, ", config->shared_memory);
  end += sprintf(end, "\"stream\": %llu, \"attributes\": [", (unsigned long long)config->stream);
  // This is the attribute's number, its padding and the start of its value.
  for (uint32_t at = 0; at < config->attribute_count; ++at)
    end = write_hex(end, config->attributes[at], 20, !at);
  end += sprintf(end, "], \"arguments\": [");
  for (int at = 0; at < kernel->parameters; ++at) end = write_hex(end, arguments[at], kernel->sizes[at], !at);
  fprintf(file, "%s]}\n", line);
  fclose(file);
  __atomic_clear(&is_writing, __ATOMIC_RELEASE);
  return 0;
}
