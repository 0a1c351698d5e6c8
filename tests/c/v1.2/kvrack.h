// The C tables between kvrack (the host) and its plugins.
//
// This is version 1 of the interface, and it is frozen: later releases only add to it.
//
// A plugin exports one function, `kvrack_plugin`, which returns its kvrack_plugin_t table.
// For each tier the host opens one kvrack_instance_t, and submits each kvrack_request_t to it.
// The plugin gives each its kvrack_answer_t through the kvrack_host_t table.
// Any thread may call any function, several at once. None may unwind or throw.
//
// # Ownership
//
// No allocation changes sides. Whoever wants to keep something copies it.
//
// - Tables, and the names in them, are valid until the process ends. A plugin is never unloaded.
// - An argument, and all that it points to, is valid until the function returns.
// - The bytes of a kvrack_span_t are valid until the plugin completes the call.
// - The payload of a kvrack_loan_t is valid until the host gives it back.
// - What a plugin returns, or writes through an `out` pointer, must stay valid until the same
//   thread next calls the plugin.
//
// # Growth
//
// Within a major version no struct, parameter name or constant here changes, not even by adding
// a field. A new feature or field comes in a new frozen table that `extension` finds by name, and
// each side works without it, or refuses to start. Codes are integers, and their lists may grow:
//
// - The host sends a new KVRACK_OP_* or KVRACK_LOCATION_* only to an instance whose extension asks for it.
// - A plugin passes over an unknown KVRACK_HINT_* or KVRACK_CHANGE_*, and takes any KVRACK_REASON_*.
// - The host takes an unknown KVRACK_STATUS_* as a failure, with its flags and its message.
// - A plugin reports a new KVRACK_STORAGE_* only if kvrack_host_t.interface has it.

// Generated from the crate kvrack-abi. Valid as C99 and as C++11.

#ifndef KVRACK_H
#define KVRACK_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

// Initialises a kvrack_bytes_t with a string literal.
#define KVRACK_TEXT(literal) {(const uint8_t *)("" literal), sizeof(literal) - 1}

// The name of the kvrack_entry_t function.
#define KVRACK_ENTRY_SYMBOL "kvrack_plugin"

// One open backend or listener. Only its plugin knows what is behind the pointer, even a null one.
typedef struct kvrack_instance_t kvrack_instance_t;

// A further table, whose name says what is in it.
typedef struct kvrack_extension_t kvrack_extension_t;

// The name of kvrack_segments_t.
#define KVRACK_EXTENSION_SEGMENTS "kvrack.segments.1"

// The name of kvrack_devices_t.
#define KVRACK_EXTENSION_DEVICES "kvrack.devices.1"

// The name of kvrack_expiry_t.
#define KVRACK_EXTENSION_EXPIRY "kvrack.expiry.1"

// The name of kvrack_purge_t.
#define KVRACK_EXTENSION_PURGE "kvrack.purge.1"

// The name of kvrack_metrics_t.
#define KVRACK_EXTENSION_METRICS "kvrack.metrics.1"

// The name of kvrack_drops_t.
#define KVRACK_EXTENSION_DROPS "kvrack.drops.1"

// The name of kvrack_resize_t.
#define KVRACK_EXTENSION_RESIZE "kvrack.resize.1"

// The name of kvrack_lending_t.
#define KVRACK_EXTENSION_LENDING "kvrack.lending.1"

// The name of kvrack_steps_t.
#define KVRACK_EXTENSION_STEPS "kvrack.steps.1"

// The name of kvrack_headers_t.
#define KVRACK_EXTENSION_HEADERS "kvrack.headers.1"

// The name of kvrack_wipe_t.
#define KVRACK_EXTENSION_WIPE "kvrack.wipe.1"

// The name of kvrack_listener_t. The host asks for it with a null instance.
#define KVRACK_EXTENSION_LISTENER "kvrack.listener.1"

// The name of kvrack_options_t, which the host offers. Since version 1.2.
#define KVRACK_EXTENSION_OPTIONS "kvrack.options.1"

