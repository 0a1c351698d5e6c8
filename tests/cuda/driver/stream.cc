// Streams, each a thread with a queue, and the events that order them.
#include <algorithm>
#include <thread>

#include "driver.h"

constexpr Handle LEGACY = 1, PER_THREAD = 2;
constexpr unsigned NON_BLOCKING = 1, DISABLE_TIMING = 2;
using Clock = std::chrono::steady_clock;

struct Stream;

// A place in a stream. Without a stream it counts as reached.
struct Mark {
  std::shared_ptr<Stream> stream;
  uint64_t count = 0;
  bool reached() const;
};

struct Stream {
  Context* context;
  // Whether it and the legacy stream wait for each other.
  bool blocking;
  bool destroyed = false;
  uint64_t queued = 0, done = 0;
  std::deque<std::pair<Work, std::vector<Mark>>> queue = {};
};

bool Mark::reached() const { return !stream || stream->done >= count; }

struct Event {
  Context* context;
  bool timed;
  Mark mark = {};
  std::shared_ptr<Clock::time_point> time = {};
  std::thread::id recorder = {};
};

static auto& streams = *new std::map<Handle, std::shared_ptr<Stream>>;
static auto& events = *new std::map<Handle, Event>;

static Mark tail(const std::shared_ptr<Stream>& stream) { return {stream, stream->queued}; }

static bool can_start(const Stream& stream) {
  if (stream.queue.empty()) return false;
  auto& [work, after] = stream.queue.front();
  if (stream.context->sticky) return true;
  if (work.background && state.controls.pauses > 0) return false;
  return std::all_of(after.begin(), after.end(), std::mem_fn(&Mark::reached));
}

static void serve(std::shared_ptr<Stream> stream) {
  on_stream_thread = true;
  Lock lock(state.mutex);
  for (;;) {
    state.changed.wait(lock, [&] {
      return can_start(*stream) || (stream->destroyed && stream->queue.empty());
    });
    if (stream->queue.empty()) return;
    Work work = std::move(stream->queue.front().first);
    stream->queue.pop_front();
    // After a fault nothing more runs, not even host functions.
    if (work.run && !stream->context->sticky) {
      std::chrono::microseconds delay(work.background ? state.controls.delay_micros : 0);
      lock.unlock();
      std::this_thread::sleep_for(delay);
      work.run();
      lock.lock();
    }
    for (Region* region : work.uses) --region->queued;
    ++stream->done;
    state.changed.notify_all();
  }
}

static Handle create_stream(bool blocking) {
  auto stream = streams[state.next_handle] = std::make_shared<Stream>(Stream{current(), blocking});
  std::thread(serve, stream).detach();
  return state.next_handle++;
}

// The special handles mean a stream of the current context.
static Status find_stream(Handle handle, std::shared_ptr<Stream>& stream) {
  if (handle <= PER_THREAD) {
    if (!current() || !current()->retained) return INVALID_CONTEXT;
    static thread_local Handle own[DEVICES];
    Handle& special = handle == PER_THREAD ? own[ordinal(current())] : current()->legacy_stream;
    if (!streams.count(special)) special = create_stream(true);
    handle = special;
  }
  auto found = streams.find(handle);
  if (found == streams.end()) return INVALID_HANDLE;
  stream = found->second;
  return stream->context->sticky;
}

static Status find_event(Handle handle, Event*& event) {
  auto found = events.find(handle);
  if (found == events.end()) return INVALID_HANDLE;
  event = &found->second;
  return event->context->sticky;
}

static Mark push(const std::shared_ptr<Stream>& stream, Work work, std::vector<Mark> after = {}) {
  auto legacy = streams.find(stream->context->legacy_stream);
  if (stream->blocking && legacy != streams.end()) {
    after.push_back(tail(legacy->second));
    for (auto& [handle, other] : streams)
      if (stream == legacy->second && other->blocking && other->context == stream->context)
        after.push_back(tail(other));
  }
  for (Region* region : work.uses) ++region->queued;
  stream->queue.emplace_back(std::move(work), std::move(after));
  ++stream->queued;
  state.changed.notify_all();
  return tail(stream);
}

static Status await(Lock& lock, Mark mark) {
  state.changed.wait(lock, [&] { return mark.reached(); });
  return mark.stream ? mark.stream->context->sticky : SUCCESS;
}

Status enqueue(Lock& lock, Handle handle, Work work, bool wait) {
  std::shared_ptr<Stream> stream;
  TRY(find_stream(handle, stream));
  if (stream->context != current()) return INVALID_HANDLE;
  Mark end = push(stream, std::move(work));
  return wait ? await(lock, end) : SUCCESS;
}

