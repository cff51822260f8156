/* c [rows, columns] = a [rows, depth] b [depth, columns], for float32 matrices of any shape.

   The method is Goto's: copy a block of b into the order in which it is read, and run a tile of
   sums, held in registers, along the depth. The entry points are at the end.

   With BFLOAT16, the copies are rounded, and two neighbours along the depth share the 32 bits of
   one float. Sums and results stay float32. Each sum is added up in the same order whatever the
   other rows, the other columns and the threads are. */

#include "vectors.h"

/* A tile's sums and its operands fill the registers: 32 with AVX-512, and 16 with AVX2. */
#define TILE_ROWS 6
#define TILE_VECTORS (LANES / 4)
#define TILE_COLUMNS (TILE_VECTORS * LANES)
/* A block of b takes 256 kB, and stays in the L2 cache while all of a passes by. */
#define BLOCK_DEPTH 256
#define BLOCK_COLUMNS 256
#define BLOCK_ROWS 96
#define ROWS_AHEAD 16 /* how early a copy asks for its rows */
/* Waking another thread costs about as much as this many multiply-adds. */
#define LEAST_SHARED_WORK 200000

#ifdef __AVX512BF16__
INLINE floats round_neighbours(floats first_half, floats second_half) {
    return (floats)_mm512_cvtne2ps_pbh(second_half, first_half);
}

INLINE floats round_and_interleave(floats even, floats odd) {
    const ints order = LANE_NUMBERS | (LANE_NUMBERS + LANES) << 16;
    return (floats)_mm512_permutexvar_epi16((__m512i)order, (__m512i)round_neighbours(even, odd));
}

INLINE floats add_pair_products(floats sums, floats a, floats b) {
    return _mm512_dpbf16_ps(sums, (__m512bh)a, (__m512bh)b);
}
#else /* No caller asks such a CPU for BFLOAT16. */
#define BFLOAT16 0
#define round_neighbours(first_half, second_half) first_half
#define round_and_interleave(even, odd) (even + odd)
#define add_pair_products(sums, a, b) sums
#endif

/* Return how many floats hold `depth` numbers. */
INLINE long packed_depth(long depth, int mode) {
    return mode & BFLOAT16 ? DIVIDE_UP(depth, 2) : depth;
}

/* Read the next vector along the depth, which has `count` numbers left. */
INLINE floats load_along_depth(const float *x, long count, int mode) {
    if (mode & BFLOAT16) return round_neighbours(load(x, count), load(x + LANES, count - LANES));
    return load(x, count);
}

/* Zipping the two halves of a square log2(LANES) times transposes it. */
INLINE void transpose(floats square[LANES]) {
    const ints low = LANE_NUMBERS / 2 + LANE_NUMBERS % 2 * LANES;
    UNROLLED for (int round = 1; round < LANES; round *= 2) {
        floats zipped[LANES];
        UNROLLED for (int n = 0; n < LANES / 2; n++) {
            zipped[2 * n] = __builtin_shuffle(square[n], square[n + LANES / 2], low);
            zipped[2 * n + 1] = __builtin_shuffle(square[n], square[n + LANES / 2], low + LANES / 2);
        }
        UNROLLED for (int n = 0; n < LANES; n++) square[n] = zipped[n];
    }
}

static void pack_rows(float *packed, long width, Matrix x, long depth, long columns, int mode) {
    long step = mode & BFLOAT16 ? 2 : 1;
    for (long k = 0; k < depth; k += step, packed += width) {
        const float *row = x.data + k * x.row_stride;
        for (long column = 0; column < columns; column += LANES) {
            /* The CPU does not foresee reads that jump from row to row. */
            for (long n = 0; n < step; n++) __builtin_prefetch(from(x, k + n + ROWS_AHEAD, column).data);
            floats vector = load(row + column, columns - column);
            if (mode & BFLOAT16) {
                floats below = load(row + x.row_stride + column, k + 1 < depth ? columns - column : 0);
                vector = round_and_interleave(vector, below);
            }
            *(floats *)(packed + column) = vector;
        }
    }
}

static void pack_columns(float *packed, long width, Matrix x, long depth, long columns, int mode) {
    long step = mode & BFLOAT16 ? 2 : 1;
    for (long column = 0; column < columns; column += LANES) {
        for (long k = 0; k < depth; k += step * LANES) {
            floats square[LANES];
            UNROLLED for (int n = 0; n < LANES; n++) {
                long count = column + n < columns ? depth - k : 0;
                __builtin_prefetch(from(x, k, column + n + LANES).data); /* for the next squares */
                square[n] = load_along_depth(from(x, k, column + n).data, count, mode);
            }
            transpose(square);
            UNROLLED for (int n = 0; n < LANES; n++)
                if (k + step * n < depth) *(floats *)(packed + (k / step + n) * width + column) = square[n];
        }
    }
}

