/* One decoding step of the default block, or the pass over a few prompts, in float32 on a CPU.
   decode_kernel.py builds and calls it.

   It reads the model's own weights, in torch's layout. All threads run `decode_step`, and share
   out each of its loops. Every inner width is a multiple of LANES. */

#include <string.h>

#define LANES 8
#define TILE_ROWS 3    /* 3 x 4 sums and their operands fill AVX2's 16 registers */
#define BLOCK_ROWS 48  /* inputs that stay in the L2 cache while the weights pass by */
#define LINE 16        /* floats in a cache line */
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define INLINE static inline __attribute__((always_inline))

typedef float vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef float quad __attribute__((vector_size(16), aligned(4), may_alias));
typedef int lanes __attribute__((vector_size(4 * LANES)));
typedef const float *weight;

__attribute__((simd("notinbranch"))) float expf(float); /* glibc has a vectorized one */

typedef struct {
    long threads, layers, dim, intermediate_size, heads, vocab_size, rows, width, slots, filled;
} Sizes;

typedef struct {
    weight attention_norm, query, key, value, output, feed_forward_norm, gate, up, down;
} Block;

/* Return the sum of each of four vectors' lanes. */
INLINE quad totals(const vector v[4]) {
    const lanes even = {0, 8, 1, 9, 4, 12, 5, 13}, low = {0, 1, 8, 9, 4, 5, 12, 13};
    vector a = __builtin_shuffle(v[0], v[1], even) + __builtin_shuffle(v[0], v[1], even + 2);
    vector b = __builtin_shuffle(v[2], v[3], even) + __builtin_shuffle(v[2], v[3], even + 2);
    vector c = __builtin_shuffle(a, b, low) + __builtin_shuffle(a, b, low + 2);
    return (quad){c[0], c[1], c[2], c[3]} + (quad){c[4], c[5], c[6], c[7]};
}

/* Dot `rows` rows of x with the four vectors w. Inlined with constant `rows`, it is unrolled. */
INLINE void tile(float *y, const float *x, const weight w[4], int rows, long in, long out, int add) {
    vector sums[TILE_ROWS][4] = {0};
    for (long k = 0; k < in; k += LANES)
        for (int j = 0; j < 4; j++) {
            vector part = *(const vector *)(w[j] + k);
            __asm__("" : "+x"(part)); /* load it once, and not for each row */
            for (int i = 0; i < rows; i++) sums[i][j] += *(const vector *)(x + i * in + k) * part;
        }
    for (int i = 0; i < rows; i++) {
        quad *target = (quad *)(y + i * out), result = totals(sums[i]);
        if (add) result += *target;
        *target = result;
    }
}

/* y [rows, out] = x [rows, in] w [out, in]^T, or with `add` +=. The caller sets the barrier. */
static void linear(float *y, const float *x, weight w, long rows, long in, long out, int add) {
    for (long first = 0; first < rows; first += BLOCK_ROWS)
#pragma omp for schedule(static) nowait
        for (long line = 0; line < out; line += LINE) {
            weight next = w + MIN(line + LINE, out) * in, end = w + MIN(line + 2 * LINE, out) * in;
            for (long i = first; i < MIN(first + BLOCK_ROWS, rows); i += TILE_ROWS)
                for (long start = line; start < MIN(line + LINE, out); start += 4) {
                    /* Fetch the next weights bit by bit, while these are multiplied. */
                    for (long k = 0; k < in && next < end; k += LANES, next += LINE)
                        __builtin_prefetch(next, 0, 2);
                    long j = MIN(start, out - 4); /* a vocabulary's last tiles may overlap */
                    weight own = w + j * in, four[] = {own, own + in, own + 2 * in, own + 3 * in};
                    float *target = y + i * out + j;
                    if (rows - i >= 3) tile(target, x + i * in, four, 3, in, out, add);
                    else if (rows - i == 2) tile(target, x + i * in, four, 2, in, out, add);
                    else tile(target, x + i * in, four, 1, in, out, add);
                }
        }
}

static void rms_norm(float *y, const float *x, weight scales, long rows, long dim, float eps) {
#pragma omp barrier
#pragma omp for
    for (long i = 0; i < rows * dim; i += dim) {
        float squares = 0;
#pragma omp simd reduction(+ : squares)
        for (long k = 0; k < dim; k++) squares += x[i + k] * x[i + k];
        float factor = 1 / __builtin_sqrtf(squares / dim + eps);
        for (long k = 0; k < dim; k++) y[i + k] = x[i + k] * factor * scales[k];
    }
}

/* Write each token's cosines and sines, as [rows, half, 2]. */
static void rotary_phases(float *y, const long *positions, weight inv_freq, long rows, long half) {
#pragma omp for nowait
    for (long n = 0; n < rows * half; n++) {
        float angle = positions[n / half] * inv_freq[n % half];
        y[2 * n] = __builtin_cosf(angle), y[2 * n + 1] = __builtin_sinf(angle);
    }
}

