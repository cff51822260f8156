/* What the kernels share: vectors as wide as the CPU's registers, and the matrix product. */

#include <immintrin.h>
#include <math.h>
#include <omp.h>
#include <string.h>

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define DIVIDE_UP(a, b) (((a) + (b) - 1) / (b))
#define ROUND_UP(a, b) (DIVIDE_UP(a, b) * (b))
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

#ifdef __AVX512F__
#define LANES 16
#define LANE_NUMBERS ((ints){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15})
#else
#define LANES 8
#define LANE_NUMBERS ((ints){0, 1, 2, 3, 4, 5, 6, 7})
#endif

typedef float floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int ints __attribute__((vector_size(4 * LANES)));
typedef unsigned bits __attribute__((vector_size(4 * LANES)));

INLINE floats broadcast(float x) { return x - (floats){0}; }

/* `condition` is a comparison of vectors. */
INLINE floats where(ints condition, floats yes, floats no) {
    return (floats)((condition & (ints)yes) | (~condition & (ints)no));
}

/* Read a vector, of which only `count` floats need exist. The other lanes are zero. */
INLINE floats load(const float *x, long count) {
    if (__builtin_expect(count >= LANES, 1)) return *(const floats *)x;
#ifdef __AVX512F__
    return _mm512_maskz_loadu_ps((1 << MAX(count, 0)) - 1, x);
#else
    return _mm256_maskload_ps(x, (__m256i)(LANE_NUMBERS < (int)count));
#endif
}

/* Read logits, with lanes past their end that have no probability. */
INLINE floats load_logits(const float *logits, long count) {
    if (__builtin_expect(count >= LANES, 1)) return *(const floats *)logits;
    return where(LANE_NUMBERS < (int)count, load(logits, count), broadcast(-INFINITY));
}

/* Write a vector, or its first `count` lanes. */
INLINE void store(float *y, floats x, long count) {
    if (__builtin_expect(count >= LANES, 1)) {
        *(floats *)y = x;
        return;
    }
#ifdef __AVX512F__
    _mm512_mask_storeu_ps(y, (1 << MAX(count, 0)) - 1, x);
#else
    _mm256_maskstore_ps(y, (__m256i)(LANE_NUMBERS < (int)count), x);
#endif
}

INLINE floats larger(floats a, floats b) {
#ifdef __AVX512F__
    return _mm512_max_ps(a, b);
#else
    return _mm256_max_ps(a, b);
#endif
}

INLINE float sum_of_lanes(floats x) {
    UNROLLED for (int distance = LANES / 2; distance; distance /= 2)
        x += __builtin_shuffle(x, LANE_NUMBERS ^ distance);
    return x[0];
}

INLINE float dot(const float *a, const float *b, long width) {
    floats sums = {0};
    for (long k = 0; k < width; k += LANES) sums += load(a + k, width - k) * load(b + k, width - k);
    return sum_of_lanes(sums);
}

INLINE float largest_lane(floats x) {
    UNROLLED for (int distance = LANES / 2; distance; distance /= 2)
        x = larger(x, __builtin_shuffle(x, LANE_NUMBERS ^ distance));
    return x[0];
}

/* e^x for x up to 88, to a unit of the last place or two. It is zero below -80, so that no
   denormal number, which is slow to multiply, comes of it. NaN stays NaN. */
INLINE floats exponential(floats x) {
    const float rounder = 0x1.8p23f; /* Adding it leaves a whole number, in the lowest bits. */
    floats shifted = x * (float)M_LOG2E + rounder;
    floats twos = shifted - rounder;
    /* e^x = 2^twos * e^rest. ln 2 is split in two, so that the first product is exact. */
    floats rest = x - twos * 0.693359375f + twos * 2.12194440e-4f;
    floats series = rest * (1.f / 720) + 1.f / 120;
    series = series * rest + 1.f / 24;
    series = series * rest + 1.f / 6;
    series = series * rest + 0.5f;
    series = series * rest + 1;
    series = series * rest + 1;
    floats power_of_two = (floats)(((bits)shifted + 127) << 23);
    return where(x < -80, (floats){0}, series * power_of_two);
}

INLINE floats sigmoid(floats x) { return 1 / (1 + exponential(-larger(broadcast(-80), x))); }

/* Element [row, column] is at data[row * row_stride + column * column_stride]. */
typedef struct {
    float *data;
    long row_stride, column_stride;
} Matrix;

INLINE Matrix by_rows(const float *data, long row_stride) {
    return (Matrix){(float *)data, row_stride, 1};
}

INLINE Matrix transposed(Matrix x) { return (Matrix){x.data, x.column_stride, x.row_stride}; }

/* The part of x from [row, column] on. */
INLINE Matrix from(Matrix x, long row, long column) {
    x.data += row * x.row_stride + column * x.column_stride;
    return x;
}

/* A product's mode is a combination of these. */
enum { OVERWRITE = 0, ACCUMULATE = 1, BFLOAT16 = 2 };

/* These are in matmul.c, and run on the calling thread. */
void pack(float *packed, long width, Matrix x, long depth, long columns, int mode);
void multiply_packed(Matrix c, Matrix a, Matrix b, long rows, long depth, long columns, int mode);
void multiply(Matrix c, Matrix a, Matrix b, long rows, long depth, long columns, int mode);

/* This is in layers.c. */
void rms_norm_row(float *y, const float *x, const float *weight, long width, float eps);