void close_streams(Context* context) {
  std::erase_if(events, [&](auto& entry) { return entry.second.context == context; });
  std::erase_if(streams, [&](auto& entry) {
    return entry.second->destroyed = entry.second->context == context;
  });
  state.changed.notify_all();
}

EXPORT Status cuCtxSynchronize() {
  ENTER(CONTEXT);
  std::vector<Mark> ends;
  for (auto& [handle, stream] : streams)
    if (stream->context == current()) ends.push_back(tail(stream));
  for (Mark& end : ends) TRY(await(lock, end));
  return SUCCESS;
}

EXPORT Status cuStreamCreate(Handle* handle, unsigned flags) {
  ENTER(CONTEXT);
  *handle = create_stream(!(flags & NON_BLOCKING));
  return SUCCESS;
}

EXPORT Status cuStreamCreateWithPriority(Handle* handle, unsigned flags, int) {
  ENTER(CONTEXT);
  *handle = create_stream(!(flags & NON_BLOCKING));
  return SUCCESS;
}

// What is queued still runs.
EXPORT Status cuStreamDestroy_v2(Handle handle) {
  ENTER(INIT);
  auto entry = streams.extract(handle);
  if (!entry) return INVALID_HANDLE;
  entry.mapped()->destroyed = true;
  state.changed.notify_all();
  return SUCCESS;
}

#define ENTER_STREAM(handle)      \
  ENTER(INIT);                    \
  std::shared_ptr<Stream> stream; \
  TRY(find_stream(handle, stream))

EXPORT Status cuStreamGetCtx(Handle handle, Context** context) {
  ENTER_STREAM(handle);
  *context = stream->context;
  return SUCCESS;
}

EXPORT Status cuStreamQuery(Handle handle) {
  ENTER_STREAM(handle);
  return tail(stream).reached() ? SUCCESS : NOT_READY;
}

EXPORT Status cuStreamSynchronize(Handle handle) {
  ENTER_STREAM(handle);
  return await(lock, push(stream, {}));
}

// It waits for the event's latest record as of now. Later records change nothing.
EXPORT Status cuStreamWaitEvent(Handle handle, Handle awaited, unsigned) {
  ENTER_STREAM(handle);
  Event* event;
  TRY(find_event(awaited, event));
  if (!state.controls.ignore_waits) push(stream, {}, {event->mark});
  return SUCCESS;
}

EXPORT Status cuLaunchHostFunc(Handle handle, void (*function)(void*), void* data) {
  ENTER(CONTEXT);
  return enqueue(lock, handle, {[=] { function(data); }});
}

EXPORT Status cuEventCreate(Handle* handle, unsigned flags) {
  ENTER(CONTEXT);
  *handle = state.next_handle++;
  events[*handle] = {current(), !(flags & DISABLE_TIMING)};
  return SUCCESS;
}

EXPORT Status cuEventDestroy_v2(Handle handle) {
  ENTER(INIT);
  return events.erase(handle) ? SUCCESS : INVALID_HANDLE;
}

EXPORT Status cuEventRecord(Handle recorded, Handle handle) {
  ENTER_STREAM(handle);
  Event* event;
  TRY(find_event(recorded, event));
  if (event->context != stream->context) return INVALID_HANDLE;
  event->recorder = std::this_thread::get_id();
  auto time = event->time = std::make_shared<Clock::time_point>();
  event->mark = push(stream, {[time] { *time = Clock::now(); }});
  return SUCCESS;
}

EXPORT Status cuEventQuery(Handle handle) {
  ENTER(INIT);
  Event* event;
  TRY(find_event(handle, event));
  return event->mark.reached() ? SUCCESS : NOT_READY;
}

EXPORT Status cuEventSynchronize(Handle handle) {
  ENTER(INIT);
  Event* event;
  TRY(find_event(handle, event));
  if (event->recorder != std::this_thread::get_id()) {
    ++state.controls.calls["waits for other threads"];
    if (state.controls.ignore_waits) return SUCCESS;
  }
  return await(lock, event->mark);
}

EXPORT Status cuEventElapsedTime(float* milliseconds, Handle first, Handle second) {
  ENTER(INIT);
  Event *start, *end;
  TRY(find_event(first, start));
  TRY(find_event(second, end));
  if (!start->timed || !end->timed || !start->time || !end->time) return INVALID_HANDLE;
  if (!start->mark.reached() || !end->mark.reached()) return NOT_READY;
  *milliseconds = std::chrono::duration<float, std::milli>(*end->time - *start->time).count();
  return SUCCESS;
}