/* Apply RoPE to one head, and interleave its halves as `Attention.projection` does. */
static void rotate(float *restrict y, const float *x, const float *freqs_cis, long half) {
    for (long k = 0; k < half; k++) {
        float cosine = freqs_cis[2 * k], sine = freqs_cis[2 * k + 1];
        y[2 * k] = x[k] * cosine - x[half + k] * sine;
        y[2 * k + 1] = x[half + k] * cosine + x[k] * sine;
    }
}

/* Attend with one query to the slots where `mask` is zero. */
static void attend(float *restrict y, const float *query, const float *keys, const float *values,
                   const float *mask, long filled, long head_dim) {
    int seen[filled + 3], count = 0;
    float scores[filled + 3], top = -__builtin_inff(), sum = 0, scale = 1 / __builtin_sqrtf(head_dim);
    for (int slot = 0; slot < filled; slot++) seen[count] = slot, count += mask[slot] == 0;
    for (int n = 0; n < count; n += 4) {
        weight four[4];
        for (int j = 0; j < 4; j++) four[j] = keys + seen[MIN(n + j, count - 1)] * head_dim;
        tile(scores + n, query, four, 1, head_dim, 0, 0);
    }
    for (int n = 0; n < count; n++) top = scores[n] > top ? scores[n] : top;
#pragma omp simd reduction(+ : sum)
    for (int n = 0; n < count; n++) sum += scores[n] = expf((scores[n] - top) * scale);
    for (long k = 0; k < head_dim; k += LANES) {
        vector mean = {0};
        for (int n = 0; n < count; n++)
            mean += scores[n] * *(const vector *)(values + seen[n] * head_dim + k);
        *(vector *)(y + k) = mean / sum;
    }
}

/* Store the new keys and values in `cache` [2, rows, heads, slots, head_dim], and attend. */
static void attention(const Sizes *s, float *y, const float *q, const float *k, const float *v,
                      float *cache, const float *freqs_cis, const float *mask) {
    long head_dim = s->dim / s->heads, per_head = s->slots * head_dim;
#pragma omp barrier
#pragma omp for
    for (long n = 0; n < s->rows * s->heads; n++) {
        long first = n / s->heads * s->width, own = n % s->heads * head_dim;
        float *keys = cache + n * per_head, *values = keys + s->rows * s->heads * per_head;
        float query[head_dim];
        for (long i = first; i < first + s->width; i++) {
            long slot = (s->filled - s->width + i - first) * head_dim;
            rotate(keys + slot, k + i * s->dim + own, freqs_cis + i * head_dim, head_dim / 2);
            memcpy(values + slot, v + i * s->dim + own, head_dim * sizeof(float));
        }
        for (long i = first; i < first + s->width; i++) {
            rotate(query, q + i * s->dim + own, freqs_cis + i * head_dim, head_dim / 2);
            attend(y + i * s->dim + own, query, keys, values, mask + i * s->filled, s->filled, head_dim);
        }
    }
}

static void swiglu(float *restrict gate, const float *up, long rows, long dim) {
#pragma omp barrier
#pragma omp for
    for (long i = 0; i < rows * dim; i += dim)
#pragma omp simd
        for (long k = i; k < i + dim; k++) gate[k] *= up[k] / (1 + expf(-gate[k]));
}

/* Turn the embeddings x [rows * width, dim] into logits: of all tokens or, given the rows' `lengths`,
   of each row's last. `scratch` is [5, rows * width, any dim]. */
void decode_step(const Sizes *s, const Block *blocks, float *const *caches, weight norm, weight head,
                 weight inv_freq, float *x, const long *positions, const float *mask, float *scratch,
                 float *logits, const long *lengths, float eps) {
    long n = s->rows * s->width, dim = s->dim, gated = s->intermediate_size;
    long part = n * (dim > gated ? dim : gated);
    float *h = scratch, *a = h + part, *b = a + part, *c = b + part, *freqs_cis = c + part;
#pragma omp parallel num_threads(s->threads)
    {
        rotary_phases(freqs_cis, positions, inv_freq, n, dim / s->heads / 2);
        for (long layer = 0; layer < s->layers; layer++) {
            const Block *block = blocks + layer;
            rms_norm(h, x, block->attention_norm, n, dim, eps);
            linear(a, h, block->query, n, dim, dim, 0);
            linear(b, h, block->key, n, dim, dim, 0);
            linear(c, h, block->value, n, dim, dim, 0);
            attention(s, h, a, b, c, caches[layer], freqs_cis, mask);
            linear(x, h, block->output, n, dim, dim, 1);
            rms_norm(h, x, block->feed_forward_norm, n, dim, eps);
            linear(a, h, block->gate, n, dim, gated, 0);
            linear(b, h, block->up, n, dim, gated, 0);
            swiglu(a, b, n, gated);
            linear(x, a, block->down, n, gated, dim, 1);
        }
        if (lengths) {
#pragma omp barrier
#pragma omp for nowait
            for (long i = 0; i < s->rows; i++)
                memcpy(b + i * dim, x + (i * s->width + lengths[i] - 1) * dim, dim * sizeof(float));
        }
        rms_norm(h, lengths ? b : x, norm, lengths ? s->rows : n, dim, eps);
        linear(logits, h, head, lengths ? s->rows : n, dim, s->vocab_size, 0);
    }
}
