// Modules and launches. The PTX gives a kernel's parameters, and its host build is what runs.
#include <dlfcn.h>

#include <array>
#include <tuple>

#include "driver.h"

struct Dimensions {
  unsigned x, y, z;
  uint64_t count() const { return uint64_t(x) * y * z; }
  Dimensions at(uint64_t n) const {
    return {unsigned(n % x), unsigned(n / x % y), unsigned(n / x / y)};
  }
};

struct Module {
  Context* context;
  std::string ptx;
};

// An integer or a pointer takes one register or stack slot whatever its size, and a callee ignores
// those that it does not expect. So one type of call fits every kernel.
using Arguments = std::array<uint64_t, 20>;

struct Function {
  Handle module;
  void* code;
  std::vector<size_t> sizes = {};
};

struct Running {
  Access access;
  Address stack_top;
  // threadIdx, blockIdx, blockDim and gridDim.
  Dimensions place[4];
};

static auto& modules = *new std::map<Handle, Module>;
static auto& functions = *new std::map<Handle, Function>;
static thread_local Running* running;

Dimensions kernel_place(int which) { return running->place[which]; }

// The kernels are compiled for two sanitizers, without their runtimes. These take the calls.
extern "C" {
extern char __ehdr_start, _end;

void __tsan_read_range(Address at, size_t size) {
  bool local = at >= Address(__builtin_frame_address(0)) && at < running->stack_top;
  bool constant = at >= Address(&__ehdr_start) && at < Address(&_end);
  if (!local && !constant) running->access.touch(at, size);
}
void __tsan_write_range(Address at, size_t size) { __tsan_read_range(at, size); }

#define ACCESSES(size)                                                 \
  void __tsan_read##size(Address at) { __tsan_read_range(at, size); } \
  void __tsan_write##size(Address at) { __tsan_read_range(at, size); }
ACCESSES(1) ACCESSES(2) ACCESSES(4) ACCESSES(8) ACCESSES(16)

void __tsan_init() {}
void __tsan_func_entry(void*) {}
void __tsan_func_exit() {}
void __ubsan_handle_type_mismatch_v1(void*, Address at) {
  report("a kernel made a misaligned access at %#lx", at);
}
}

EXPORT Status cuModuleLoadData(Handle* handle, const char* ptx) {
  ENTER(CONTEXT);
  if (!strstr(ptx, ".entry ")) return INVALID_PTX;
  *handle = state.next_handle++;
  modules[*handle] = {current(), ptx};
  return SUCCESS;
}

EXPORT Status cuModuleUnload(Handle handle) {
  ENTER(CONTEXT);
  return modules.erase(handle) ? SUCCESS : INVALID_HANDLE;
}

EXPORT Status cuModuleGetFunction(Handle* handle, Handle module, const char* name) {
  ENTER(CONTEXT);
  if (!modules.count(module)) return INVALID_HANDLE;
  const std::string& ptx = modules[module].ptx;
  size_t at = ptx.find(".entry " + std::string(name) + "(");
  if (at == ptx.npos) return NOT_FOUND;
  Function function = {module, dlsym(dlopen("libcuda.so", RTLD_NOW | RTLD_NOLOAD), name)};
  if (!function.code) report("kernel %s is in the PTX, but in no .cu file", name);
  for (size_t end = ptx.find(')', at); (at = ptx.find(".param", at + 1)) < end;) {
    char kind;
    size_t bits;
    bool integer = sscanf(&ptx[at], ".param .%c%zu", &kind, &bits) == 2 && kind != 'f';
    if (!integer || function.sizes.size() == Arguments().size())
      report("kernel %s must have at most 20 parameters, all integers or pointers", name);
    function.sizes.push_back(bits / 8);
  }
  *handle = state.next_handle++;
  functions[*handle] = function;
  return SUCCESS;
}

// From the last thread to the first, since a kernel may count on no order.
static void run_grid(Context* context, void* code, Arguments arguments, Dimensions grid,
                     Dimensions block) {
  Running launch = {Access(context), Address(__builtin_frame_address(0)), {{}, {}, block, grid}};
  running = &launch;
  auto call = [code](auto... values) { ((void (*)(decltype(values)...))code)(values...); };
  for (uint64_t b = grid.count(); b--;) {
    launch.place[1] = grid.at(b);
    for (uint64_t t = block.count(); t--;) {
      launch.place[0] = block.at(t);
      std::apply(call, arguments);
    }
  }
  running = nullptr;
}

EXPORT Status cuLaunchKernel(Handle handle, unsigned gx, unsigned gy, unsigned gz, unsigned bx,
                             unsigned by, unsigned bz, unsigned shared_bytes, Handle stream,
                             void** parameters, void** extra) {
  ENTER(CONTEXT);
  if (!functions.count(handle)) return INVALID_HANDLE;
  const Function& function = functions[handle];
  auto module = modules.find(function.module);
  if (module == modules.end() || module->second.context != current()) return INVALID_HANDLE;
  Dimensions grid = {gx, gy, gz}, block = {bx, by, bz};
  if (!grid.count() || gx > INT32_MAX || gy > 65535 || gz > 65535) return INVALID_VALUE;
  if (!block.count() || block.count() > 1024 || bz > 64) return INVALID_VALUE;
  if (shared_bytes || extra) report("shared memory and packed parameters are not modelled");
  state.controls.calls["launched blocks"] += grid.count();
  Work work = {.background = true};
  Arguments arguments = {};
  for (size_t i = 0; i < function.sizes.size(); ++i) {
    memcpy(&arguments[i], parameters[i], function.sizes[i]);
    if (Region* region = region_at(arguments[i])) work.uses.push_back(region);
  }
  work.run = std::bind(run_grid, current(), function.code, arguments, grid, block);
  return enqueue(lock, stream, work);
}