// Done. For a get or a contains: the key has a record.
#define KVRACK_STATUS_OK 0

// The key has no record. Only for an item of a get, a contains, a remove, a touch or a borrow.
#define KVRACK_STATUS_ABSENT 1

// A mistake in the config, or a place that it names cannot be used.
#define KVRACK_STATUS_CONFIG 2

// A mistake in the arguments, or an argument past a limit.
#define KVRACK_STATUS_INPUT 3

// A store of a version that the plugin does not know.
#define KVRACK_STATUS_INCOMPATIBLE 4

// The plugin cannot do this at all. Also the answer to an unknown operation or location.
#define KVRACK_STATUS_UNSUPPORTED 5

// There is no room.
#define KVRACK_STATUS_FULL 6

// This record is not what was stored, or is longer than its buffer.
#define KVRACK_STATUS_DAMAGED 7

// A deadline passed.
#define KVRACK_STATUS_TIMEOUT 8

// The device or the service failed.
#define KVRACK_STATUS_IO 9

// The instance was closed, or the call cancelled.
#define KVRACK_STATUS_CLOSED 10

// A bug in the plugin.
#define KVRACK_STATUS_INTERNAL 11

// In kvrack_status_t.flags: the same call may succeed later.
#define KVRACK_FLAG_RETRYABLE 1

// In this host's RAM. Records end with the process.
#define KVRACK_STORAGE_MEMORY 0

// Where only this instance writes. Flushed records survive a crash and power loss.
#define KVRACK_STORAGE_PERSISTENT 1

// Where other hosts write and remove too.
#define KVRACK_STORAGE_SHARED 2

// In place of a capacity: none is named.
#define KVRACK_NO_CAPACITY UINT64_MAX

// Store each item's header and payload under its key.
#define KVRACK_OP_PUT 1

// Read each key's payload into its span, and give its header and length.
#define KVRACK_OP_GET 2

// Say whether each key has a record, and give its length.
#define KVRACK_OP_CONTAINS 3

// Remove each key's record, if it has one.
#define KVRACK_OP_REMOVE 4

// List some records, from the cursor on. It has no items.
#define KVRACK_OP_SCAN 5

// Make every finished put and remove survive power loss. It has no items.
#define KVRACK_OP_FLUSH 6

// Wait for I/O in flight, and let go of files, locks and connections. It has no items.
// Calls that come later, another close among them, must still be completed.
#define KVRACK_OP_CLOSE 7

// Start the lifetime of each key's record again. Only for kvrack_expiry_t.
#define KVRACK_OP_TOUCH 8

// As a contains, and give each record's header too. Only for kvrack_headers_t.
#define KVRACK_OP_HEADERS 9

// Memory that the CPU can address.
#define KVRACK_LOCATION_HOST 0

// Memory of a CUDA device.
#define KVRACK_LOCATION_CUDA 1

// The most bytes in a record's header.
#define KVRACK_MAX_HEADER_LEN 192

// In kvrack_span_t.segment: the memory lies in no segment.
#define KVRACK_NO_SEGMENT UINT64_MAX

// A host and a plugin work together if they agree on this.
#define KVRACK_VERSION_MAJOR 1

// Goes up when a table or a code is published.
#define KVRACK_VERSION_MINOR 2

// Something failed.
#define KVRACK_LOG_ERROR 1

// Something that the operator should look at.
#define KVRACK_LOG_WARN 2

// Something that the operator may want to know.
#define KVRACK_LOG_INFO 3

// For finding a fault.
#define KVRACK_LOG_DEBUG 4

// Every step.
#define KVRACK_LOG_TRACE 5

// The records will be read soon, so bring them into RAM.
#define KVRACK_HINT_PREFETCH 1

// They will not, so their RAM is better used for something else. They stay stored, and lent.
#define KVRACK_HINT_PURGE 2

// The tier took the chunk, or was found to have it.
#define KVRACK_CHANGE_STORED 1

// The tier served the chunk.
#define KVRACK_CHANGE_HIT 2

