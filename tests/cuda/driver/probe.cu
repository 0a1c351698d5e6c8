// A kernel for the stand-in's own tests.
extern "C" __global__ void probe(uint4* to, const uint4* from, unsigned count) {
  unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) to[i] = from[i];
}
