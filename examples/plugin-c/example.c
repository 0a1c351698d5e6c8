// A kvrack backend that keeps records in a hash table. kvrack evicts, checks and times out, so a
// backend only stores.
#include <kvrack.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define STATUS(code, text) ((kvrack_status_t){KVRACK_STATUS_##code, 0, KVRACK_TEXT(text)})
#define OK STATUS(OK, "")
#define NO_MEMORY STATUS(FULL, "out of memory; lower the tier's capacity")

enum { BUCKETS_PER_PAGE = 1 << 10 };

typedef struct {
  size_t buckets, max_payload;
} config;

typedef struct record {
  struct record *next;
  uint8_t key[32], header[KVRACK_MAX_HEADER_LEN];
  size_t header_len, len;
  uint8_t payload[];
} record;

struct kvrack_instance_t {
  const kvrack_host_t *host;
  config config;
  atomic_size_t records, segments;  // Atomic, since reading the metrics must not block.
  pthread_mutex_t lock;             // Guards the buckets.
  record *buckets[];
};

// ---- Records ----

// The link that points at the key's record, or the null one that ends its bucket.
static record **find(kvrack_instance_t *self, const uint8_t *key) {
  size_t hash = key[29] << 16 | key[30] << 8 | key[31];
  record **link = &self->buckets[hash % self->config.buckets];
  while (*link && memcmp((*link)->key, key, 32) != 0) link = &(*link)->next;
  return link;
}

static void discard(kvrack_instance_t *self, record **link) {
  record *old = *link;
  *link = old->next;
  free(old);
  self->records--;
}

static kvrack_status_t put(kvrack_instance_t *self, record **link, const kvrack_item_t *item) {
  record *it = malloc(sizeof *it + item->payload.len);
  if (!it) return NO_MEMORY;
  if (*link) discard(self, link);
  *it = (record){.next = *link, .header_len = item->header.len, .len = item->payload.len};
  memcpy(it->key, item->key, sizeof it->key);
  if (it->header_len) memcpy(it->header, item->header.data, it->header_len);
  memcpy(it->payload, item->payload.data, it->len);
  *link = it;
  self->records++;
  return OK;
}

static kvrack_outcome_t listing(const record *it) {
  kvrack_outcome_t outcome = {.header = {it->header, it->header_len}, .len = it->len};
  memcpy(outcome.key, it->key, sizeof it->key);
  return outcome;
}

static kvrack_status_t serve(kvrack_instance_t *self, uint32_t op, const kvrack_item_t *item,
                             kvrack_outcome_t *outcome) {
  record **link = find(self, item->key), *it = *link;
  if (op == KVRACK_OP_PUT) return put(self, link, item);
  if (!it) return STATUS(ABSENT, "");
  if (op == KVRACK_OP_REMOVE) {
    discard(self, link);
    return OK;
  }
  if (op == KVRACK_OP_GET) {
    if (it->len > item->payload.len) return STATUS(DAMAGED, "the record is longer than its buffer");
    memcpy(item->payload.data, it->payload, it->len);
  }
  *outcome = listing(it);
  return OK;
}

// ---- Calls. Each is completed exactly once, and the host copies the answer before it returns ----

static void finish(kvrack_instance_t *self, uint64_t call, kvrack_status_t status) {
  self->host->complete(call, &(kvrack_answer_t){.status = status});
}

static void batch(kvrack_instance_t *self, const kvrack_request_t *request) {
  size_t count = request->item_count;
  kvrack_outcome_t *outcomes = calloc(count, sizeof *outcomes);
  if (count && !outcomes) {
    finish(self, request->call, NO_MEMORY);
    return;
  }
  for (size_t i = 0; i < count; i++) {
    kvrack_status_t status = serve(self, request->op, &request->items[i], &outcomes[i]);
    outcomes[i].status = status;
  }
  kvrack_answer_t answer = {.outcomes = outcomes, .outcome_count = count};
  self->host->complete(request->call, &answer);
  free(outcomes);
}

// A page is a run of whole buckets, so a record is listed once, whatever changes between pages.
static void scan(kvrack_instance_t *self, const kvrack_request_t *request) {
  size_t first = 0;
  if (request->cursor.len == sizeof first) memcpy(&first, request->cursor.data, sizeof first);
  size_t next = first + BUCKETS_PER_PAGE;
  size_t room = self->records, count = 0;
  kvrack_outcome_t *outcomes = calloc(room, sizeof *outcomes);
  if (room && !outcomes) {
    finish(self, request->call, NO_MEMORY);
    return;
  }
  for (size_t i = first; i < next && i < self->config.buckets; i++)
    for (const record *it = self->buckets[i]; it; it = it->next) outcomes[count++] = listing(it);
  kvrack_answer_t answer = {.outcomes = outcomes, .outcome_count = count};
  answer.more = next < self->config.buckets;
  answer.cursor = (kvrack_bytes_t){(const uint8_t *)&next, sizeof next};
  self->host->complete(request->call, &answer);
  free(outcomes);
}