// The tier no longer has the chunk.
#define KVRACK_CHANGE_REMOVED 3

// The change is no removal, or no other code fits.
#define KVRACK_REASON_NONE 0

// The policy chose it, to make room.
#define KVRACK_REASON_EVICTED 1

// The cache was cleared.
#define KVRACK_REASON_CLEARED 2

// Its record failed the check.
#define KVRACK_REASON_DAMAGED 3

// The backend no longer had its record.
#define KVRACK_REASON_MISSING 4

// Writing its record failed.
#define KVRACK_REASON_WRITE_FAILED 5

// Its time is up, or the tier is shared and has to be asked again.
#define KVRACK_REASON_EXPIRED 6

// Borrowed bytes. Text is UTF-8, with no terminator.
typedef struct {
  // May be null if `len` is 0.
  const uint8_t *data;
  // How many bytes there are.
  size_t len;
} kvrack_bytes_t;

// A code and, for a failure, its reason. All zeros is success.
typedef struct {
  // One of KVRACK_STATUS_*.
  uint32_t code;
  // Any of KVRACK_FLAG_*. Unknown ones are ignored.
  uint32_t flags;
  // What failed, on what, and what to do about it.
  kvrack_bytes_t message;
} kvrack_status_t;

// What can be said of a backend without opening it. It arrives filled with the defaults.
typedef struct {
  // One of KVRACK_STORAGE_*. Default: memory.
  uint32_t storage;
  // The capacity of a tier that names none. Default: KVRACK_NO_CAPACITY.
  uint64_t default_capacity;
  // A JSON object of the options in effect, with secrets hidden. Default: `{}`.
  kvrack_bytes_t options;
} kvrack_description_t;

// An instance's limits and state. It arrives filled with the defaults.
typedef struct {
  // One of KVRACK_STORAGE_*. Default: memory.
  uint32_t storage;
  // The alignment at which buffers need no further copy: a power of two up to 4096. Default: 1.
  size_t alignment;
  // The most items in one request. Default: 1024.
  size_t max_batch;
  // The longest payload. Default: 1 GiB.
  size_t max_payload;
  // A payload takes whole blocks of this many bytes. Default: 1.
  uint64_t block;
  // Further bytes for each block. Default: 0.
  uint64_t per_block;
  // Further bytes for each record. Default: 0.
  uint64_t per_record;
  // Bytes of the capacity that no record can use. Default: 0.
  uint64_t fixed;
  // Names the stored data: the same after every reopen, and that of no other store.
  // Default: empty, for no name.
  kvrack_bytes_t store_id;
  // What the operator should know, such as each fallback taken. Only these may change.
  const kvrack_bytes_t *notices;
  // How many notices there are. Default: 0.
  size_t notice_count;
  // How many records were found damaged, and dropped, at open. Default: 0.
  uint64_t lost_records;
  // Not 0 if `submit` and `cancel` never block, so that the host may call them on its
  // own threads. Default: 0, and one thread for this instance makes those calls, in order.
  uint32_t never_blocks;
} kvrack_info_t;

// The host's payload memory, on loan until the call is completed. Only a get may write it.
typedef struct {
  // The first byte.
  uint8_t *data;
  // For a put, the payload's length. For a get, the longest payload that is wanted.
  size_t len;
  // The length with the padding that direct I/O may also touch.
  size_t padded_len;
  // One of KVRACK_LOCATION_*.
  uint32_t location;
  // The device's ordinal, for memory on a device.
  uint32_t device;
  // The number of the segment that holds it, or KVRACK_NO_SEGMENT.
  uint64_t segment;
  // Bytes from that segment's start.
  uint64_t offset;
} kvrack_span_t;

// One key of a request.
typedef struct {
  // The record's name.
  uint8_t key[32];
  // For a put: up to KVRACK_MAX_HEADER_LEN bytes that come back with every get and scan.
  kvrack_bytes_t header;
  // For a put or a get.
  kvrack_span_t payload;
} kvrack_item_t;