/* Copy x [depth, columns], one of whose strides is 1, into rows that are `width` apart. Zeros
   fill up each row's last vector. */
void pack(float *packed, long width, Matrix x, long depth, long columns, int mode) {
    if (x.column_stride == 1)
        pack_rows(packed, width, x, depth, columns, mode);
    else
        pack_columns(packed, width, x, depth, columns, mode);
}

/* With constant `vectors` and `is_bfloat16`, the loops unroll and `sums` stays in registers. */
INLINE void multiply_tile(Matrix c, Matrix a, Matrix b, long rows, long depth, long columns,
                          int mode, int vectors, int is_bfloat16) {
    floats sums[TILE_ROWS][TILE_VECTORS];
    const float *a_rows[TILE_ROWS];
    UNROLLED for (int row = 0; row < TILE_ROWS; row++) {
        a_rows[row] = from(a, MIN(row, rows - 1), 0).data; /* A short tile repeats its last row. */
        UNROLLED for (int n = 0; n < vectors; n++) {
            sums[row][n] = (floats){0};
            __builtin_prefetch(from(c, row, n * LANES).data, 1);
        }
    }
    for (long k = 0; k < depth; k++) {
        const floats *b_row = (const floats *)(b.data + k * b.row_stride);
        UNROLLED for (int row = 0; row < TILE_ROWS; row++) {
            floats factor = broadcast(a_rows[row][k * a.column_stride]);
            UNROLLED for (int n = 0; n < vectors; n++) {
                if (is_bfloat16)
                    sums[row][n] = add_pair_products(sums[row][n], factor, b_row[n]);
                else
                    sums[row][n] += factor * b_row[n];
            }
        }
    }
    UNROLLED for (int row = 0; row < TILE_ROWS; row++) {
        if (row >= rows) break;
        UNROLLED for (int n = 0; n < vectors; n++) {
            float *target = c.data + row * c.row_stride + n * LANES;
            long count = n + 1 < vectors ? LANES : columns - n * LANES;
            if (mode & ACCUMULATE) sums[row][n] += load(target, count);
            store(target, sums[row][n], count);
        }
    }
}

INLINE void multiply_strip(Matrix c, Matrix a, Matrix b, long rows, long depth, long columns,
                           int mode, int vectors) {
    for (long row = 0; row < rows; row += TILE_ROWS) {
        Matrix c_tile = from(c, row, 0);
        Matrix a_tile = from(a, row, 0);
        if (mode & BFLOAT16)
            multiply_tile(c_tile, a_tile, b, rows - row, depth, columns, mode, vectors, 1);
        else
            multiply_tile(c_tile, a_tile, b, rows - row, depth, columns, mode, vectors, 0);
    }
}

/* Multiply operands that are in the cache, and in the form that `mode` asks for. The rows of b are
   read in whole vectors. */
void multiply_packed(Matrix c, Matrix a, Matrix b, long rows, long depth, long columns, int mode) {
    for (long column = 0; column < columns; column += TILE_COLUMNS) {
        Matrix c_strip = from(c, 0, column);
        Matrix b_strip = from(b, 0, column);
        long width = MIN(TILE_COLUMNS, columns - column);
        long vectors = DIVIDE_UP(width, LANES);
        if (vectors == 1)
            multiply_strip(c_strip, a, b_strip, rows, depth, width, mode, 1);
        else if (vectors == 2)
            multiply_strip(c_strip, a, b_strip, rows, depth, width, mode, 2);
#if TILE_VECTORS == 4
        else if (vectors == 3)
            multiply_strip(c_strip, a, b_strip, rows, depth, width, mode, 3);
        else
            multiply_strip(c_strip, a, b_strip, rows, depth, width, mode, 4);
#endif
    }
}

/* Return a block of a in a form for `multiply_packed`, which may be a copy in `buffer`. */
static Matrix prepare_rows(float *buffer, Matrix a, long rows, long depth, int mode) {
    if (a.column_stride != 1) {
        pack(buffer, BLOCK_ROWS, transposed(a), depth, rows, mode);
        return transposed(by_rows(buffer, BLOCK_ROWS));
    }
    if (!(mode & BFLOAT16)) return a;
    long width = ROUND_UP(packed_depth(depth, mode), LANES);
    for (long row = 0; row < rows; row++) {
        for (long k = 0; k < depth; k += 2 * LANES) {
            floats rounded = load_along_depth(from(a, row, k).data, depth - k, mode);
            *(floats *)(buffer + row * width + k / 2) = rounded;
        }
    }
    return by_rows(buffer, width);
}

