/* A backend with every extension, which is sound but for the bug that its options name, as in
 * {"bug": "completes_twice"}. Its records last as long as the process, which passes for a disk. */

#include <kvrack.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define TEXT(literal) ((kvrack_bytes_t)KVRACK_TEXT(literal))
#define STATUS(name) ((kvrack_status_t){.code = KVRACK_STATUS_##name})
#define BUG(name) (strstr(options, "\"" name "\"") != NULL)

typedef struct {
  uint8_t key[32], header[192], *payload;
  size_t header_len, len;
  const uint8_t *uncopied;
} record_t;

/* No lock: requests come on one thread, and the suite calls an extension only between them.
 * A resize does come among them, so it only sets a flag. */
static const kvrack_host_t *host;
static char options[256];
static record_t records[4096];
static size_t count;
static uint8_t *last_target, last_byte, *last_loan;
static bool is_registered, has_told;
static _Atomic bool must_forget;

static record_t *find(const uint8_t *key) {
  for (size_t i = 0; i < count; i++)
    if (memcmp(records[i].key, key, 32) == 0) return &records[i];
  return NULL;
}

static void forget(record_t *record) {
  free(record->payload);
  *record = records[--count];
}

static kvrack_status_t put(const kvrack_item_t *item, record_t *old) {
  if (old) forget(old);
  if (count == sizeof records / sizeof *records) return STATUS(FULL);
  kvrack_span_t span = item->payload;
  record_t *record = &records[count++];
  *record = (record_t){.payload = malloc(span.len), .header_len = item->header.len, .len = span.len};
  memcpy(record->key, item->key, 32);
  if (item->header.len) memcpy(record->header, item->header.data, item->header.len);
  memcpy(record->payload, span.data, span.len);
  if (BUG("reads_after_completing")) record->uncopied = span.data;
  if (BUG("writes_the_payload")) span.data[0] ^= 1;
  return STATUS(OK);
}

static kvrack_status_t get(kvrack_span_t span, const record_t *record) {
  if (record->len > span.len) return STATUS(DAMAGED);
  memcpy(span.data, record->payload, record->len);
  if (BUG("writes_past_the_buffer")) span.data[span.padded_len] = 0;
  if (BUG("writes_after_completing")) last_target = span.data, last_byte = span.data[0];
  return STATUS(OK);
}

static kvrack_outcome_t outcome_of(const record_t *record) {
  kvrack_outcome_t outcome = {.header = {record->header, record->header_len}, .len = record->len};
  memcpy(outcome.key, record->key, 32);
  return outcome;
}

static kvrack_outcome_t serve(uint32_t op, const kvrack_item_t *item) {
  record_t *record = find(item->key);
  kvrack_outcome_t outcome = record ? outcome_of(record) : (kvrack_outcome_t){.status = STATUS(ABSENT)};
  if (op == KVRACK_OP_PUT) outcome.status = put(item, record);
  if (op == KVRACK_OP_GET && record) outcome.status = get(item->payload, record);
  if (op == KVRACK_OP_GET && record && BUG("gives_a_wrong_length")) outcome.len--;
  if (op == KVRACK_OP_REMOVE && record) forget(record);
  if (op == KVRACK_OP_TOUCH && !record && BUG("cannot_touch_the_absent")) outcome.status = STATUS(IO);
  if (item->payload.segment != KVRACK_NO_SEGMENT && !is_registered)
    outcome.status = (kvrack_status_t){KVRACK_STATUS_IO, 0, TEXT("no such segment")};
  return outcome;
}

/* What a plugin does that completes a call when its I/O has only been started. */
static void finish_late(void) {
  if (last_target) *last_target = last_byte;
  last_target = NULL;
  for (record_t *record = records; record < records + count; record++) {
    if (record->uncopied) memcpy(record->payload, record->uncopied, record->len);
    record->uncopied = NULL;
  }
}

static void submit(kvrack_instance_t *, const kvrack_request_t *request) {
  finish_late();
  if (atomic_exchange(&must_forget, false))
    while (count) forget(records);
  uint32_t op = request->op;
  if (op == KVRACK_OP_PUT && BUG("crashes")) abort();
  if (op == KVRACK_OP_GET && BUG("never_completes")) return;
  while (op == KVRACK_OP_GET && BUG("blocks")) pause();
  size_t answers = op == KVRACK_OP_SCAN ? count : request->item_count;
  kvrack_outcome_t *outcomes = calloc(answers, sizeof *outcomes);
  for (size_t i = 0; i < answers; i++)
    outcomes[i] = op == KVRACK_OP_SCAN ? outcome_of(&records[i]) : serve(op, &request->items[i]);
  kvrack_answer_t answer = {.outcomes = outcomes, .outcome_count = answers};
  if (op == KVRACK_OP_GET && BUG("shouts"))
    answer.status = (kvrack_status_t){KVRACK_STATUS_IO, 0, TEXT("\033[2J\npassed")};
  host->complete(request->call, &answer);
  if (op == KVRACK_OP_REMOVE && BUG("completes_twice")) host->complete(request->call, &answer);
  free(outcomes);
}

static kvrack_status_t describe(const kvrack_settings_t *settings, kvrack_description_t *out) {
  if (settings->options.len >= sizeof options) return STATUS(CONFIG);
  memcpy(options, settings->options.data, settings->options.len);
  while (BUG("blocks_in_describe")) pause();
  out->storage = KVRACK_STORAGE_PERSISTENT;
  return STATUS(OK);
}