// What the host asks.
typedef struct {
  // Names the call in `complete` and `cancel`. A host never uses a number twice.
  uint64_t call;
  // One of KVRACK_OP_*.
  uint32_t op;
  // The batch.
  const kvrack_item_t *items;
  // How many items there are.
  size_t item_count;
  // For a scan: empty at the start, and then the cursor of the last answer.
  kvrack_bytes_t cursor;
} kvrack_request_t;

// What became of one item, or one record that a scan lists.
typedef struct {
  // How it went.
  kvrack_status_t status;
  // For a scan: the record's name.
  uint8_t key[32];
  // For a get, a scan or KVRACK_OP_HEADERS: the header, as it was stored.
  kvrack_bytes_t header;
  // For a get, a contains, a scan or KVRACK_OP_HEADERS: the payload's length.
  size_t len;
} kvrack_outcome_t;

// What the plugin answers.
typedef struct {
  // A failure here is that of every item, and nothing else is read.
  kvrack_status_t status;
  // One for each item, in order. For a scan, one for each record listed.
  const kvrack_outcome_t *outcomes;
  // How many outcomes there are.
  size_t outcome_count;
  // For a scan: 0 after the last page.
  uint32_t more;
  // For a scan with more to come: where it goes on. It must not be empty, nor one that this scan
  // has given before, or the host takes the scan for endless and fails it.
  kvrack_bytes_t cursor;
} kvrack_answer_t;

// The version of the interface. Both tables start with it, in every major version.
typedef struct {
  // See KVRACK_VERSION_MAJOR.
  uint32_t major;
  // See KVRACK_VERSION_MINOR.
  uint32_t minor;
} kvrack_version_t;

// What the host offers.
typedef struct {
  // The interface that the host was built with.
  kvrack_version_t interface;
  // Ends a call, and with it the loan of its spans. Call it exactly once for each request,
  // from any thread, or from within `submit`. It does not wait, nor call the plugin.
  void (*complete)(uint64_t call, const kvrack_answer_t *answer);
  // Not 0 if a message of this KVRACK_LOG_* level would be kept.
  uint32_t (*log_enabled)(uint32_t level);
  // Writes to the host's log. `source` names the plugin, or a part of it.
  void (*log)(uint32_t level, kvrack_bytes_t source, kvrack_bytes_t message);
  // The host's table of this name, or null.
  const kvrack_extension_t *(*extension)(kvrack_bytes_t name);
} kvrack_host_t;

// What the config says about one tier.
typedef struct {
  // The host's table, which the plugin may keep.
  const kvrack_host_t *host;
  // The tier's name.
  kvrack_bytes_t tier;
  // The most bytes that the tier may take, or KVRACK_NO_CAPACITY.
  uint64_t capacity;
  // How long the host waits for a call, in milliseconds.
  uint64_t timeout_ms;
  // Not 0 if the host will only read.
  uint32_t read_only;
  // The folder at which relative paths start. It need not be UTF-8.
  kvrack_bytes_t base_dir;
  // The tier's options as JSON: an object, or `null`. They may hold secrets.
  // kvrack_options_t reads them as typed values.
  kvrack_bytes_t options;
} kvrack_settings_t;

