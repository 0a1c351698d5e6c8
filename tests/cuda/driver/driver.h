// What the parts of the stand-in share. One lock guards all of it, and is let go while work runs.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#define EXPORT extern "C" __attribute__((visibility("default")))

// The values of CUresult.
enum Status : int {
  SUCCESS = 0,
  INVALID_VALUE = 1,
  OUT_OF_MEMORY = 2,
  NOT_INITIALIZED = 3,
  NO_DEVICE = 100,
  INVALID_DEVICE = 101,
  INVALID_CONTEXT = 201,
  INVALID_PTX = 218,
  INVALID_HANDLE = 400,
  NOT_FOUND = 500,
  NOT_READY = 600,
  CONTEXT_IS_DESTROYED = 709,
  ALREADY_REGISTERED = 712,
  NOT_REGISTERED = 713,
};

using Address = uint64_t;
using Handle = uintptr_t;
constexpr int DEVICES = 2;

// A device's primary context.
struct Context {
  int retained = 0;
  // An error that every later call gets, as after a kernel's fault.
  Status sticky = SUCCESS;
  Handle legacy_stream = 0;
};

// Memory that a device can reach.
struct Region {
  enum Kind { DEVICE, REGISTERED, PINNED } kind;
  Address start;
  size_t size;
  Context* context;
  bool portable = false;
  // How much queued work names it, and how much running work has it open.
  int queued = 0, open = 0;
  // Of a mapping: its memory, and whether cuMemSetAccess has opened it to the device.
  Handle physical = 0;
  bool accessible = true;

  bool holds(Address at, size_t bytes) const {
    return at >= start && at - start <= size && bytes <= size - (at - start);
  }
};

// What cuMemCreate makes.
struct Physical {
  size_t size;
  Context* context;
  bool released = false, mapped = false;
};

struct Work {
  std::function<void()> run = {};
  std::vector<Region*> uses = {};
  // A copy or a kernel that the caller does not wait for. Only these are delayed and paused.
  bool background = false;
};

struct Failure {
  uint64_t first, last;
  Status status;
};

struct Controls {
  std::map<std::string, uint64_t> calls;
  std::map<std::string, Failure> failures;
  uint64_t delay_micros = 0;
  int pauses = 0;
  bool ignore_waits = false;
  // Whether registered memory has its host address on the device too.
  bool uses_host_addresses = true;
  uint64_t longest_registration = 0;
};

struct State {
  std::mutex mutex;
  std::condition_variable changed;
  bool initialized = false;
  Context contexts[DEVICES];
  std::map<Address, Region> regions;
  std::map<Address, size_t> reservations;
  std::map<Handle, Physical> physical;
  // No handle is given twice, so a stale one is always refused.
  Handle next_handle = 0x100;
  Controls controls;
};

// Never destroyed, since the streams' threads outlive `main`.
inline State& state = *new State;
// Never destroyed either, since the caller's own thread-local values may call the driver as they go.
inline thread_local std::vector<Context*>& context_stack = *new std::vector<Context*>;
inline thread_local bool on_stream_thread = false;

using Lock = std::unique_lock<std::mutex>;

inline Context* current() { return context_stack.empty() ? nullptr : context_stack.back(); }
inline int ordinal(const Context* context) { return int(context - state.contexts); }

// Ends the process, for what a real device would answer with wrong bytes or only now and then.
[[noreturn]] __attribute__((format(printf, 1, 2))) void report(const char* format, ...);

enum Needs { NOTHING, INIT, CONTEXT };
Status admit(const char* function, Needs needs);

#define TRY(call) \
  if (Status status = (call)) return status

// Starts each driver function: takes the lock, counts the call, and fails it if it should fail.
#define ENTER(needs)      \
  Lock lock(state.mutex); \
  TRY(admit(__func__, needs))

// The first region that overlaps the range, if any.
Region* region_at(Address at, size_t size = 1);
void free_regions(Context* context);
size_t free_bytes(const Context* context);
// Whether the range is within one reservation, mapped or not.
bool is_reserved(Address at, size_t size = 1);

// Running work's view of memory. Device memory is readable only while one of these has it open.
class Access {
 public:
  explicit Access(Context* context) : context(context) {}
  Access(const Access&) = delete;
  ~Access();
  void open(Region* region);
  // Checks one access of a kernel.
  void touch(Address at, size_t size);

 private:
  Context* context;
  std::vector<Region*> opened;
};

Status enqueue(Lock& lock, Handle stream, Work work, bool wait = false);
void close_streams(Context* context);
