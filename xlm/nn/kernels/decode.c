/* One decoding step of the default block, or the pass over a few prompts, in float32 on a CPU.
   decode_kernel.py calls it. Begin with `decode_step`, at the end.

   It reads the model's own weights, in torch's layout. All threads run `decode_step`, and share
   out each of its loops. Every inner width is a multiple of DOT_LANES. */

#include "vectors.h"

#define DOT_LANES 8    /* floats in an AVX2 register */
#define TILE_ROWS 3    /* 3 x 4 sums and their operands fill AVX2's 16 registers */
#define TILE_COLUMNS 4
#define BLOCK_ROWS 48  /* inputs that stay in the L2 cache while the weights pass by */
#define CACHE_LINE 16  /* floats; no two threads write to the same line */
#define MANY_ROWS 12   /* from here on, it pays to copy the weights for matmul.c's faster tiles */

typedef float float8 __attribute__((vector_size(4 * DOT_LANES), aligned(4), may_alias));
typedef float float4 __attribute__((vector_size(16), aligned(4), may_alias));
typedef int int8 __attribute__((vector_size(4 * DOT_LANES)));

typedef struct {
    long layers, dim, intermediate_size, heads, vocab_size;
    long rows;   /* prompts */
    long stored_rows; /* in the KV cache, with those of finished prompts */
    long width;  /* new tokens in a row: its hypotheses, or the padded prompt's length */
    long slots;  /* in a row of the KV cache */
    long filled; /* slots in use, with the new tokens' */
} Sizes;

typedef struct {
    const float *attention_norm, *query, *key, *value, *output;
    const float *feed_forward_norm, *gate, *up, *down;
} Block;

/* Return the sum of each of four vectors' lanes. */
INLINE float4 sum_lanes(const float8 v[TILE_COLUMNS]) {
    const int8 singles = {0, 8, 1, 9, 4, 12, 5, 13};
    const int8 pairs = {0, 1, 8, 9, 4, 5, 12, 13};
    /* Each round halves the number of partial sums, and packs two vectors into one. */
    float8 first = __builtin_shuffle(v[0], v[1], singles) + __builtin_shuffle(v[0], v[1], singles + 2);
    float8 second = __builtin_shuffle(v[2], v[3], singles) + __builtin_shuffle(v[2], v[3], singles + 2);
    float8 all = __builtin_shuffle(first, second, pairs) + __builtin_shuffle(first, second, pairs + 2);
    return (float4){all[0], all[1], all[2], all[3]} + (float4){all[4], all[5], all[6], all[7]};
}

/* Dot `rows` rows of x with four weight vectors. Inlined with constant `rows`, it is unrolled. */
INLINE void multiply_tile(float *y, const float *x, const float *const weights[TILE_COLUMNS],
                          int rows, long inputs, long outputs, int mode) {
    float8 sums[TILE_ROWS][TILE_COLUMNS] = {0};
    for (long k = 0; k < inputs; k += DOT_LANES) {
        for (int column = 0; column < TILE_COLUMNS; column++) {
            float8 weight = *(const float8 *)(weights[column] + k);
            __asm__("" : "+x"(weight)); /* Load it once, and not for each row. */
            for (int row = 0; row < rows; row++)
                sums[row][column] += *(const float8 *)(x + row * inputs + k) * weight;
        }
    }
    for (int row = 0; row < rows; row++) {
        float4 *target = (float4 *)(y + row * outputs);
        float4 result = sum_lanes(sums[row]);
        if (mode == ACCUMULATE) result += *target;
        *target = result;
    }
}

/* y [rows, outputs] = x [rows, inputs] weight [outputs, inputs]^T. It does not wait for the other
   threads: whatever reads y begins with a barrier. */
