// The way into each driver function, and the controls that tests have over it.
#include <cstdarg>
#include <cstdio>
#include <cstdlib>

#include "driver.h"

void report(const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  fputs("stand-in libcuda: ", stderr);
  vfprintf(stderr, format, arguments);
  fputc('\n', stderr);
  abort();
}

Status admit(const char* function, Needs needs) {
  if (on_stream_thread) report("a host function called %s", function);
  uint64_t call = ++state.controls.calls[function];
  auto failure = state.controls.failures.find(function);
  if (failure != state.controls.failures.end()) {
    auto [first, last, status] = failure->second;
    if (first <= call && call <= last) return status;
  }
  if (needs == NOTHING) return SUCCESS;
  if (!state.initialized) return NOT_INITIALIZED;
  if (needs == INIT) return SUCCESS;
  if (!current()) return INVALID_CONTEXT;
  return current()->retained ? current()->sticky : CONTEXT_IS_DESTROYED;
}

template <class Change>
static void control(Change change) {
  Lock lock(state.mutex);
  change(state.controls);
  state.changed.notify_all();
}

EXPORT void standInReset() {
  control([](Controls& controls) {
    controls = {};
    for (Context& context : state.contexts) context.sticky = SUCCESS;
  });
}

EXPORT void standInFail(const char* function, uint64_t nth, uint64_t times, Status status) {
  control([&](Controls& controls) {
    uint64_t first = controls.calls[function] + nth;
    controls.failures[function] = {first, first + times - 1, status};
  });
}

EXPORT void standInFault(int device, Status status) {
  control([&](Controls&) { state.contexts[device].sticky = status; });
}

EXPORT void standInDelay(uint64_t micros) {
  control([&](Controls& controls) { controls.delay_micros = micros; });
}

EXPORT void standInPause(int change) {
  control([&](Controls& controls) { controls.pauses += change; });
}

EXPORT void standInIgnoreWaits(int ignore) {
  control([&](Controls& controls) { controls.ignore_waits = ignore; });
}

EXPORT void standInDenyHostAddresses() {
  control([](Controls& controls) { controls.uses_host_addresses = false; });
}

EXPORT uint64_t standInLongestRegistration() {
  Lock lock(state.mutex);
  return state.controls.longest_registration;
}

EXPORT uint64_t standInCalls(const char* function) {
  Lock lock(state.mutex);
  return state.controls.calls[function];
}

EXPORT uint64_t standInRegions(int kind) {
  Lock lock(state.mutex);
  uint64_t count = 0;
  for (auto& [start, region] : state.regions) count += region.kind == kind;
  return count;
}

EXPORT uint64_t standInHandles() {
  Lock lock(state.mutex);
  return state.physical.size();
}

EXPORT uint64_t standInReservations() {
  Lock lock(state.mutex);
  return state.reservations.size();
}
