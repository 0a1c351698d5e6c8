// Virtual memory: reserved addresses, physical memory by handle, and mappings of one to the other.
#include <sys/mman.h>

#include "driver.h"

constexpr size_t GRANULARITY = 2 << 20;

struct Location {
  enum Type { INVALID, DEVICE } type;
  int device;
};

struct Properties {
  enum Type { INVALID, PINNED } type;
  unsigned handle_types;
  Location location;
  void* windows_only;
  unsigned char compression, rdma_capable;
};

struct AccessDescription {
  Location location;
  enum Flags { READ_WRITE = 3 } flags;
};

static Status check_location(Location location) {
  if (location.type != Location::DEVICE) return INVALID_VALUE;
  return location.device >= 0 && location.device < DEVICES ? SUCCESS : INVALID_DEVICE;
}

static Status check_properties(const Properties* properties) {
  if (properties->type != Properties::PINNED) return INVALID_VALUE;
  if (properties->handle_types) report("shareable handles are not modelled");
  return check_location(properties->location);
}

bool is_reserved(Address at, size_t size) {
  auto after = state.reservations.upper_bound(at);
  if (after == state.reservations.begin()) return false;
  auto [start, length] = *std::prev(after);
  return at - start < length && size <= length - (at - start);
}

// The mapping that one cuMemMap made of exactly this range.
static Region* mapping(Address start, size_t size) {
  Region* region = region_at(start);
  return region && region->physical && region->start == start && region->size == size ? region
                                                                                      : nullptr;
}

// Memory lasts while its handle or its mapping does.
static void collect(Handle handle) {
  Physical& memory = state.physical.at(handle);
  if (memory.released && !memory.mapped) state.physical.erase(handle);
}

EXPORT Status cuMemGetAllocationGranularity(size_t* bytes, const Properties* properties, int) {
  ENTER(INIT);
  TRY(check_properties(properties));
  *bytes = GRANULARITY;
  return SUCCESS;
}

EXPORT Status cuMemAddressReserve(Address* start, size_t size, size_t alignment, Address,
                                  uint64_t flags) {
  ENTER(INIT);
  if (!size || size % GRANULARITY || alignment & (alignment - 1) || flags) return INVALID_VALUE;
  alignment = std::max(alignment, GRANULARITY);
  if (size > SIZE_MAX - alignment) return OUT_OF_MEMORY;
  int kind = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  void* addresses = mmap(nullptr, size + alignment, PROT_NONE, kind, -1, 0);
  if (addresses == MAP_FAILED) return OUT_OF_MEMORY;
  *start = (Address(addresses) + alignment - 1) / alignment * alignment;
  state.reservations[*start] = size;
  return SUCCESS;
}

// The process keeps the addresses, so that a late access cannot land in a new allocation.
EXPORT Status cuMemAddressFree(Address start, size_t size) {
  ENTER(INIT);
  auto found = state.reservations.find(start);
  if (found == state.reservations.end() || found->second != size) return INVALID_VALUE;
  if (region_at(start, size)) return INVALID_VALUE;
  state.reservations.erase(found);
  return SUCCESS;
}

EXPORT Status cuMemCreate(Handle* handle, size_t size, const Properties* properties,
                          uint64_t flags) {
  ENTER(INIT);
  TRY(check_properties(properties));
  if (!size || size % GRANULARITY || flags) return INVALID_VALUE;
  // A real driver takes memory without the flag, and only its registration with a NIC fails.
  if (properties->rdma_capable != (properties->location.device == 0))
    report("gpuDirectRDMACapable must be set exactly where the device supports it");
  Context* context = &state.contexts[properties->location.device];
  TRY(context->sticky);
  if (size > free_bytes(context)) return OUT_OF_MEMORY;
  *handle = state.next_handle++;
  state.physical[*handle] = {size, context};
  return SUCCESS;
}

EXPORT Status cuMemRelease(Handle handle) {
  ENTER(INIT);
  auto found = state.physical.find(handle);
  if (found == state.physical.end() || found->second.released) return INVALID_VALUE;
  found->second.released = true;
  collect(handle);
  return SUCCESS;
}

// New memory holds bytes that no test expects.
EXPORT Status cuMemMap(Address start, size_t size, size_t offset, Handle handle, uint64_t flags) {
  ENTER(INIT);
  auto found = state.physical.find(handle);
  if (found == state.physical.end() || found->second.released) return INVALID_VALUE;
  Physical& memory = found->second;
  if (offset || flags || start % GRANULARITY || size != memory.size) return INVALID_VALUE;
  if (!is_reserved(start, size) || region_at(start, size)) return INVALID_VALUE;
  if (memory.mapped) report("mapping one handle twice is not modelled");
  if (mprotect((void*)start, size, PROT_READ | PROT_WRITE)) return OUT_OF_MEMORY;
  memset((void*)start, 0xCD, size);
  mprotect((void*)start, size, PROT_NONE);
  memory.mapped = true;
  Region& region = state.regions[start] = {Region::DEVICE, start, size, memory.context};
  region.physical = handle;
  region.accessible = false;
  return SUCCESS;
}

EXPORT Status cuMemSetAccess(Address start, size_t size, const AccessDescription* access,
                             size_t count) {
  ENTER(INIT);
  Region* region = mapping(start, size);
  if (!region || !count) return INVALID_VALUE;
  TRY(check_location(access->location));
  if (count > 1 || access->flags != AccessDescription::READ_WRITE ||
      access->location.device != ordinal(region->context))
    report("only read and write access for the memory's own device is modelled");
  region->accessible = true;
  return SUCCESS;
}

EXPORT Status cuMemUnmap(Address start, size_t size) {
  ENTER(INIT);
  Region* region = mapping(start, size);
  if (!region) return INVALID_VALUE;
  if (region->queued || region->open) report("%#lx was unmapped while queued work uses it", start);
  Handle handle = region->physical;
  madvise((void*)start, size, MADV_DONTNEED);
  state.regions.erase(start);
  state.physical.at(handle).mapped = false;
  collect(handle);
  return SUCCESS;
}
