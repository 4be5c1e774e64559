// A stand-in for libcuda.so.1 that reports the GPUs named in TEST_GPUS.
#include <cstdio>
#include <cstdlib>
#include <sstream>
#include <vector>

struct Capability {
  int major, minor;
};

static std::vector<Capability> gpus() {
  std::istringstream text(std::getenv("TEST_GPUS"));
  std::vector<Capability> found;
  Capability each;
  for (char dot; text >> each.major >> dot >> each.minor;) found.push_back(each);
  return found;
}

extern "C" {
int cuInit(unsigned) { return gpus().empty() ? 100 : 0; }
int cuGetErrorName(int, const char** name) { return *name = "CUDA_ERROR_NO_DEVICE", 0; }
int cuDriverGetVersion(int* version) { return *version = std::atoi(std::getenv("TEST_DRIVER")), 0; }
int cuDeviceGetCount(int* count) { return *count = gpus().size(), 0; }
int cuDeviceGet(int* device, int index) { return *device = index, 0; }
int cuDeviceGetName(char* name, int size, int device) {
  return std::snprintf(name, size, "Test GPU %d", device), 0;
}
int cuDeviceGetAttribute(int* value, int attribute, int device) {
  if (attribute == 75) return *value = gpus()[device].major, 0;
  if (attribute == 76) return *value = gpus()[device].minor, 0;
  if (attribute == 97) return *value = std::atoi(std::getenv("TEST_SHARED_MEMORY")), 0;
  return 1;
}
}