// What a plugin offers. For a backend, only `cancel` and `extension` may be null. A plugin that is
// only a kvrack_listener_t has no function but `extension`.
typedef struct {
  // The interface that the plugin was built with.
  kvrack_version_t interface;
  // The backend's name, such as `disk`.
  kvrack_bytes_t name;
  // The plugin's own version, for people to read.
  kvrack_bytes_t version;
  // Validates settings. It creates nothing, connects to nothing, and must not block.
  kvrack_status_t (*describe)(const kvrack_settings_t *settings, kvrack_description_t *out);
  // Opens an instance. It may block.
  kvrack_status_t (*open)(const kvrack_settings_t *settings, kvrack_instance_t **out);
  // Gives limits and notices. It must not block.
  kvrack_status_t (*info)(kvrack_instance_t *instance, kvrack_info_t *out);
  // Starts a call, which ends with kvrack_host_t.complete. It may block, unless the instance sets
  // kvrack_info_t.never_blocks, and so may `cancel`.
  void (*submit)(kvrack_instance_t *instance, const kvrack_request_t *request);
  // Says that nobody waits for a call any more. If that has not been completed yet, it still
  // must be, once nothing touches its spans.
  void (*cancel)(kvrack_instance_t *instance, uint64_t call);
  // Frees an instance, closed or not, once `complete` has been entered for each of its calls
  // and its other functions have returned. It runs on a thread of its own, so it may block, and
  // join the plugin's threads.
  void (*release)(kvrack_instance_t *instance);
  // The table of this name, or null. With a null instance it asks whether any instance could
  // offer it.
  const kvrack_extension_t *(*extension)(kvrack_instance_t *instance, kvrack_bytes_t name);
} kvrack_plugin_t;

// Gives the plugin's table, or null if it cannot start. It may be called more than once.
typedef const kvrack_plugin_t *(*kvrack_entry_t)(void);

// For a backend that registers memory, as RDMA does. Both functions may block.
typedef struct {
  // Comes once for a segment, before the first request with a span in it. `whole` is all of it,
  // and stays mapped until it is unregistered or the instance is released. After a failure the
  // segment's spans still come.
  kvrack_status_t (*register_segment)(kvrack_instance_t *instance, const kvrack_span_t *whole);
  // No request will have a span in this segment again.
  kvrack_status_t (*unregister_segment)(kvrack_instance_t *instance, uint64_t segment);
} kvrack_segments_t;

// For a backend that moves payloads straight to and from a device.
typedef struct {
  // Not 0 if spans may have this KVRACK_LOCATION_*. It must not block.
  uint32_t (*takes)(kvrack_instance_t *instance, uint32_t location);
} kvrack_devices_t;

// For a backend whose records expire. It also gets requests for KVRACK_OP_TOUCH.
typedef struct {
  // How long a record lasts after its last put or touch, or 0 for ever. It must not block.
  uint64_t (*lifetime_ms)(kvrack_instance_t *instance);
} kvrack_expiry_t;

// One step of a purge. It arrives filled with zeros.
typedef struct {
  // How many records it removed.
  uint64_t count;
  // 0 after the last step.
  uint32_t more;
  // Where the next step goes on. It may repeat an earlier one only if records went in between.
  kvrack_bytes_t cursor;
} kvrack_purged_t;

// For a backend that can remove a namespace without reading its records.
typedef struct {
  // Removes some of the records whose keys' first eight bytes, read as a big-endian number, have
  // `bits` under `mask`. The cursor is empty at the start. It may block.
  kvrack_status_t (*purge)(kvrack_instance_t *instance,
                           uint64_t mask,
                           uint64_t bits,
                           kvrack_bytes_t cursor,
                           kvrack_purged_t *out);
} kvrack_purge_t;

// One figure.
typedef struct {
  // In snake case. It ends in `_total` if the value only rises.
  kvrack_bytes_t name;
  // A finite number.
  double value;
} kvrack_metric_t;

// For a backend that has figures of its own.
typedef struct {
  // Writes up to `room` figures, and gives their number. It must not block.
  size_t (*read)(kvrack_instance_t *instance, kvrack_metric_t *out, size_t room);
} kvrack_metrics_t;

// For a backend that drops records by itself.
typedef struct {
  // Writes up to `room` keys that it has dropped and not yet told of, and gives their number.
  // The host asks about once a second. It must not block.
  size_t (*take)(kvrack_instance_t *instance, uint8_t (*out)[32], size_t room);
} kvrack_drops_t;

// For a backend whose capacity can change while it is open.
typedef struct {
  // Takes a new capacity, and keeps every record. Before a shrink the host removes what does not
  // fit. After a failure the old capacity holds. It may block, and requests go on meanwhile.
  kvrack_status_t (*resize)(kvrack_instance_t *instance, uint64_t capacity);
} kvrack_resize_t;