static void linear(float *y, const float *x, const float *weight, long rows, long inputs,
                   long outputs, int mode) {
    if (rows >= MANY_ROWS) {
        long share = ROUND_UP(DIVIDE_UP(outputs, omp_get_num_threads()), CACHE_LINE);
        long first = share * omp_get_thread_num();
        Matrix weights = transposed(by_rows(weight + first * inputs, inputs));
        multiply(by_rows(y + first, outputs), by_rows(x, inputs), weights, rows, inputs,
                 MIN(share, outputs - first), mode);
        return;
    }
    for (long first_row = 0; first_row < rows; first_row += BLOCK_ROWS) {
#pragma omp for schedule(static) nowait
        for (long line = 0; line < outputs; line += CACHE_LINE) {
            long line_end = MIN(line + CACHE_LINE, outputs);
            const float *upcoming = weight + line_end * inputs;
            const float *upcoming_end = weight + MIN(line + 2 * CACHE_LINE, outputs) * inputs;
            for (long row = first_row; row < MIN(first_row + BLOCK_ROWS, rows); row += TILE_ROWS) {
                for (long start = line; start < line_end; start += TILE_COLUMNS) {
                    /* Fetch the next line's weights bit by bit, while these are multiplied. */
                    for (long k = 0; k < inputs && upcoming < upcoming_end; k += DOT_LANES) {
                        __builtin_prefetch(upcoming, 0, 2);
                        upcoming += CACHE_LINE;
                    }
                    /* A vocabulary of any size works, since its last two tiles may overlap. */
                    long column = MIN(start, outputs - TILE_COLUMNS);
                    const float *w = weight + column * inputs;
                    const float *weights[] = {w, w + inputs, w + 2 * inputs, w + 3 * inputs};
                    const float *source = x + row * inputs;
                    float *target = y + row * outputs + column;
                    if (rows - row >= 3)
                        multiply_tile(target, source, weights, 3, inputs, outputs, mode);
                    else if (rows - row == 2)
                        multiply_tile(target, source, weights, 2, inputs, outputs, mode);
                    else
                        multiply_tile(target, source, weights, 1, inputs, outputs, mode);
                }
            }
        }
    }
}

static void rms_norm(float *y, const float *x, const float *scales, long rows, long dim, float eps) {
#pragma omp barrier
#pragma omp for
    for (long row = 0; row < rows; row++) rms_norm_row(y + row * dim, x + row * dim, scales, dim, eps);
}

/* Write each token's rotation, as [tokens, head_dim]: the cosines, and then the sines. */
static void compute_rotations(float *rotations, const long *positions, const float *inv_freq,
                              long tokens, long half) {
#pragma omp for nowait
    for (long n = 0; n < tokens * half; n++) {
        long token = n / half;
        long pair = n % half;
        float angle = positions[token] * inv_freq[pair];
        rotations[2 * half * token + pair] = __builtin_cosf(angle);
        rotations[2 * half * token + half + pair] = __builtin_sinf(angle);
    }
}

/* Apply RoPE to one head. */
static void rotate(float *restrict y, const float *x, const float *rotation, long half) {
    for (long k = 0; k < half; k++) {
        float cosine = rotation[k];
        float sine = rotation[half + k];
        y[k] = x[k] * cosine - x[half + k] * sine;
        y[half + k] = x[half + k] * cosine + x[k] * sine;
    }
}

/* Attend with one query to the slots where `mask` is zero. */
static void attend(float *restrict y, const float *query, const float *keys, const float *values,
                   const float *mask, long filled, long head_dim) {
    /* List the visible slots without a branch, which the CPU would often mispredict. */
    int visible[filled + TILE_COLUMNS - 1];
    int count = 0;
    for (int slot = 0; slot < filled; slot++) {
        visible[count] = slot;
        count += mask[slot] == 0;
    }

    float scores[filled + LANES]; /* The last tile or vector may run over the end. */
    for (int n = 0; n < count; n += TILE_COLUMNS) {
        const float *tile_keys[TILE_COLUMNS];
        for (int column = 0; column < TILE_COLUMNS; column++)
            tile_keys[column] = keys + visible[MIN(n + column, count - 1)] * head_dim;
        multiply_tile(scores + n, query, tile_keys, 1, head_dim, 0, OVERWRITE);
    }

    /* Softmax. The division by the sum comes last, where it takes fewer operations. */
    floats largest = broadcast(-INFINITY);
    for (int n = 0; n < count; n += LANES) largest = larger(largest, load_logits(scores + n, count - n));
    float highest = largest_lane(largest);
    floats sums = {0};
    for (int n = 0; n < count; n += LANES) {
        floats odds = exponential((load_logits(scores + n, count - n) - highest) * (1 / sqrtf(head_dim)));
        *(floats *)(scores + n) = odds;
        sums += odds;
    }
    float inverse_sum = 1 / sum_of_lanes(sums);

    /* Two vectors at a time, so that neither sum waits for its last addition. */
    for (long k = 0; k < head_dim; k += 2 * LANES) {
        floats first = {0};
        floats second = {0};
        for (int n = 0; n < count; n++) {
            const float *value = values + visible[n] * head_dim + k;
            first += scores[n] * load(value, head_dim - k);
            second += scores[n] * load(value + LANES, head_dim - k - LANES);
        }
        store(y + k, first * inverse_sum, head_dim - k);
        store(y + k + LANES, second * inverse_sum, head_dim - k - LANES);
    }
}

/* Store the new keys and values in `cache` [2, stored_rows, heads, slots, head_dim], and attend.
   `places` [rows] says where each row is there, unless each is at its own index. */