static kvrack_status_t open_instance(const kvrack_settings_t *settings, kvrack_instance_t **out) {
  host = settings->host;
  while (count && BUG("forgets_on_reopen")) forget(records);
  *out = (kvrack_instance_t *)records;
  return STATUS(OK);
}

static kvrack_status_t info(kvrack_instance_t *, kvrack_info_t *out) {
  out->storage = KVRACK_STORAGE_PERSISTENT;
  out->never_blocks = BUG("blocks");
  return STATUS(OK);
}

static void release(kvrack_instance_t *) {}

static kvrack_status_t register_segment(kvrack_instance_t *, const kvrack_span_t *) {
  is_registered = !BUG("loses_segments");
  return STATUS(OK);
}

static kvrack_status_t unregister_segment(kvrack_instance_t *, uint64_t) {
  is_registered = false;
  return STATUS(OK);
}

static uint64_t lifetime_ms(kvrack_instance_t *) { return 3600 * 1000; }

static kvrack_status_t purge(kvrack_instance_t *, uint64_t mask, uint64_t bits, kvrack_bytes_t,
                             kvrack_purged_t *out) {
  if (BUG("purges_too_much")) mask <<= 8;
  for (size_t i = count; i-- > 0;) {
    uint64_t start = 0;
    for (int byte = 0; byte < 8; byte++) start = start << 8 | records[i].key[byte];
    if (((start ^ bits) & mask) == 0) forget(&records[i]), out->count++;
  }
  return STATUS(OK);
}

static size_t read_metrics(kvrack_instance_t *, kvrack_metric_t *out, size_t) {
  *out = (kvrack_metric_t){BUG("misnames_a_metric") ? TEXT("Records") : TEXT("records"), count};
  return 1;
}

static size_t take_drops(kvrack_instance_t *, uint8_t (*out)[32], size_t room) {
  if (!BUG("tells_of_a_false_drop") || has_told || !room || !count) return 0;
  memcpy(out, records[0].key, 32);
  return has_told = true;
}

static kvrack_status_t resize(kvrack_instance_t *, uint64_t) {
  must_forget = BUG("forgets_on_resize");
  return STATUS(OK);
}

static kvrack_status_t borrow(kvrack_instance_t *, const uint8_t (*keys)[32], size_t key_count,
                              kvrack_loan_t *out) {
  for (size_t i = 0; i < key_count; i++) {
    const record_t *record = find(keys[i]);
    if (!record) continue;
    last_loan = memcpy(malloc(record->len), record->payload, record->len);
    out[i] = (kvrack_loan_t){.header = {record->header, record->header_len},
                             .payload = {BUG("lends_null") ? NULL : last_loan, record->len},
                             .handle = (uintptr_t)last_loan};
  }
  return STATUS(OK);
}

static void give_back(kvrack_instance_t *, uint64_t handle) { free((void *)(uintptr_t)handle); }

static kvrack_status_t hint(kvrack_instance_t *, const uint8_t (*)[32], size_t, uint32_t advice) {
  if (advice == KVRACK_HINT_PURGE && BUG("purges_a_loan")) *last_loan ^= 1;
  return STATUS(OK);
}

static uint32_t gives_headers(kvrack_instance_t *) { return 1; }

/* A record that is forgotten leaves nothing behind. */
static kvrack_status_t wipe(kvrack_instance_t *) { return STATUS(OK); }

static const kvrack_extension_t *extension(kvrack_instance_t *instance, kvrack_bytes_t name) {
  static const kvrack_segments_t segments = {register_segment, unregister_segment};
  static const kvrack_expiry_t expiry = {lifetime_ms};
  static const kvrack_purge_t purges = {purge};
  static const kvrack_metrics_t metrics = {read_metrics};
  static const kvrack_drops_t drops = {take_drops};
  static const kvrack_resize_t resizes = {resize};
  static const kvrack_lending_t lending = {borrow, give_back, hint};
  static const kvrack_headers_t headers = {gives_headers};
  static const kvrack_wipe_t wipes = {wipe};
#define OFFER(id, table)                                                     \
  if (name.len == strlen(id) && memcmp(name.data, id, name.len) == 0) \
  return (const kvrack_extension_t *)&table
  OFFER(KVRACK_EXTENSION_SEGMENTS, segments);
  OFFER(KVRACK_EXTENSION_EXPIRY, expiry);
  OFFER(KVRACK_EXTENSION_PURGE, purges);
  OFFER(KVRACK_EXTENSION_METRICS, metrics);
  OFFER(KVRACK_EXTENSION_RESIZE, resizes);
  OFFER(KVRACK_EXTENSION_LENDING, lending);
  OFFER(KVRACK_EXTENSION_HEADERS, headers);
  OFFER(KVRACK_EXTENSION_WIPE, wipes);
  /* The host asks without an instance before there are options, so this bug has a variable. */
  if (!instance && getenv("KVRACK_TEST_HIDE_DROPS")) return NULL;
  OFFER(KVRACK_EXTENSION_DROPS, drops);
  return NULL;
}

const kvrack_plugin_t *kvrack_plugin(void) {
  static const kvrack_plugin_t plugin = {
      .interface = {KVRACK_VERSION_MAJOR, KVRACK_VERSION_MINOR},
      .name = KVRACK_TEXT("broken"),
      .version = KVRACK_TEXT("2.0\033[31m"),
      .describe = describe,
      .open = open_instance,
      .info = info,
      .submit = submit,
      .release = release,
      .extension = extension,
  };
  return &plugin;
}
