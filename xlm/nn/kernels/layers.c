/* The layers between the products, each in one pass over contiguous float32 tensors. The Python
   functions that call them have the same arithmetic in plain torch. */

#include "vectors.h"

INLINE float inverse_rms(const float *x, long width, float eps) {
    return 1 / sqrtf(dot(x, x, width) / width + eps);
}

void rms_norm_row(float *y, const float *x, const float *weight, long width, float eps) {
    float scale = inverse_rms(x, width, eps);
    for (long k = 0; k < width; k += LANES)
        store(y + k, load(x + k, width - k) * scale * load(weight + k, width - k), width - k);
}

void rms_norm(long threads, float *y, const float *x, const float *weight, long rows, long width, float eps) {
#pragma omp parallel for num_threads(threads)
    for (long row = 0; row < rows; row++) rms_norm_row(y + row * width, x + row * width, weight, width, eps);
}

/* `weight_grads` [groups, width] gets the weight's gradient from each of as many groups of rows. */
void rms_norm_backward(long threads, float *x_grad, float *weight_grads, const float *grad, const float *x,
                       const float *weight, long groups, long rows, long width, float eps) {
#pragma omp parallel for num_threads(threads)
    for (long group = 0; group < groups; group++) {
        float *weight_grad = weight_grads + group * width;
        memset(weight_grad, 0, width * sizeof(float));
        for (long row = rows * group / groups; row < rows * (group + 1) / groups; row++) {
            long start = row * width;
            float scale = inverse_rms(x + start, width, eps);
            floats products = {0};
            for (long k = 0; k < width; k += LANES) {
                long left = width - k;
                floats product = load(grad + start + k, left) * load(x + start + k, left) * scale;
                store(weight_grad + k, load(weight_grad + k, left) + product, left);
                products += product * load(weight + k, left);
            }
            /* The norm cancels any change along x, so that component leaves the gradient. */
            float along_x = sum_of_lanes(products) / width * scale;
            for (long k = 0; k < width; k += LANES) {
                long left = width - k;
                floats unit_grad = load(grad + start + k, left) * load(weight + k, left);
                store(x_grad + start + k, (unit_grad - load(x + start + k, left) * along_x) * scale, left);
            }
        }
    }
}

void swiglu(long threads, float *y, const float *gate, const float *up, long size) {
#pragma omp parallel for num_threads(threads)
    for (long k = 0; k < size; k += LANES) {
        floats x = load(gate + k, size - k);
        store(y + k, x * sigmoid(x) * load(up + k, size - k), size - k);
    }
}

void swiglu_backward(long threads, float *gate_grad, float *up_grad, const float *grad, const float *gate,
                     const float *up, long size) {
#pragma omp parallel for num_threads(threads)
    for (long k = 0; k < size; k += LANES) {
        floats x = load(gate + k, size - k);
        floats opening = sigmoid(x);
        floats passed = load(grad + k, size - k) * opening;
        store(up_grad + k, passed * x, size - k);
        store(gate_grad + k, passed * load(up + k, size - k) * (1 + x * (1 - opening)), size - k);
    }
}

/* Keep the units whose draw is at least `threshold`. The backward pass is the same call. */
void dropout(long threads, float *y, const float *x, const short *draws, long size, long threshold,
             float scale) {
#pragma omp parallel for simd num_threads(threads)
    for (long k = 0; k < size; k++) y[k] = x[k] * (draws[k] >= (int)threshold ? scale : 0);
}

/* Turn x [tokens, heads, head_dim] by `cos` and `signed_sin` [turns, head_dim], which repeat if
   the rows share their positions. The backward pass turns it back, with a `direction` of -1. */
void rotate(long threads, float *y, const float *x, const float *cos, const float *signed_sin, long turns,
            long tokens, long heads, long head_dim, float direction) {
    long half = head_dim / 2;
#pragma omp parallel for num_threads(threads)
    for (long token = 0; token < tokens; token++) {
        long turn = token % turns * head_dim;
        for (long k = 0; k < half; k += LANES) {
            floats cosine = load(cos + turn + k, half - k);
            floats sine = load(signed_sin + turn + half + k, half - k) * direction;
            for (long head = 0; head < heads; head++) {
                long start = (token * heads + head) * head_dim + k;
                floats first = load(x + start, half - k);
                floats second = load(x + start + half, half - k);
                store(y + start, first * cosine - second * sine, half - k);
                store(y + start + half, second * cosine + first * sine, half - k);
            }
        }
    }
}

/* Overwrite `logits` [rows, vocab_size] with the cross-entropy's gradient, and write the
   log-probabilities of `targets`. */
void cross_entropy(long threads, float *log_probs, float *logits, const long *targets, long rows,
                   long vocab_size) {
#pragma omp parallel for num_threads(threads)
    for (long row = 0; row < rows; row++) {
        float *x = logits + row * vocab_size;
        floats largest = broadcast(-INFINITY);
        for (long k = 0; k < vocab_size; k += LANES)
            largest = larger(largest, load_logits(x + k, vocab_size - k));
        float highest = largest_lane(largest);
        float target_logit = x[targets[row]];

        floats sums = {0};
        for (long k = 0; k < vocab_size; k += LANES) {
            floats odds = exponential(load_logits(x + k, vocab_size - k) - highest);
            store(x + k, odds, vocab_size - k);
            sums += odds;
        }
        float sum = sum_of_lanes(sums);
        for (long k = 0; k < vocab_size; k += LANES)
            store(x + k, load(x + k, vocab_size - k) * (1 / sum), vocab_size - k);
        x[targets[row]] -= 1;
        log_probs[row] = target_logit - highest - logf(sum);
    }
}
