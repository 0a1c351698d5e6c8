// A cuFile for tests. NVIDIA's needs far more of a CUDA driver than the stand-in has, and cannot be
// told to fail. This one is compiled against NVIDIA's header, and refuses what would leave the real
// one's direct path: a wrong context, a misaligned or overlong piece, an address inside a
// device's registration as a base.
#define _GNU_SOURCE
#include <cufile.h>
#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <stdint.h>
#include <string.h>
#include <unistd.h>

#define CUDA(name) ((__typeof__(&name))dlsym(dlopen("libcuda.so", RTLD_NOW), #name))
#define STATUS(code) ((CUfileError_t){code, CUDA_SUCCESS})

// A test reads and writes this. `stand_in.rs` has the same fields.
struct {
  _Atomic long open_error, file_error, memory_error, set_up_error, submit_error;
  _Atomic long bad_offset, bad_errno, most_per_call, direct_storage, failed_polls;
  _Atomic long files, registrations, batches, submissions, device_bytes, unregistered_bytes;
} knobs;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct registration { const char *base; size_t len; } registered[256];

// With the lock held. An unused one holds only NULL.
static struct registration *holding(const char *at) {
  for (struct registration *it = registered; it < registered + 256; it++)
    if (at == it->base || (at > it->base && at < it->base + it->len)) return it;
  return NULL;
}

// 0 for host memory, 1 for memory of the current context, and -1 for that of another.
static int on_device(const void *at) {
  CUcontext owner, current;
  unsigned type;
  if (CUDA(cuPointerGetAttribute)(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, (CUdeviceptr)at) ||
      type != CU_MEMORYTYPE_DEVICE)
    return 0;
  CUDA(cuPointerGetAttribute)(&owner, CU_POINTER_ATTRIBUTE_CONTEXT, (CUdeviceptr)at);
  CUDA(cuCtxGetCurrent)(&current);
  return owner == current ? 1 : -1;
}

CUfileError_t cuFileDriverOpen(void) { return STATUS(knobs.open_error); }

CUfileError_t cuFileDriverGetProperties(CUfileDrvProps_t *props) {
  *props = (CUfileDrvProps_t){.max_batch_io_size = 128};
  props->nvfs.max_direct_io_size = 16 << 10;
  props->nvfs.dstatusflags = knobs.direct_storage;
  return STATUS(0);
}

CUfileError_t cuFileHandleRegister(CUfileHandle_t *fh, CUfileDescr_t *descr) {
  if (knobs.file_error) return STATUS(knobs.file_error);
  *fh = (void *)(intptr_t)descr->handle.fd;
  knobs.files++;
  return STATUS(0);
}

void cuFileHandleDeregister(CUfileHandle_t fh) { knobs.files--; }

CUfileError_t cuFileBufRegister(const void *base, size_t len, int flags) {
  if (knobs.memory_error) return STATUS(knobs.memory_error);
  if (on_device(base) < 0) return STATUS(CU_FILE_CUDA_CONTEXT_MISMATCH);
  pthread_mutex_lock(&lock);
  int is_new = !holding(base);
  if (is_new) *holding(NULL) = (struct registration){base, len};
  knobs.registrations += is_new;
  pthread_mutex_unlock(&lock);
  return STATUS(is_new ? 0 : CU_FILE_MEMORY_ALREADY_REGISTERED);
}

CUfileError_t cuFileBufDeregister(const void *base) {
  if (on_device(base) < 0) return STATUS(CU_FILE_CUDA_CONTEXT_MISMATCH);
  pthread_mutex_lock(&lock);
  struct registration *found = holding(base);
  if (!found || found->base != base) abort();
  *found = (struct registration){0};
  knobs.registrations--;
  pthread_mutex_unlock(&lock);
  return STATUS(0);
}

