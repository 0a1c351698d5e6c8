// Makes a `.cu` file host C++. A grid's threads run one after another, so nothing here can wait.
#pragma once

#define __global__ __attribute__((visibility("default")))
#define __device__
#define __host__
#define __constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))

struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct alignas(16) ulonglong2 { unsigned long long x, y; };
struct dim3 { unsigned x, y, z; };

__attribute__((const)) dim3 kernel_place(int which);
#define threadIdx kernel_place(0)
#define blockIdx kernel_place(1)
#define blockDim kernel_place(2)
#define gridDim kernel_place(3)

template <class T> T min(T a, T b) { return b < a ? b : a; }
template <class T> T max(T a, T b) { return a < b ? b : a; }
template <class T> T __ldg(const T* at) { return *at; }
template <class T> T atomicXor(T* at, T value) { T old = *at; *at = old ^ value; return old; }
