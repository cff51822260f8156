/* Muon's Newton-Schulz steps, as in training/muon.py. A thread takes a matrix through all of them,
   so that it stays in that core's cache. */

#include "vectors.h"

#define TINY 1e-12f /* keeps a matrix of zeros from being divided by zero */

static float norm(const float *x, long size) { return MAX(sqrtf(dot(x, x, size)), TINY); }

/* Write the result to `x` [rows, columns]. `scratch` has room for one more such matrix, and for
   two squares of its shorter side. */
static void orthogonalise_one(float *x, const float *start, float *scratch, const float *coefficients,
                              long steps, long rows, long columns, int mode) {
    long side = MIN(rows, columns);
    float *gram = scratch + rows * columns;
    float *factor = gram + side * side;
    /* The steps alternate between two buffers, and the last one writes to x. */
    float *current = steps % 2 ? scratch : x;
    float *next = steps % 2 ? x : scratch;
    float inverse_norm = 1 / norm(start, rows * columns);
    for (long k = 0; k < rows * columns; k++) current[k] = start[k] * inverse_norm;

    for (long step = 0; step < steps; step++, coefficients += 3) {
        Matrix matrix = by_rows(current, columns);
        Matrix wide = rows > columns ? transposed(matrix) : matrix;
        Matrix grams = by_rows(gram, side);
        Matrix factors = by_rows(factor, side);
        multiply(grams, wide, transposed(wide), side, MAX(rows, columns), side, mode);
        multiply(factors, grams, grams, side, side, side, mode);

        /* The first step also scales x up, by what its Gram matrix's norm allows. */
        float scale = step ? 1 : 1 / sqrtf(norm(gram, side * side));
        float a = coefficients[0] * scale;
        float b = coefficients[1] * powf(scale, 3);
        float c = coefficients[2] * powf(scale, 5);
        for (long k = 0; k < side * side; k++) factor[k] = b * gram[k] + c * factor[k];
        for (long k = 0; k < side; k++) factor[k * side + k] += a;

        if (rows > columns)
            multiply(by_rows(next, columns), matrix, factors, rows, side, columns, mode);
        else
            multiply(by_rows(next, columns), factors, matrix, rows, side, columns, mode);
        next = current;
        current = current == x ? scratch : x;
    }
}

/* `matrices` and `results` are [count, rows, columns], `coefficients` [steps, 3], and `scratch`
   has a row for each thread. */
void orthogonalise(long threads, float *results, const float *matrices, float *scratch, long scratch_size,
                   const float *coefficients, long steps, long count, long rows, long columns, long mode) {
#pragma omp parallel for num_threads(threads)
    for (long n = 0; n < count; n++) {
        float *own_scratch = scratch + omp_get_thread_num() * scratch_size;
        long start = n * rows * columns;
        orthogonalise_one(results + start, matrices + start, own_scratch, coefficients, steps, rows,
                          columns, mode);
    }
}