static void attention(const Sizes *sizes, float *y, const float *queries, const float *keys,
                      const float *values, float *cache, const long *places,
                      const float *rotations, const float *mask) {
    long head_dim = sizes->dim / sizes->heads;
    long all_heads = sizes->rows * sizes->heads;
    long floats_per_head = sizes->slots * head_dim;
    long first_new_slot = sizes->filled - sizes->width;
#pragma omp barrier
#pragma omp for
    for (long n = 0; n < all_heads; n++) {
        long first_token = n / sizes->heads * sizes->width;
        long head_start = n % sizes->heads * head_dim;
        long place = places ? places[n / sizes->heads] : n / sizes->heads;
        float *cached_keys = cache + (place * sizes->heads + n % sizes->heads) * floats_per_head;
        float *cached_values = cached_keys + sizes->stored_rows * sizes->heads * floats_per_head;
        /* All keys are stored first, since a prefix's tokens attend to later ones. */
        for (long token = first_token; token < first_token + sizes->width; token++) {
            long source = token * sizes->dim + head_start;
            long slot = (first_new_slot + token - first_token) * head_dim;
            rotate(cached_keys + slot, keys + source, rotations + token * head_dim, head_dim / 2);
            memcpy(cached_values + slot, values + source, head_dim * sizeof(float));
        }
        float query[head_dim];
        for (long token = first_token; token < first_token + sizes->width; token++) {
            long source = token * sizes->dim + head_start;
            rotate(query, queries + source, rotations + token * head_dim, head_dim / 2);
            attend(y + source, query, cached_keys, cached_values, mask + token * sizes->filled,
                   sizes->filled, head_dim);
        }
    }
}

/* Overwrite `gate` with silu(gate) * up. */
static void swiglu(float *restrict gate, const float *up, long size) {
#pragma omp barrier
#pragma omp for
    for (long k = 0; k < size; k += LANES) {
        floats x = load(gate + k, size - k);
        store(gate + k, x * sigmoid(x) * load(up + k, size - k), size - k);
    }
}

/* Copy the state of each row's last token into y [rows, dim]. */
static void gather_last(const Sizes *sizes, float *y, const float *x, const long *lengths) {
#pragma omp barrier
#pragma omp for nowait
    for (long row = 0; row < sizes->rows; row++) {
        long token = row * sizes->width + lengths[row] - 1;
        memcpy(y + row * sizes->dim, x + token * sizes->dim, sizes->dim * sizeof(float));
    }
}

/* Turn the embeddings x [rows * width, dim] into logits: of all tokens or, given the rows'
   `lengths`, of each row's last. `scratch` is [5, rows * width, the widest layer's width]. */
void decode_step(long threads, const Sizes *sizes, const Block *blocks, float *const *caches,
                 const long *places,
                 const float *final_norm, const float *head, const float *inv_freq, float *x,
                 const long *positions, const float *mask, float *scratch, float *logits,
                 const long *lengths, float eps) {
    long tokens = sizes->rows * sizes->width;
    long dim = sizes->dim;
    long inner = sizes->intermediate_size;
    long buffer = tokens * (dim > inner ? dim : inner);
    float *normed = scratch;
    float *queries = scratch + buffer;
    float *keys = scratch + 2 * buffer;
    float *values = scratch + 3 * buffer;
    float *rotations = scratch + 4 * buffer;
    /* These reuse a buffer whose contents are no longer needed. */
    float *attended = normed;
    float *gate = queries;
    float *up = keys;
    float *last_states = keys;

#pragma omp parallel num_threads(threads)
    {
        compute_rotations(rotations, positions, inv_freq, tokens, dim / sizes->heads / 2);
        for (long layer = 0; layer < sizes->layers; layer++) {
            const Block *block = blocks + layer;
            rms_norm(normed, x, block->attention_norm, tokens, dim, eps);
            linear(queries, normed, block->query, tokens, dim, dim, OVERWRITE);
            linear(keys, normed, block->key, tokens, dim, dim, OVERWRITE);
            linear(values, normed, block->value, tokens, dim, dim, OVERWRITE);
            attention(sizes, attended, queries, keys, values, caches[layer], places, rotations, mask);
            linear(x, attended, block->output, tokens, dim, dim, ACCUMULATE);

            rms_norm(normed, x, block->feed_forward_norm, tokens, dim, eps);
            linear(gate, normed, block->gate, tokens, dim, inner, OVERWRITE);
            linear(up, normed, block->up, tokens, dim, inner, OVERWRITE);
            swiglu(gate, up, tokens * inner);
            linear(x, gate, block->down, tokens, inner, dim, ACCUMULATE);
        }

        const float *states = x;
        long outputs = tokens;
        if (lengths) {
            gather_last(sizes, last_states, x, lengths);
            states = last_states;
            outputs = sizes->rows;
        }
        rms_norm(normed, states, final_norm, outputs, dim, eps);
        linear(logits, normed, head, outputs, dim, sizes->vocab_size, OVERWRITE);
    }
}
