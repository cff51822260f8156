/* Attention and its gradient, a head at a time, in memory that is linear in the length.

   A block of queries is scored against all the keys that it may see. The backward pass computes
   the block's probabilities again, rather than keep them. */

#include "vectors.h"

#define QUERY_BLOCK 36 /* six tiles; a smaller block wastes less of a causal mask's triangle */

/* cpu_ops.py fills this in. Queries, keys, values, the result and all their gradients are
   [batch, time, heads, head_dim], and head_dim is a multiple of LANES. */
typedef struct {
    long batch, time, heads, head_dim;
    const float *queries, *keys, *values;
    const float *bias; /* [batch, time, time], added to the scores; or none */
    long bias_stride;  /* 0 if all rows share one */
    long is_causal;
    long seed;
    float dropout;
} Attention;

/* One head of one row, and a thread's room for working on it. */
typedef struct {
    const Attention *all;
    long number;
    long width;           /* the time, in whole vectors */
    Matrix queries, keys, values;
    Matrix keys_across;   /* [head_dim, width] */
    Matrix values_across; /* the same */
    Matrix weights;       /* [QUERY_BLOCK, width] */
    Matrix score_grads;   /* the same */
} Head;

/* Return the head's [time, head_dim] of a tensor. */
static Matrix part_of(const Head *head, const float *tensor) {
    const Attention *all = head->all;
    long dim = all->heads * all->head_dim;
    long row = head->number / all->heads;
    return by_rows(tensor + row * all->time * dim + head->number % all->heads * all->head_dim, dim);
}

/* Return how many floats of scratch a thread needs. */
int attention_scratch(const Attention *all) {
    return 2 * (all->head_dim + QUERY_BLOCK) * ROUND_UP(all->time, LANES);
}

static Head begin_head(const Attention *all, long number, float *scratch) {
    long width = ROUND_UP(all->time, LANES);
    Head head = {all, number, width};
    head.queries = part_of(&head, all->queries);
    head.keys = part_of(&head, all->keys);
    head.values = part_of(&head, all->values);
    head.keys_across = by_rows(scratch + omp_get_thread_num() * attention_scratch(all), width);
    head.values_across = from(head.keys_across, all->head_dim, 0);
    head.weights = from(head.values_across, all->head_dim, 0);
    head.score_grads = from(head.weights, QUERY_BLOCK, 0);
    pack(head.keys_across.data, width, transposed(head.keys), all->head_dim, all->time, OVERWRITE);
    return head;
}

/* Fill `weights` with the probabilities that `rows` queries from `first` on give to `keys` keys. */
static void compute_weights(const Head *head, long first, long rows, long keys) {
    const Attention *all = head->all;
    Matrix queries = from(head->queries, first, 0);
    multiply_packed(head->weights, queries, head->keys_across, rows, all->head_dim, keys, OVERWRITE);
    float scale = 1 / sqrtf(all->head_dim);
    float highest[QUERY_BLOCK];
    float sums[QUERY_BLOCK];
    /* Each of the three steps runs over all rows, so that none waits for a sum over lanes. */
    for (long row = 0; row < rows; row++) {
        float *scores = from(head->weights, row, 0).data;
        long bias_start = head->number / all->heads * all->bias_stride + (first + row) * all->time;
        int visible = all->is_causal ? first + row + 1 : keys;
        floats largest = broadcast(-INFINITY);
        for (int key = 0; key < keys; key += LANES) {
            floats score = load(scores + key, keys - key) * scale;
            if (all->bias) score += load(all->bias + bias_start + key, keys - key);
            score = where(LANE_NUMBERS + key < visible, score, broadcast(-INFINITY));
            largest = larger(largest, score);
            *(floats *)(scores + key) = score;
        }
        highest[row] = largest_lane(largest);
    }
    for (long row = 0; row < rows; row++) {
        floats *scores = (floats *)from(head->weights, row, 0).data;
        floats sum = {0};
        for (long n = 0; n * LANES < keys; n++) {
            scores[n] = exponential(scores[n] - highest[row]);
            sum += scores[n];
        }
        sums[row] = sum_of_lanes(sum);
    }
    for (long row = 0; row < rows; row++) {
        floats *scores = (floats *)from(head->weights, row, 0).data;
        for (long n = 0; n * LANES < keys; n++) scores[n] *= 1 / sums[row];
    }
}

/* Dropout's factors for the units from `first` on: 0, or 1 / (1 - rate). They are a hash of the
   seed and the unit's number, so the backward pass makes them again, on any thread. */