/* Multiply any matrices that have a stride of 1; that of c is between its columns. */
void multiply(Matrix c, Matrix a, Matrix b, long rows, long depth, long columns, int mode) {
    /* b's block is stored in strips of a tile's width, each of which is read straight through. */
    float b_block[BLOCK_COLUMNS * BLOCK_DEPTH] __attribute__((aligned(64)));
    float a_block[BLOCK_ROWS * BLOCK_DEPTH] __attribute__((aligned(64)));
    long most_depth = mode & BFLOAT16 ? 2 * BLOCK_DEPTH : BLOCK_DEPTH;
    for (long first = 0; first < columns; first += BLOCK_COLUMNS) {
        long width = MIN(BLOCK_COLUMNS, columns - first);
        for (long k = 0; k < depth; k += most_depth) {
            long block_depth = MIN(most_depth, depth - k);
            long steps = packed_depth(block_depth, mode);
            int block_mode = k ? mode | ACCUMULATE : mode;
            for (long n = 0; n < width; n += TILE_COLUMNS) {
                long strip = MIN(TILE_COLUMNS, width - n);
                pack(b_block + n * steps, TILE_COLUMNS, from(b, k, first + n), block_depth, strip, mode);
            }
            for (long row = 0; row < rows; row += BLOCK_ROWS) {
                long height = MIN(BLOCK_ROWS, rows - row);
                Matrix a_rows = prepare_rows(a_block, from(a, row, k), height, block_depth, mode);
                for (long n = 0; n < width; n += TILE_COLUMNS) {
                    Matrix b_strip = by_rows(b_block + n * steps, TILE_COLUMNS);
                    long strip = MIN(TILE_COLUMNS, width - n);
                    Matrix c_strip = from(c, row, first + n);
                    multiply_packed(c_strip, a_rows, b_strip, height, steps, strip, block_mode);
                }
            }
        }
    }
}

/* Multiply the calling thread's rectangle of a contiguous c. Each thread copies its own operands,
   which is cheapest if the rectangles are nearly square. */
static void multiply_share(float *c, Matrix a, Matrix b, long rows, long depth, long columns, int mode) {
    long parts = omp_get_num_threads();
    long row_parts = 1;
    long least_copied = rows + columns / parts;
    for (long n = 2; n <= parts; n++) {
        long copied = rows / n + columns * n / parts;
        if (parts % n == 0 && copied <= least_copied) {
            row_parts = n;
            least_copied = copied;
        }
    }
    long height = ROUND_UP(DIVIDE_UP(rows, row_parts), TILE_ROWS);
    long width = ROUND_UP(DIVIDE_UP(columns, parts / row_parts), LANES);
    long row = omp_get_thread_num() % row_parts * height;
    long column = omp_get_thread_num() / row_parts * width;
    if (row >= rows || column >= columns) return;
    multiply(from(by_rows(c, columns), row, column), from(a, row, 0), from(b, 0, column),
             MIN(height, rows - row), depth, MIN(width, columns - column), mode);
}

static long threads_for(long threads, long multiply_adds) {
    return MIN(threads, DIVIDE_UP(multiply_adds, LEAST_SHARED_WORK));
}

void matmul(long threads, float *c, float *a, long a_row_stride, long a_column_stride, float *b,
            long b_row_stride, long b_column_stride, long rows, long depth, long columns, long mode) {
    Matrix left = {a, a_row_stride, a_column_stride};
    Matrix right = {b, b_row_stride, b_column_stride};
#pragma omp parallel num_threads(threads_for(threads, rows * depth * columns))
    multiply_share(c, left, right, rows, depth, columns, mode);
}

/* y [rows, outputs] = x [rows, inputs] weight [outputs, inputs]^T, all contiguous. */
void linear_forward(long threads, float *y, const float *x, const float *weight, long rows, long outputs,
                    long inputs, long mode) {
#pragma omp parallel num_threads(threads_for(threads, rows * inputs * outputs))
    multiply_share(y, by_rows(x, inputs), transposed(by_rows(weight, inputs)), rows, inputs, outputs, mode);
}

/* Either gradient may be none, if it is not wanted. */
void linear_backward(long threads, float *x_grad, float *weight_grad, const float *grad, const float *x,
                     const float *weight, long rows, long outputs, long inputs, long mode) {
    Matrix grads = by_rows(grad, outputs);
#pragma omp parallel num_threads(threads_for(threads, rows * inputs * outputs))
    {
        if (x_grad) multiply_share(x_grad, grads, by_rows(weight, inputs), rows, outputs, inputs, mode);
        if (weight_grad)
            multiply_share(weight_grad, transposed(grads), by_rows(x, inputs), outputs, rows, inputs, mode);
    }
}