// One record on loan to the host. It arrives as that of an absent key.
typedef struct {
  // Only success makes it a loan.
  kvrack_status_t status;
  // As it was stored.
  kvrack_bytes_t header;
  // It stays valid and unchanged until it is given back, even if the record is removed or
  // replaced, or the instance closed.
  kvrack_bytes_t payload;
  // Any number, which `give_back` gets.
  uint64_t handle;
} kvrack_loan_t;

// For a backend whose records can be read where they lie, in host memory.
typedef struct {
  // Fills in one loan for each of `count` keys. A failure is that of every key, and lends
  // nothing. It may block.
  kvrack_status_t (*borrow)(kvrack_instance_t *instance,
                            const uint8_t (*keys)[32],
                            size_t count,
                            kvrack_loan_t *out);
  // Ends a loan. It comes once for each, perhaps after a close, and before the instance is
  // released. It must not block.
  void (*give_back)(kvrack_instance_t *instance, uint64_t handle);
  // Advice, one of KVRACK_HINT_*, which changes no byte. An unknown one or an absent key is no error.
  // It may block, and may be null.
  kvrack_status_t (*hint)(kvrack_instance_t *instance,
                          const uint8_t (*keys)[32],
                          size_t count,
                          uint32_t hint);
} kvrack_lending_t;

// For a backend that can give a record's header without its payload. Since version 1.1.
typedef struct {
  // Not 0 if the instance takes requests for KVRACK_OP_HEADERS. It must not block.
  uint32_t (*gives)(kvrack_instance_t *instance);
} kvrack_headers_t;

// For a backend in which a removed record can leave bytes behind. Since version 1.1.
typedef struct {
  // Erases, durably, what removed and replaced records have left, and keeps every other record.
  // One that is on loan is erased once it is given back. It may block, and requests go on
  // meanwhile.
  kvrack_status_t (*wipe)(kvrack_instance_t *instance);
} kvrack_wipe_t;

// The host's side of kvrack_steps_t.
typedef struct {
  // Has a call resumed, unless it is cancelled or completed. It does not wait, nor call the plugin.
  void (*wake)(uint64_t call);
} kvrack_waker_t;

// For a backend whose calls are coroutines, which can then run on the host's threads. The Rust SDK
// uses it, and few plugins in C will.
typedef struct {
  // Comes once, before any request. The plugin may keep the waker.
  void (*begin)(kvrack_instance_t *instance, kvrack_waker_t waker);
  // Goes on with a call, which may have been completed meanwhile. It may block if `submit` may.
  void (*resume)(kvrack_instance_t *instance, uint64_t call);
} kvrack_steps_t;

// One change to one chunk in one tier.
typedef struct {
  // One of KVRACK_CHANGE_*. Pass over an event with an unknown one.
  uint32_t change;
  // One of KVRACK_REASON_*, or a later code.
  uint32_t reason;
  // The tier's name.
  kvrack_bytes_t tier;
  // The chunk.
  uint8_t key[32];
  // The chunk's length.
  size_t len;
} kvrack_event_t;

// What a listener offers. None of it may be null, and all but `describe` may block. An open
// listener gets one call at a time, on a thread of its own. Of the settings, `host`, `base_dir`
// and `options` apply.
typedef struct {
  // Validates settings, and gives the options in effect as a JSON object, with secrets hidden.
  // `out` arrives as `{}`. It must not block.
  kvrack_status_t (*describe)(const kvrack_settings_t *settings, kvrack_bytes_t *out);
  // Opens a listener.
  kvrack_status_t (*open)(const kvrack_settings_t *settings, kvrack_instance_t **out);
  // The next event.
  void (*on_event)(kvrack_instance_t *listener, const kvrack_event_t *event);
  // This many events were lost, because the listener fell behind.
  void (*on_lost)(kvrack_instance_t *listener, uint64_t count);
  // Frees a listener, after its last event.
  void (*release)(kvrack_instance_t *listener);
} kvrack_listener_t;