INLINE floats dropout_factors(long first, long seed, float rate) {
    bits hash = ((bits)LANE_NUMBERS + (unsigned)first) * 0x9e3779b9u + (unsigned)seed;
    hash = (hash ^ (hash >> 16) ^ (unsigned)(seed >> 32)) * 0x85ebca6bu;
    hash = (hash ^ (hash >> 13)) * 0xc2b2ae35u;
    ints is_kept = (ints)(hash >> 8) >= (int)(rate * 0x1p24f);
    return where(is_kept, broadcast(1 / (1 - rate)), (floats){0});
}

/* Apply dropout to a block [rows, keys] that belongs to the queries from `first` on. */
static void drop(const Head *head, Matrix block, long first, long rows, long keys) {
    const Attention *all = head->all;
    if (!all->dropout) return;
    for (long row = 0; row < rows; row++) {
        long first_unit = (head->number * all->time + first + row) * head->width;
        floats *units = (floats *)from(block, row, 0).data;
        for (long key = 0; key < keys; key += LANES)
            units[key / LANES] *= dropout_factors(first_unit + key, all->seed, all->dropout);
    }
}

void attention_forward(long threads, const Attention *all, float *scratch, float *result) {
#pragma omp parallel for num_threads(threads)
    for (long number = 0; number < all->batch * all->heads; number++) {
        Head head = begin_head(all, number, scratch);
        for (long first = 0; first < all->time; first += QUERY_BLOCK) {
            long rows = MIN(QUERY_BLOCK, all->time - first);
            long keys = all->is_causal ? first + rows : all->time;
            compute_weights(&head, first, rows, keys);
            drop(&head, head.weights, first, rows, keys);
            Matrix attended = from(part_of(&head, result), first, 0);
            multiply_packed(attended, head.weights, head.values, rows, keys, all->head_dim, OVERWRITE);
        }
    }
}

/* Turn `score_grads` from the probabilities' gradient into that of the unscaled scores. */
static void softmax_backward(const Head *head, long rows, long keys) {
    float scale = 1 / sqrtf(head->all->head_dim);
    for (long row = 0; row < rows; row++) {
        floats *weights = (floats *)from(head->weights, row, 0).data;
        float *grads = from(head->score_grads, row, 0).data;
        floats products = {0};
        for (long key = 0; key < keys; key += LANES)
            products += weights[key / LANES] * load(grads + key, keys - key);
        float mean = sum_of_lanes(products);
        for (long key = 0; key < keys; key += LANES) {
            floats grad = load(grads + key, keys - key);
            *(floats *)(grads + key) = weights[key / LANES] * (grad - mean) * scale;
        }
    }
}

void attention_backward(long threads, const Attention *all, float *scratch, const float *result_grad,
                        float *query_grad, float *key_grad, float *value_grad) {
    long dim = all->head_dim;
#pragma omp parallel for num_threads(threads)
    for (long number = 0; number < all->batch * all->heads; number++) {
        Head head = begin_head(all, number, scratch);
        pack(head.values_across.data, head.width, transposed(head.values), dim, all->time, OVERWRITE);
        Matrix key_grads = part_of(&head, key_grad);
        Matrix value_grads = part_of(&head, value_grad);
        /* The last block sees every key, so it comes first and overwrites their gradients. */
        int mode = OVERWRITE;
        for (long first = ROUND_UP(all->time, QUERY_BLOCK) - QUERY_BLOCK; first >= 0; first -= QUERY_BLOCK) {
            long rows = MIN(QUERY_BLOCK, all->time - first);
            long keys = all->is_causal ? first + rows : all->time;
            Matrix grad = from(part_of(&head, result_grad), first, 0);
            Matrix queries = from(head.queries, first, 0);
            compute_weights(&head, first, rows, keys);
            multiply_packed(head.score_grads, grad, head.values_across, rows, dim, keys, OVERWRITE);
            drop(&head, head.score_grads, first, rows, keys);
            softmax_backward(&head, rows, keys);
            drop(&head, head.weights, first, rows, keys);

            multiply_packed(value_grads, transposed(head.weights), grad, keys, rows, dim, mode);
            multiply_packed(key_grads, transposed(head.score_grads), queries, keys, rows, dim, mode);
            Matrix block_grad = from(part_of(&head, query_grad), first, 0);
            multiply_packed(block_grad, head.score_grads, head.keys, rows, keys, dim, OVERWRITE);
            mode = ACCUMULATE;
        }
    }
}
