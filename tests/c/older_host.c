// Stands in for a kvrack from before interface 1.2, which offers no table of its own. It prints what
// the `describe` of the plugin that it is linked with answers.
#include <kvrack.h>
#include <stdio.h>

static const kvrack_extension_t *extension(kvrack_bytes_t name) { return NULL; }

int main(void) {
  kvrack_host_t host = {{KVRACK_VERSION_MAJOR, KVRACK_VERSION_MINOR}, .extension = extension};
  kvrack_settings_t settings = {.host = &host, .options = KVRACK_TEXT("null")};
  kvrack_status_t status = kvrack_plugin()->describe(&settings, &(kvrack_description_t){0});
  const char *kind = status.code == KVRACK_STATUS_INCOMPATIBLE ? "incompatible" : "other";
  printf("%s: %.*s", kind, (int)status.message.len, status.message.data);
}
