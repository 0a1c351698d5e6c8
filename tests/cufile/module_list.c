// For LD_PRELOAD: whoever opens /proc/modules gets the file LIST in its place.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

FILE *fopen64(const char *path, const char *mode) {
  FILE *(*next)(const char *, const char *) = dlsym(RTLD_NEXT, "fopen64");
  return next(strcmp(path, "/proc/modules") ? path : LIST, mode);
}
