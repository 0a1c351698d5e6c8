// A backend for tests, with the one quirk that -DQUIRK names. It is built from the kept header.
// It has no lock: it leaves `never_blocks` 0, so one thread submits. What others read is atomic.
#include <kvrack.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

enum quirk {
  NO_EXTENSION,
  LATER_VERSION,  // Of a later minor version, with tables that this host has never heard of.
  EMPTY_TABLES,   // An instance answers every name with a table that has no function.
  EXPIRES,
  PURGES,
  DROPS,  // It keeps only its latest KEPT records.
  BAD_METRICS,
  BAD_LAYOUT,  // It exports a layout, as a plugin in Rust does, that is not the host's.
  COMPLETES_TWICE,
  // These go wrong on a get.
  BLOCKS,
  NEVER_COMPLETES,
  TOO_LONG,
  TOO_SHORT,
  UNKNOWN_STATUS,
  CRASHES,
};
static const enum quirk quirk = QUIRK;

enum { SLOTS = 1024, KEPT = 8, PURGED_PER_STEP = 3, FATAL_GET = 200 };
static const kvrack_status_t ok;

struct slot {
  uint8_t key[32], header[192], *payload;  // Null once the record is gone.
  size_t header_len, len;
};

// Slots are filled in order, and never used again.
struct kvrack_instance_t {
  const kvrack_host_t *host;
  _Atomic size_t filled, told, gets, touches, purge_steps, purged;
  struct slot slots[SLOTS];
};

static void empty(struct slot *slot) {
  free(slot->payload);
  slot->payload = NULL;
}

static void *copy_of(kvrack_span_t span) {
  void *copy = malloc(span.len);
  if (!copy) abort();
  return memcpy(copy, span.data, span.len);
}

static kvrack_outcome_t serve(kvrack_instance_t *self, uint32_t op, const kvrack_item_t *item) {
  struct slot *slot = NULL;
  for (struct slot *it = self->slots; it < self->slots + self->filled; it++)
    if (it->payload && !memcmp(it->key, item->key, 32)) slot = it;

  if (op == KVRACK_OP_PUT) {
    if (self->filled == SLOTS) return (kvrack_outcome_t){.status.code = KVRACK_STATUS_FULL};
    if (slot) empty(slot);
    slot = &self->slots[self->filled];
    *slot = (struct slot){{0}, {0}, copy_of(item->payload), item->header.len, item->payload.len};
    memcpy(slot->key, item->key, 32);
    memcpy(slot->header, item->header.data, item->header.len);
    if (quirk == DROPS && self->filled >= KEPT) empty(slot - KEPT);
    self->filled++;
  }
  if (!slot) return (kvrack_outcome_t){.status.code = KVRACK_STATUS_ABSENT};
  kvrack_outcome_t outcome = {.header = {slot->header, slot->header_len}, .len = slot->len};
  if (op == KVRACK_OP_REMOVE) empty(slot);
  if (op == KVRACK_OP_TOUCH) self->touches++;
  if (op != KVRACK_OP_GET) return outcome;

  if (slot->len > item->payload.len)
    return (kvrack_outcome_t){.status.code = KVRACK_STATUS_DAMAGED};
  if (quirk == CRASHES && ++self->gets == FATAL_GET) {
    memset(item->payload.data, 0xbd, slot->len);
    prctl(PR_SET_DUMPABLE, 0);  // Leaves no core file.
    int *volatile nowhere = NULL;
    *nowhere = 1;
  }
  memcpy(item->payload.data, slot->payload, slot->len);
  if (quirk == TOO_LONG) outcome.len = item->payload.len + 1;
  if (quirk == TOO_SHORT) outcome.len--;
  if (quirk == UNKNOWN_STATUS) outcome.status.code = 77;
  return outcome;
}

// A scan has no items, and so lists nothing, which is right for a store that starts empty.
static void submit(kvrack_instance_t *self, const kvrack_request_t *request) {
  while (quirk == BLOCKS && request->op == KVRACK_OP_GET) pause();
  if (quirk == NEVER_COMPLETES && request->op == KVRACK_OP_GET) return;
  kvrack_outcome_t outcomes[request->item_count + 1];
  for (size_t i = 0; i < request->item_count; i++)
    outcomes[i] = serve(self, request->op, &request->items[i]);
  kvrack_answer_t answer = {.outcomes = outcomes, .outcome_count = request->item_count};
  self->host->complete(request->call, &answer);
  answer.status.code = KVRACK_STATUS_IO;
  if (quirk == COMPLETES_TWICE) self->host->complete(request->call, &answer);
}

static uint64_t lifetime_ms(kvrack_instance_t *self) { return 3600 * 1000; }

// Its test purges only when no request is in flight.
static kvrack_status_t purge(kvrack_instance_t *self, uint64_t mask, uint64_t bits,
                             kvrack_bytes_t cursor, kvrack_purged_t *out) {
  static _Thread_local size_t next;
  next = 0;
  if (cursor.len) memcpy(&next, cursor.data, sizeof next);
  for (size_t end = next + PURGED_PER_STEP; next < end && next < self->filled; next++) {
    struct slot *slot = &self->slots[next];
    uint64_t start = 0;
    for (int i = 0; i < 8; i++) start = start << 8 | slot->key[i];
    if (slot->payload && (start & mask) == bits) empty(slot), out->count++;
  }
  out->more = next < self->filled;
  out->cursor = (kvrack_bytes_t){(const uint8_t *)&next, sizeof next};
  self->purge_steps++;
  self->purged += out->count;
  return ok;
}

