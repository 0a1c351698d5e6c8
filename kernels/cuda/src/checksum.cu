// CRC-64/NVME in blocks. A CRC is linear, so each thread sums one block as if all the other bytes
// were zero, and the XOR of their results is the sum of the whole.
//
// Polynomials are reflected: the top bit is x^0.

typedef unsigned long long crc;

static __device__ __forceinline__ crc crc_multiply(crc a, crc b) {
    crc product = 0;
#pragma unroll 1
    for (; a != 0; a <<= 1) {
        if (a >> 63) product ^= b;
        b = (b >> 1) ^ ((b & 1) ? 0x9a6c9329ac4bc9b5ull : 0);
    }
    return product;
}

static __device__ __forceinline__ crc crc_byte(crc sum, unsigned char byte, const crc* slices) {
    return slices[(sum ^ byte) & 255] ^ (sum >> 8);
}

// slices[256 * k + b] is the sum of the byte b and k zeros after it, for k below 8.
// powers[k] is x^(8 * 2^k), which appends 2^k zeros. `sums` gets a result for every thread.
extern "C" __global__ void __launch_bounds__(1024, 1) kvrack_checksum(
    const unsigned char* bytes, unsigned long long len, unsigned long long block,
    const crc* slices, const crc* powers, crc* sums) {
    const unsigned int thread = blockIdx.x * blockDim.x + threadIdx.x;
    const unsigned long long start = thread * block < len ? thread * block : len;
    const unsigned long long end = start + block < len ? start + block : len;
    const unsigned char *at = bytes + start, *stop = bytes + end;

    crc sum = thread == 0 ? ~0ull : 0;
#pragma unroll 1
    for (; at < stop && reinterpret_cast<unsigned long long>(at) % 8 != 0; at++) sum = crc_byte(sum, *at, slices);
#pragma unroll 1
    for (; stop - at >= 8; at += 8) {
        const crc word = sum ^ *reinterpret_cast<const crc*>(at);
        sum = 0;
#pragma unroll
        for (int k = 0; k < 8; k++) sum ^= slices[256 * (7 - k) + ((word >> (8 * k)) & 255)];
    }
#pragma unroll 1
    for (; at < stop; at++) sum = crc_byte(sum, *at, slices);

    for (unsigned long long zeros = len - end; zeros != 0; zeros >>= 1, powers++) {
        if (zeros & 1) sum = crc_multiply(*powers, sum);
    }
    sums[thread] = sum;
}