static void submit(kvrack_instance_t *self, const kvrack_request_t *request) {
  // Held until the call is completed, since the answer points into the records.
  pthread_mutex_lock(&self->lock);
  switch (request->op) {
    case KVRACK_OP_PUT:
    case KVRACK_OP_GET:
    case KVRACK_OP_CONTAINS:
    case KVRACK_OP_REMOVE: batch(self, request); break;
    case KVRACK_OP_SCAN: scan(self, request); break;
    case KVRACK_OP_FLUSH:
    case KVRACK_OP_CLOSE: finish(self, request->call, OK); break;
    default: finish(self, request->call, STATUS(UNSUPPORTED, "unknown operation"));
  }
  pthread_mutex_unlock(&self->lock);
}

// ---- An instance's life ----

// The host parses each value, refuses unknown keys, and shows the values in `kvrack check`.
static kvrack_status_t read_config(const kvrack_settings_t *settings, config *out) {
  const kvrack_options_t *options;
  kvrack_status_t status = kvrack_find_options(settings, &options);
  if (status.code != KVRACK_STATUS_OK) return status;
  out->buckets = options->integer(settings, "buckets", 1 << 16, 1, 1 << 24);
  out->max_payload = options->size(settings, "max_payload", 1 << 30);
  if (out->max_payload == 0) return options->error(settings, "max_payload", "must be more than 0");
  return options->finish(settings);
}

static kvrack_status_t describe(const kvrack_settings_t *settings, kvrack_description_t *out) {
  out->storage = KVRACK_STORAGE_MEMORY;
  return read_config(settings, &(config){0});
}

static kvrack_status_t open_instance(const kvrack_settings_t *settings, kvrack_instance_t **out) {
  config config;
  kvrack_status_t status = read_config(settings, &config);
  if (status.code != KVRACK_STATUS_OK) return status;
  kvrack_instance_t *self = calloc(1, sizeof *self + config.buckets * sizeof(record *));
  if (!self) return NO_MEMORY;
  self->host = settings->host;
  self->config = config;
  pthread_mutex_init(&self->lock, NULL);
  *out = self;
  return OK;
}

static kvrack_status_t info(kvrack_instance_t *self, kvrack_info_t *out) {
  out->max_payload = self->config.max_payload;
  // With these the host keeps all that is allocated here within the tier's capacity.
  out->fixed = sizeof *self + self->config.buckets * sizeof(record *);
  out->per_record = sizeof(record);
  return OK;
}

static void release(kvrack_instance_t *self) {
  for (size_t i = 0; i < self->config.buckets; i++)
    while (self->buckets[i]) discard(self, &self->buckets[i]);
  pthread_mutex_destroy(&self->lock);
  free(self);
}

// ---- Extensions ----

static int equals(kvrack_bytes_t bytes, const char *text) {
  return bytes.len == strlen(text) && memcmp(bytes.data, text, bytes.len) == 0;
}

// A backend that uses RDMA would call ibv_reg_mr on `whole` here, and keep the result under
// `whole->segment`, which each later span names.
static kvrack_status_t register_segment(kvrack_instance_t *self, const kvrack_span_t *whole) {
  char line[64];
  size_t len = (size_t)snprintf(line, sizeof line, "registered %zu bytes", whole->len);
  self->host->log(KVRACK_LOG_DEBUG, (kvrack_bytes_t)KVRACK_TEXT("example"),
                  (kvrack_bytes_t){(const uint8_t *)line, len});
  self->segments++;
  return OK;
}

static kvrack_status_t unregister_segment(kvrack_instance_t *self, uint64_t segment) {
  (void)segment;
  self->segments--;
  return OK;
}

static size_t read_metrics(kvrack_instance_t *self, kvrack_metric_t *out, size_t room) {
  if (room < 2) return 0;
  out[0] = (kvrack_metric_t){KVRACK_TEXT("records"), (double)self->records};
  out[1] = (kvrack_metric_t){KVRACK_TEXT("registered_segments"), (double)self->segments};
  return 2;
}

static const kvrack_extension_t *extension(kvrack_instance_t *self, kvrack_bytes_t name) {
  static const kvrack_segments_t segments = {register_segment, unregister_segment};
  static const kvrack_metrics_t metrics = {read_metrics};
  (void)self;
  if (equals(name, KVRACK_EXTENSION_SEGMENTS)) return (const kvrack_extension_t *)&segments;
  if (equals(name, KVRACK_EXTENSION_METRICS)) return (const kvrack_extension_t *)&metrics;
  return NULL;
}

const kvrack_plugin_t *kvrack_plugin(void) {
  static const kvrack_plugin_t table = {
      .interface = {KVRACK_VERSION_MAJOR, KVRACK_VERSION_MINOR},
      .name = KVRACK_TEXT("example"),
      .version = KVRACK_TEXT("1.0.0"),
      .describe = describe,
      .open = open_instance,
      .info = info,
      .submit = submit,
      .release = release,
      .extension = extension,
  };
  return &table;
}