static ssize_t move(int writes, CUfileHandle_t fh, char *base, size_t len, off_t at, off_t skip) {
  char *memory = base + skip;
  int fd = (intptr_t)fh, device = on_device(memory);
  if (device < 0) return -CU_FILE_CUDA_CONTEXT_MISMATCH;
  if (len > 16 << 20 || (len | at | (size_t)memory) % 4096) return -CU_FILE_INVALID_VALUE;
  pthread_mutex_lock(&lock);
  struct registration found = holding(memory) ? *holding(memory) : (struct registration){0};
  pthread_mutex_unlock(&lock);
  int needs_base = device && knobs.direct_storage;
  if (found.base && ((needs_base && found.base != base) || memory + len > found.base + found.len))
    return errno = CU_FILE_INVALID_MAPPING_RANGE, -1;
  if (knobs.bad_errno && at == knobs.bad_offset) return errno = knobs.bad_errno, -1;
  if (knobs.most_per_call && len > knobs.most_per_call) len = knobs.most_per_call;
  if (!found.base) knobs.unregistered_bytes += len;
  if (!device) return writes ? pwrite(fd, memory, len, at) : pread(fd, memory, len, at);

  char *bounce = aligned_alloc(4096, len);
  if (writes && CUDA(cuMemcpyDtoH_v2)(bounce, (CUdeviceptr)memory, len)) abort();
  ssize_t moved = writes ? pwrite(fd, bounce, len, at) : pread(fd, bounce, len, at);
  if (!writes && moved > 0 && CUDA(cuMemcpyHtoD_v2)((CUdeviceptr)memory, bounce, moved)) abort();
  // A copy from pageable memory may return before the device has the bytes.
  if (CUDA(cuStreamSynchronize)(NULL)) abort();
  free(bounce);
  knobs.device_bytes += len;
  return moved;
}

ssize_t cuFileRead(CUfileHandle_t fh, void *base, size_t len, off_t at, off_t skip) {
  return move(0, fh, base, len, at, skip);
}

ssize_t cuFileWrite(CUfileHandle_t fh, const void *base, size_t len, off_t at, off_t skip) {
  return move(1, fh, (char *)base, len, at, skip);
}

struct batch { unsigned room, left, is_astray; CUfileIOParams_t *pieces; };

CUfileError_t cuFileBatchIOSetUp(CUfileBatchHandle_t *id, unsigned room) {
  if (knobs.set_up_error) return STATUS(knobs.set_up_error);
  if (room > 128) return STATUS(CU_FILE_INVALID_VALUE);
  struct batch *batch = *id = malloc(sizeof *batch);
  *batch = (struct batch){.room = room};
  knobs.batches++;
  return STATUS(0);
}

// With DMA, a submission that is told to fail has started one piece, and never tells of its end.
CUfileError_t cuFileBatchIOSubmit(CUfileBatchHandle_t id, unsigned count, CUfileIOParams_t *pieces,
                                  unsigned flags) {
  struct batch *batch = id;
  if (batch->left || count > batch->room || pieces->mode != CUFILE_BATCH) abort();
  batch->left = knobs.submit_error ? 0 : count;
  batch->is_astray = knobs.submit_error && knobs.direct_storage;
  batch->pieces = pieces;
  knobs.submissions++;
  return STATUS(knobs.submit_error);
}

// Pieces run only now, a few for each call and the last first.
CUfileError_t cuFileBatchIOGetStatus(CUfileBatchHandle_t id, unsigned least, unsigned *count,
                                     CUfileIOEvents_t *events, struct timespec *timeout) {
  struct batch *batch = id;
  unsigned given = 0, code = 0;
  if (knobs.failed_polls > 0) {
    knobs.failed_polls--;
    *count = 0;
    code = CU_FILE_INTERNAL_ERROR;
  }
  while (given < *count && given < 3 && batch->left) {
    CUfileIOParams_t *it = &batch->pieces[--batch->left];
    // NVIDIA's ignores the offset into host memory.
    off_t skip = on_device(it->u.batch.devPtr_base) ? it->u.batch.devPtr_offset : 0;
    ssize_t moved = move(it->opcode == CUFILE_WRITE, it->fh, it->u.batch.devPtr_base,
                         it->u.batch.size, it->u.batch.file_offset, skip);
    if (moved < 0) code = CU_FILE_IO_ERROR;
    events[given++] =
        (CUfileIOEvents_t){it->cookie, moved < 0 ? CUFILE_FAILED : CUFILE_COMPLETE, moved};
  }
  *count = given;
  return STATUS(code);
}

void cuFileBatchIODestroy(CUfileBatchHandle_t id) {
  struct batch *batch = id;
  if (batch->left || batch->is_astray) abort();
  knobs.batches--;
  free(id);
}