// Reads options as typed values, as kvrack reads those of its own backends. Since version 1.2.
//
// Use it within `describe` or `open`, on their thread, with the `settings` pointer that they got.
// Ask for every key, present or not, and then call `finish`. An absent key gives `fallback`, a null
// pointer or an empty list. So does a wrong value, which `finish` then reports.
//
// Every text here ends in a zero byte, and every list in a null pointer. What these functions give
// is the host's, and is valid until `describe` or `open` returns. A status that they give may be
// returned as it is. The host shows the values in effect, so `describe` need not write them as JSON.
// Any that it does write are shown too.
typedef struct {
  // 1 for `true`, `yes` or `on`, and 0 for `false`, `no` or `off`.
  uint32_t (*boolean)(const kvrack_settings_t *settings, const char *key, uint32_t fallback);
  // A whole number from `min` to `max`.
  uint64_t (*integer)(const kvrack_settings_t *settings,
                      const char *key,
                      uint64_t fallback,
                      uint64_t min,
                      uint64_t max);
  // A number from `min` to `max`.
  double (*number)(const kvrack_settings_t *settings,
                   const char *key,
                   double fallback,
                   double min,
                   double max);
  // Bytes, from a value such as `4GiB`. A `fallback` of `UINT64_MAX` means none, and is not shown.
  uint64_t (*size)(const kvrack_settings_t *settings, const char *key, uint64_t fallback);
  // Nanoseconds, from a value such as `500ms`.
  uint64_t (*duration_ns)(const kvrack_settings_t *settings, const char *key, uint64_t fallback);
  // The index of the value in the list `words`, which has 1 to 1,024. The first is the default.
  size_t (*choice)(const kvrack_settings_t *settings, const char *key, const char *const *words);
  // Text.
  const char *(*text)(const kvrack_settings_t *settings, const char *key);
  // An absolute path. A relative one starts at the config's folder, and `~` is expanded.
  const char *(*path)(const kvrack_settings_t *settings, const char *key);
  // A list of such paths, from one or several.
  const char *const *(*paths)(const kvrack_settings_t *settings, const char *key);
  // A list of URLs, from one or several. They are shown without user, password and query.
  const char *const *(*urls)(const kvrack_settings_t *settings, const char *key);
  // Text that is never shown: the value of the key, or what is in the file that `KEY_file` names.
  // Only `open` gets it. Within `describe` no file is read, and a secret comes as `<hidden>`.
  const char *(*secret)(const kvrack_settings_t *settings, const char *key);
  // The value as JSON, for a nested section. It is not shown.
  const char *(*json)(const kvrack_settings_t *settings, const char *key);
  // Fails for the first wrong value, or else for a key that was not asked for.
  kvrack_status_t (*finish)(const kvrack_settings_t *settings);
  // A mistake in the config that names the key, for a rule of the plugin's own. Call `finish`
  // before complaining of a missing key, since a misspelt one is the better message.
  kvrack_status_t (*error)(const kvrack_settings_t *settings, const char *key, const char *problem);
} kvrack_options_t;

// Finds the host's kvrack_options_t. On a host from before version 1.2 it fails, with a status
// that `describe` and `open` can return.
__attribute__((unused)) static inline kvrack_status_t kvrack_find_options(
    const kvrack_settings_t *settings, const kvrack_options_t **out) {
  const kvrack_bytes_t name = KVRACK_TEXT(KVRACK_EXTENSION_OPTIONS);
  const kvrack_status_t found = {KVRACK_STATUS_OK, 0, KVRACK_TEXT("")};
  const kvrack_status_t missing = {KVRACK_STATUS_INCOMPATIBLE, 0, KVRACK_TEXT(
      "the plugin needs plugin interface 1.2 to read its options; upgrade kvrack")};
  *out = (const kvrack_options_t *)settings->host->extension(name);
  return *out ? found : missing;
}

// The one function that a plugin exports. See kvrack_entry_t.
__attribute__((visibility("default"))) const kvrack_plugin_t *kvrack_plugin(void);

#ifdef __cplusplus
}
#endif

#endif
