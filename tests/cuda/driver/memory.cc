// Device memory, pinned host memory, and who may touch them when.
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>

#include "driver.h"

static const size_t PAGE = sysconf(_SC_PAGESIZE);
constexpr size_t DEVICE_BYTES = size_t(4) << 30;
// All that cuMemAlloc promises, so an allocation gets no more.
constexpr size_t ALIGNMENT = 256;
constexpr unsigned PORTABLE = 1;

static std::pair<void*, size_t> pages(const Region& region) {
  Address first = region.start / PAGE * PAGE;
  return {(void*)first, region.start + region.size - first};
}

static void protect(const Region& region, int protection) {
  auto [first, size] = pages(region);
  if (mprotect(first, size, protection)) report("mprotect failed");
}

Region* region_at(Address at, size_t size) {
  auto after = state.regions.upper_bound(at);
  if (after != state.regions.begin() && std::prev(after)->second.holds(at, 1))
    return &std::prev(after)->second;
  return after != state.regions.end() && after->first - at < size ? &after->second : nullptr;
}

void Access::open(Region* region) {
  if (std::find(opened.begin(), opened.end(), region) != opened.end()) return;
  Lock lock(state.mutex);
  opened.push_back(region);
  if (!region->open++ && region->kind == Region::DEVICE) protect(*region, PROT_READ | PROT_WRITE);
}

void Access::touch(Address at, size_t size) {
  for (size_t i = opened.size(); i--;)
    if (opened[i]->holds(at, size)) return;
  Lock lock(state.mutex);
  Region* region = region_at(at);
  if (!region || !region->holds(at, size))
    report("a kernel touched %zu bytes at %#lx, outside device and registered memory", size, at);
  if (!region->accessible) report("a kernel touched %#lx, which has no access set", at);
  if (region->context != context && !region->portable)
    report("a kernel on device %d touched memory of another device", ordinal(context));
  auto is_registered = [](Region* it) { return it->kind == Region::REGISTERED; };
  if (!state.controls.uses_host_addresses && is_registered(region) &&
      std::any_of(opened.begin(), opened.end(), is_registered))
    report("a kernel ran from one registration into another, which may lie elsewhere on a device");
  lock.unlock();
  open(region);
}

Access::~Access() {
  Lock lock(state.mutex);
  for (Region* region : opened)
    if (!--region->open && region->kind == Region::DEVICE) protect(*region, PROT_NONE);
}

size_t free_bytes(const Context* context) {
  size_t left = DEVICE_BYTES;
  for (auto& [start, region] : state.regions)
    if (region.kind == Region::DEVICE && region.context == context && !region.physical)
      left -= region.size;
  for (auto& [handle, memory] : state.physical)
    if (memory.context == context) left -= memory.size;
  return left;
}

// Between two guard pages. Its first MiBs hold bytes that no test expects, and the rest take no RAM.
static Status allocate(Address* start, size_t size, Region::Kind kind) {
  if (!size) return INVALID_VALUE;
  bool device = kind == Region::DEVICE;
  if (size > (device ? free_bytes(current()) : DEVICE_BYTES)) return OUT_OF_MEMORY;
  void* mapping = mmap(nullptr, size + 4 * PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) return OUT_OF_MEMORY;
  *start = Address(mapping) + PAGE + (device ? ALIGNMENT : 0);
  Region& region = state.regions[*start] = {kind, *start, size, current(), !device};
  protect(region, PROT_READ | PROT_WRITE);
  memset((void*)*start, 0xCD, std::min(size, size_t(8) << 20));
  if (device) protect(region, PROT_NONE);
  return SUCCESS;
}

static bool release(Address start, Region::Kind kind) {
  auto found = state.regions.find(start);
  if (found == state.regions.end() || found->second.kind != kind || found->second.physical)
    return false;
  Region& region = found->second;
  if (region.queued || region.open) report("%#lx was released while queued work uses it", start);
  auto [first, size] = pages(region);
  if (kind != Region::REGISTERED) {
    // The addresses stay reserved, so that a late access cannot land in a new allocation.
    protect(region, PROT_NONE);
    madvise(first, size, MADV_DONTNEED);
  } else if (msync(first, size, MS_ASYNC)) {
    report("%#lx was unmapped while it was registered", start);
  }
  state.regions.erase(found);
  return true;
}

void free_regions(Context* context) {
  for (auto next = state.regions.begin(); next != state.regions.end();) {
    Region& region = next++->second;
    if (region.context == context) release(region.start, region.kind);
  }
}

EXPORT Status cuMemAlloc_v2(Address* start, size_t size) {
  ENTER(CONTEXT);
  return allocate(start, size, Region::DEVICE);
}

EXPORT Status cuMemFree_v2(Address start) {
  ENTER(CONTEXT);
  return release(start, Region::DEVICE) ? SUCCESS : INVALID_VALUE;
}

EXPORT Status cuMemHostAlloc(Address* start, size_t size, unsigned) {
  ENTER(CONTEXT);
  return allocate(start, size, Region::PINNED);
}

EXPORT Status cuMemFreeHost(Address start) {
  ENTER(CONTEXT);
  return release(start, Region::PINNED) ? SUCCESS : INVALID_VALUE;
}

EXPORT Status cuMemHostRegister_v2(Address start, size_t size, unsigned flags) {
  ENTER(CONTEXT);
  Region region = {Region::REGISTERED, start, size, current(), bool(flags & PORTABLE)};
  auto [first, bytes] = pages(region);
  if (!size || msync(first, bytes, MS_ASYNC)) return INVALID_VALUE;
  if (region_at(start, size)) return ALREADY_REGISTERED;
  state.regions[start] = region;
  state.controls.longest_registration = std::max(state.controls.longest_registration, size);
  return SUCCESS;
}

EXPORT Status cuMemHostUnregister(Address start) {
  ENTER(CONTEXT);
  return release(start, Region::REGISTERED) ? SUCCESS : NOT_REGISTERED;
}

EXPORT Status cuMemHostGetDevicePointer_v2(Address* mapped, Address host, unsigned flags) {
  ENTER(CONTEXT);
  Region* region = region_at(host);
  if (flags || !region || region->kind == Region::DEVICE) return INVALID_VALUE;
  *mapped = host;
  return SUCCESS;
}

EXPORT Status cuMemGetInfo_v2(size_t* free, size_t* total) {
  ENTER(CONTEXT);
  *free = free_bytes(current());
  *total = DEVICE_BYTES;
  return SUCCESS;
}

EXPORT Status cuMemGetAddressRange_v2(Address* start, size_t* size, Address at) {
  ENTER(CONTEXT);
  Region* region = region_at(at);
  if (!region) return NOT_FOUND;
  if (start) *start = region->start;
  if (size) *size = region->size;
  return SUCCESS;
}

EXPORT Status cuPointerGetAttribute(void* value, int attribute, Address at) {
  ENTER(INIT);
  Region* region = region_at(at);
  if (!region) return INVALID_VALUE;
  switch (attribute) {
    case 1: *(Context**)value = region->context; break;
    case 2: *(unsigned*)value = region->kind == Region::DEVICE ? 2 : 1; break;  // Memory type.
    case 3: *(Address*)value = at; break;                                       // Device pointer.
    case 8: *(unsigned*)value = 0; break;                                       // Managed.
    case 9: *(int*)value = ordinal(region->context); break;
    case 11: *(Address*)value = region->start; break;
    case 12: *(size_t*)value = region->size; break;
    default: report("pointer attribute %d is not modelled", attribute);
  }
  return SUCCESS;
}