static size_t take(kvrack_instance_t *self, uint8_t (*out)[32], size_t room) {
  size_t count = 0;
  while (count < room && self->told + KEPT < self->filled)
    memcpy(out[count++], self->slots[self->told++].key, 32);
  return count;
}

static size_t read_metrics(kvrack_instance_t *self, kvrack_metric_t *out, size_t room) {
  const kvrack_metric_t good[] = {
      {KVRACK_TEXT("touches_total"), self->touches},
      {KVRACK_TEXT("purge_steps_total"), self->purge_steps},
      {KVRACK_TEXT("purged_total"), self->purged},
  };
  const kvrack_metric_t bad[] = {
      {KVRACK_TEXT("nan"), NAN},       {KVRACK_TEXT("endless"), INFINITY},
      {KVRACK_TEXT("Two Words"), 1},   {KVRACK_TEXT("line\nbreak"), 1},
      {KVRACK_TEXT("not_\xff"), 1},    {KVRACK_TEXT(""), 1},
      {{NULL, 5}, 1},                  {{(const uint8_t *)"wild", SIZE_MAX}, 1},
      {KVRACK_TEXT("sound"), 2.5},
  };
  if (quirk == BAD_METRICS) return memcpy(out, bad, sizeof bad), room + 1000;
  return memcpy(out, good, sizeof good), sizeof good / sizeof *good;
}

static const kvrack_extension_t *extension(kvrack_instance_t *self, kvrack_bytes_t name) {
  static void (*const no_functions[8])(void), (*const fatal[])(void) = {abort, abort, abort};
  static const kvrack_expiry_t expiry = {lifetime_ms};
  static const kvrack_purge_t purging = {purge};
  static const kvrack_drops_t drops = {take};
  static const kvrack_metrics_t metrics = {read_metrics};
  static const struct { enum quirk quirk; kvrack_bytes_t name; const void *table; } offers[] = {
      {LATER_VERSION, KVRACK_TEXT("acme.turbo.1"), fatal},
      {LATER_VERSION, KVRACK_TEXT("kvrack.metrics.99"), fatal},
      {EXPIRES, KVRACK_TEXT(KVRACK_EXTENSION_EXPIRY), &expiry},
      {EXPIRES, KVRACK_TEXT(KVRACK_EXTENSION_METRICS), &metrics},
      {PURGES, KVRACK_TEXT(KVRACK_EXTENSION_PURGE), &purging},
      {PURGES, KVRACK_TEXT(KVRACK_EXTENSION_METRICS), &metrics},
      {DROPS, KVRACK_TEXT(KVRACK_EXTENSION_DROPS), &drops},
      {BAD_METRICS, KVRACK_TEXT(KVRACK_EXTENSION_METRICS), &metrics},
  };
  for (size_t i = 0; i < sizeof offers / sizeof *offers; i++)
    if (offers[i].quirk == quirk && offers[i].name.len == name.len &&
        !memcmp(offers[i].name.data, name.data, name.len))
      return offers[i].table;
  return quirk == EMPTY_TABLES && self ? (const void *)no_functions : NULL;
}

static kvrack_status_t describe(const kvrack_settings_t *settings, kvrack_description_t *out) {
  if (quirk == PURGES) out->storage = KVRACK_STORAGE_SHARED;
  return ok;
}

static kvrack_status_t info(kvrack_instance_t *self, kvrack_info_t *out) {
  if (quirk == PURGES) out->storage = KVRACK_STORAGE_SHARED;
  return ok;
}

static kvrack_status_t start(const kvrack_settings_t *settings, kvrack_instance_t **out) {
  kvrack_bytes_t unknown = KVRACK_TEXT("acme.host.1");
  if (quirk == LATER_VERSION && settings->host->extension(unknown)) abort();
  if (!(*out = calloc(1, sizeof **out))) abort();
  (*out)->host = settings->host;
  return ok;
}

static void release(kvrack_instance_t *self) {
  for (size_t i = 0; i < self->filled; i++) empty(&self->slots[i]);
  free(self);
}

#ifdef IS_BAD_LAYOUT
__attribute__((visibility("default"))) const void *kvrack_layout_abi_stable_0_11(
    kvrack_bytes_t name) {
  return NULL;
}
#endif

// By position, so that the order of the fields counts too.
const kvrack_plugin_t *kvrack_plugin(void) {
  static const kvrack_plugin_t table = {
      {KVRACK_VERSION_MAJOR, QUIRK == LATER_VERSION ? 99 : KVRACK_VERSION_MINOR},
      KVRACK_TEXT("quirky"), KVRACK_TEXT("0"), describe, start, info, submit, NULL, release,
      QUIRK == NO_EXTENSION ? NULL : extension,
  };
  return &table;
}
