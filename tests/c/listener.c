// A listener for tests, built from the kept header. It writes a line for each event to the file
// `events` beside the config.
#include <kvrack.h>
#include <stdio.h>
#include <string.h>

static const kvrack_status_t ok;

static kvrack_status_t describe(const kvrack_settings_t *settings, kvrack_bytes_t *out) {
  return ok;
}

static kvrack_status_t start(const kvrack_settings_t *settings, kvrack_instance_t **out) {
  char path[4096];
  snprintf(path, sizeof path, "%.*s/events", (int)settings->base_dir.len, settings->base_dir.data);
  *out = (kvrack_instance_t *)fopen(path, "w");
  return *out ? ok : (kvrack_status_t){KVRACK_STATUS_CONFIG, 0, KVRACK_TEXT("cannot write events")};
}

static void on_event(kvrack_instance_t *file, const kvrack_event_t *event) {
  const char *change = event->change == KVRACK_CHANGE_STORED    ? "stored"
                       : event->change == KVRACK_CHANGE_HIT     ? "hit"
                       : event->change != KVRACK_CHANGE_REMOVED ? "unknown"
                       : event->reason == KVRACK_REASON_CLEARED ? "cleared"
                                                                : "removed";
  fprintf((FILE *)file, "%s %.*s %zu ", change, (int)event->tier.len, event->tier.data, event->len);
  for (size_t i = 0; i < sizeof event->key; i++) fprintf((FILE *)file, "%02x", event->key[i]);
  fputc('\n', (FILE *)file);
}

static void on_lost(kvrack_instance_t *file, uint64_t count) { fputs("lost\n", (FILE *)file); }

static void release(kvrack_instance_t *file) {
  fputs("released\n", (FILE *)file);
  fclose((FILE *)file);
}

static const kvrack_extension_t *extension(kvrack_instance_t *none, kvrack_bytes_t name) {
  static const kvrack_listener_t table = {describe, start, on_event, on_lost, release};
  const kvrack_bytes_t own = KVRACK_TEXT(KVRACK_EXTENSION_LISTENER);
  return name.len == own.len && !memcmp(name.data, own.data, own.len) ? (const void *)&table : NULL;
}

const kvrack_plugin_t *kvrack_plugin(void) {
  static const kvrack_plugin_t table = {
      .interface = {KVRACK_VERSION_MAJOR, KVRACK_VERSION_MINOR},
      .name = KVRACK_TEXT("scribe"),
      .version = KVRACK_TEXT("0"),
      .extension = extension,
  };
  return &table;
}
