// Devices, their primary contexts, and each thread's stack of current contexts.
#include <cstdio>
#include <cstdlib>

#include "driver.h"

static Status check_device(int device) {
  return device >= 0 && device < DEVICES ? SUCCESS : INVALID_DEVICE;
}

static Status check_context(Context* context) {
  for (Context& known : state.contexts)
    if (context == &known) return SUCCESS;
  return INVALID_CONTEXT;
}

EXPORT Status cuInit(unsigned flags) {
  ENTER(NOTHING);
  if (flags) return INVALID_VALUE;
  const char* visible = getenv("CUDA_VISIBLE_DEVICES");
  if (visible && !*visible) return NO_DEVICE;
  state.initialized = true;
  return SUCCESS;
}

EXPORT Status cuDriverGetVersion(int* version) {
  ENTER(NOTHING);
  *version = 12080;
  return SUCCESS;
}

EXPORT Status cuGetErrorName(int status, const char** name) {
  static const std::pair<int, const char*> names[] = {
      {0, "CUDA_SUCCESS"},
      {1, "CUDA_ERROR_INVALID_VALUE"},
      {2, "CUDA_ERROR_OUT_OF_MEMORY"},
      {3, "CUDA_ERROR_NOT_INITIALIZED"},
      {100, "CUDA_ERROR_NO_DEVICE"},
      {101, "CUDA_ERROR_INVALID_DEVICE"},
      {201, "CUDA_ERROR_INVALID_CONTEXT"},
      {218, "CUDA_ERROR_INVALID_PTX"},
      {400, "CUDA_ERROR_INVALID_HANDLE"},
      {500, "CUDA_ERROR_NOT_FOUND"},
      {600, "CUDA_ERROR_NOT_READY"},
      {700, "CUDA_ERROR_ILLEGAL_ADDRESS"},
      {709, "CUDA_ERROR_CONTEXT_IS_DESTROYED"},
      {712, "CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED"},
      {713, "CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED"},
      {719, "CUDA_ERROR_LAUNCH_FAILED"},
      {800, "CUDA_ERROR_NOT_PERMITTED"},
      {801, "CUDA_ERROR_NOT_SUPPORTED"},
      {999, "CUDA_ERROR_UNKNOWN"},
  };
  *name = nullptr;
  for (auto [code, text] : names)
    if (code == status) *name = text;
  return *name ? SUCCESS : INVALID_VALUE;
}

EXPORT Status cuGetErrorString(int status, const char** text) {
  return cuGetErrorName(status, text);
}

EXPORT Status cuDeviceGetCount(int* count) {
  ENTER(INIT);
  *count = DEVICES;
  return SUCCESS;
}

EXPORT Status cuDeviceGet(int* device, int number) {
  ENTER(INIT);
  TRY(check_device(number));
  *device = number;
  return SUCCESS;
}

EXPORT Status cuDeviceGetName(char* name, int size, int device) {
  ENTER(INIT);
  TRY(check_device(device));
  snprintf(name, size, "stand-in, not a GPU");
  return SUCCESS;
}

EXPORT Status cuDeviceGetAttribute(int* value, int attribute, int device) {
  ENTER(INIT);
  TRY(check_device(device));
  switch (attribute) {
    case 1: *value = 1024; break;  // Threads in a block.
    case 16: *value = 132; break;  // Multiprocessors.
    case 75: *value = 9; break;    // Compute capability, major
    case 76: *value = 0; break;    // and minor.
    case 19:                       // Maps host memory.
    case 41:                       // Unified addressing.
    case 99: *value = 1; break;    // Registers host memory.
    case 91: *value = state.controls.uses_host_addresses; break;
    case 134: *value = device; break;  // The host's NUMA node.
    case 110:                      // GPUDirect RDMA for virtual memory,
    case 116: *value = device == 0; break;  // and at all: only the first device has it.
    default: report("device attribute %d is not modelled", attribute);
  }
  return SUCCESS;
}

EXPORT Status cuDevicePrimaryCtxRetain(Context** context, int device) {
  ENTER(INIT);
  TRY(check_device(device));
  *context = &state.contexts[device];
  ++(*context)->retained;
  return SUCCESS;
}

EXPORT Status cuDevicePrimaryCtxRelease_v2(int device) {
  ENTER(INIT);
  TRY(check_device(device));
  Context* context = &state.contexts[device];
  if (!context->retained) return INVALID_CONTEXT;
  if (--context->retained) return SUCCESS;
  free_regions(context);
  close_streams(context);
  context->sticky = SUCCESS;
  return SUCCESS;
}

EXPORT Status cuCtxGetCurrent(Context** context) {
  ENTER(INIT);
  *context = current();
  return SUCCESS;
}

EXPORT Status cuCtxSetCurrent(Context* context) {
  ENTER(INIT);
  if (context) TRY(check_context(context));
  if (current()) context_stack.pop_back();
  if (context) context_stack.push_back(context);
  return SUCCESS;
}

EXPORT Status cuCtxPushCurrent_v2(Context* context) {
  ENTER(INIT);
  TRY(check_context(context));
  context_stack.push_back(context);
  return SUCCESS;
}

EXPORT Status cuCtxPopCurrent_v2(Context** context) {
  ENTER(INIT);
  if (!current()) return INVALID_CONTEXT;
  if (context) *context = current();
  context_stack.pop_back();
  return SUCCESS;
}

EXPORT Status cuCtxGetDevice(int* device) {
  ENTER(CONTEXT);
  *device = ordinal(current());
  return SUCCESS;
}

EXPORT Status cuCtxGetStreamPriorityRange(int* least, int* greatest) {
  ENTER(CONTEXT);
  if (least) *least = 0;
  if (greatest) *greatest = -5;
  return SUCCESS;
}

// No stream is ever captured here, so the mode is only kept.
EXPORT Status cuThreadExchangeStreamCaptureMode(int* mode) {
  ENTER(NOTHING);
  static thread_local int kept = 0;
  std::swap(*mode, kept);
  return SUCCESS;
}
