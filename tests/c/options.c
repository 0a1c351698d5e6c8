// A listener for tests that reads an option of each type. It never opens: it fails with the values
// that it has read. Its option `slip` makes it misuse the host's table.
#include <inttypes.h>
#include <kvrack.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>

static const kvrack_options_t *options_of(const kvrack_settings_t *settings) {
  const kvrack_options_t *options;
  kvrack_find_options(settings, &options);
  return options;
}

static void print_text(FILE *out, const char *text) { fprintf(out, " %s", text ? text : "null"); }

static void print_list(FILE *out, const char *const *list) {
  fputs(" [", out);
  while (*list) fprintf(out, "%s;", *list++);
  fputs("]", out);
}

typedef char line[4096];

static kvrack_status_t read_all(const kvrack_settings_t *settings, line values) {
  static const char *const modes[] = {"slow", "quick", NULL};
  const kvrack_options_t *options = options_of(settings);
  FILE *out = fmemopen(values, sizeof(line), "w");
  fprintf(out, "%" PRIu32, options->boolean(settings, "fast", 1));
  fprintf(out, " %" PRIu64, options->integer(settings, "lanes", 4, 1, 64));
  fprintf(out, " %g", options->number(settings, "share", 0.5, 0, 1));
  fprintf(out, " %" PRIu64, options->size(settings, "block", 4096));
  fprintf(out, " %" PRId64, (int64_t)options->size(settings, "limit", UINT64_MAX));
  fprintf(out, " %" PRIu64, options->duration_ns(settings, "wait", 2000000000));
  fprintf(out, " %zu", options->choice(settings, "mode", modes));
  print_text(out, options->text(settings, "label"));
  print_text(out, options->path(settings, "path"));
  print_list(out, options->paths(settings, "spares"));
  print_list(out, options->urls(settings, "url"));
  print_text(out, options->secret(settings, "token"));
  print_text(out, options->json(settings, "nested"));
  fclose(out);
  options->text(settings, "slip");
  return options->finish(settings);
}

static void *finish_elsewhere(void *settings) {
  static kvrack_status_t status;
  status = options_of(settings)->finish(settings);
  return &status;
}

static kvrack_status_t describe(const kvrack_settings_t *settings, kvrack_bytes_t *out) {
  const kvrack_options_t *options = options_of(settings);
  const char *slip = options->text(settings, "slip");
  line values;
  if (!slip) return read_all(settings, values);
  if (!strcmp(slip, "null key")) options->text(settings, NULL);
  if (!strcmp(slip, "no choices")) options->choice(settings, "mode", NULL);
  if (!strcmp(slip, "own JSON")) *out = (kvrack_bytes_t)KVRACK_TEXT("{\"own\": 1}");
  if (!strcmp(slip, "copy")) {
    kvrack_settings_t copy = *settings;
    return read_all(&copy, values);
  }
  if (!strcmp(slip, "thread")) {
    pthread_t thread;
    void *status;
    pthread_create(&thread, NULL, finish_elsewhere, (void *)settings);
    pthread_join(thread, &status);
    return *(kvrack_status_t *)status;
  }
  return (kvrack_status_t){0};  // Without a call of `finish`.
}

static kvrack_status_t start(const kvrack_settings_t *settings, kvrack_instance_t **out) {
  // This reads every key a first time.
  kvrack_status_t status = describe(settings, &(kvrack_bytes_t){0});
  if (status.code != KVRACK_STATUS_OK) return status;
  line values;
  read_all(settings, values);
  return options_of(settings)->error(settings, "read", values);
}

static void on_event(kvrack_instance_t *none, const kvrack_event_t *event) {}
static void on_lost(kvrack_instance_t *none, uint64_t count) {}
static void release(kvrack_instance_t *none) {}

static const kvrack_extension_t *extension(kvrack_instance_t *none, kvrack_bytes_t name) {
  static const kvrack_listener_t table = {describe, start, on_event, on_lost, release};
  const kvrack_bytes_t own = KVRACK_TEXT(KVRACK_EXTENSION_LISTENER);
  return name.len == own.len && !memcmp(name.data, own.data, own.len) ? (const void *)&table : NULL;
}

const kvrack_plugin_t *kvrack_plugin(void) {
  static const kvrack_plugin_t table = {
      {KVRACK_VERSION_MAJOR, KVRACK_VERSION_MINOR}, KVRACK_TEXT("reader"), .extension = extension};
  return &table;
}
