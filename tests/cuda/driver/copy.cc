// The copy engine.
#include <algorithm>

#include "driver.h"

enum Side { HOST, DEVICE, EITHER };

struct Piece {
  Address to, from;
  size_t size;
};

static void note(Region* region, Work& work) {
  if (std::find(work.uses.begin(), work.uses.end(), region) == work.uses.end())
    work.uses.push_back(region);
}

// Within a reservation an end may span mappings, if it meets no gap.
static Status resolve_reserved(Address at, size_t size, Work& work) {
  if (!is_reserved(at, size)) return INVALID_VALUE;
  for (Address end = at + size; at < end;) {
    Region* region = region_at(at);
    if (!region || !region->accessible) return INVALID_VALUE;
    note(region, work);
    at = region->start + region->size;
  }
  return SUCCESS;
}

// Notes the region of one end of a copy. Pageable memory has none, and no end may span two.
static Status resolve(Address at, size_t size, Side side, Work& work, bool& pageable) {
  pageable = false;
  if (is_reserved(at)) return side == HOST ? INVALID_VALUE : resolve_reserved(at, size, work);
  Region* region = region_at(at, size);
  bool device = region && region->kind == Region::DEVICE;
  if (!at || (region && !region->holds(at, size))) return INVALID_VALUE;
  if (side != EITHER && device != (side == DEVICE)) return INVALID_VALUE;
  pageable = !region;
  if (pageable) ++state.controls.calls["pageable copies"];
  if (region) note(region, work);
  return SUCCESS;
}

template <class Run>
static Work with_access(Work work, Run run) {
  work.run = [uses = work.uses, context = current(), run] {
    Access access(context);
    for (Region* region : uses) access.open(region);
    run();
  };
  return work;
}

static Status copy(Lock& lock, Piece piece, Side to, Side from, Handle stream, bool wait) {
  if (!piece.size) return SUCCESS;
  Work work;
  bool to_pageable, from_pageable;
  TRY(resolve(piece.to, piece.size, to, work, to_pageable));
  TRY(resolve(piece.from, piece.size, from, work, from_pageable));
  // As on a real device, pageable memory is done with when the call returns.
  std::string staged;
  if (from_pageable) staged.assign((const char*)piece.from, piece.size);
  work.background = !wait;
  auto run = [piece, staged] {
    memcpy((void*)piece.to, staged.empty() ? (void*)piece.from : staged.data(), piece.size);
  };
  return enqueue(lock, stream, with_access(work, run), wait || to_pageable);
}

#define COPIES(blocking, asynchronous, to_side, from_side)                           \
  EXPORT Status blocking(Address to, Address from, size_t size) {                    \
    ENTER(CONTEXT);                                                                  \
    return copy(lock, {to, from, size}, to_side, from_side, 0, true);                \
  }                                                                                  \
  EXPORT Status asynchronous(Address to, Address from, size_t size, Handle stream) { \
    ENTER(CONTEXT);                                                                  \
    return copy(lock, {to, from, size}, to_side, from_side, stream, false);          \
  }

COPIES(cuMemcpy, cuMemcpyAsync, EITHER, EITHER)
COPIES(cuMemcpyHtoD_v2, cuMemcpyHtoDAsync_v2, DEVICE, HOST)
COPIES(cuMemcpyDtoH_v2, cuMemcpyDtoHAsync_v2, HOST, DEVICE)
COPIES(cuMemcpyDtoD_v2, cuMemcpyDtoDAsync_v2, DEVICE, DEVICE)

struct CopyAttributes {
  enum Order { INVALID, STREAM, DURING_CALL, ANY } order;
  int hints[4];
  unsigned flags;
};

EXPORT Status cuMemcpyBatchAsync(Address* to, Address* from, size_t* sizes, size_t count,
                                 CopyAttributes* attributes, size_t* firsts, size_t kinds,
                                 size_t* failed, Handle stream) {
  ENTER(CONTEXT);
  if (failed) *failed = SIZE_MAX;
  if (stream <= 1 || !count || !kinds || kinds > count || firsts[0]) return INVALID_VALUE;
  for (size_t i = 0; i < kinds; ++i) {
    if (attributes[i].order == CopyAttributes::INVALID) return INVALID_VALUE;
    if (attributes[i].order != CopyAttributes::STREAM)
      report("a batch may read its sources out of stream order");
  }
  Work work = {.background = true};
  std::vector<Piece> pieces;
  for (size_t i = 0; i < count; ++i) {
    bool pageable;
    if (!sizes[i] || resolve(to[i], sizes[i], EITHER, work, pageable) ||
        resolve(from[i], sizes[i], EITHER, work, pageable)) {
      if (failed) *failed = i;
      return INVALID_VALUE;
    }
    pieces.push_back({to[i], from[i], sizes[i]});
  }
  for (Region* region : work.uses)
    if (region->kind == Region::REGISTERED && !state.controls.uses_host_addresses)
      report("a batch named the host address of registered memory, which faults on this device");
  state.controls.calls["batched copies"] += count;
  // A batch has no order, so it runs from its end.
  std::reverse(pieces.begin(), pieces.end());
  auto run = [pieces] {
    for (auto [to, from, size] : pieces) memcpy((void*)to, (void*)from, size);
  };
  return enqueue(lock, stream, with_access(work, run));
}

static Status fill(Lock& lock, Address to, unsigned char byte, size_t size, Handle stream) {
  if (!size) return SUCCESS;
  Work work = {.background = true};
  bool pageable;
  TRY(resolve(to, size, EITHER, work, pageable));
  if (pageable) return INVALID_VALUE;
  return enqueue(lock, stream, with_access(work, [=] { memset((void*)to, byte, size); }));
}

// Despite its name, this one does not wait either.
EXPORT Status cuMemsetD8_v2(Address to, unsigned char byte, size_t size) {
  ENTER(CONTEXT);
  return fill(lock, to, byte, size, 0);
}

EXPORT Status cuMemsetD8Async(Address to, unsigned char byte, size_t size, Handle stream) {
  ENTER(CONTEXT);
  return fill(lock, to, byte, size, stream);
}
