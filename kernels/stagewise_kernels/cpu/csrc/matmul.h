/* Products with a weight packed as [outputs / PANEL][inputs][PANEL], widened in registers.
 *
 * Every output sums its inputs in order, so a row's result does not depend on the rest of the batch. */
#pragma once
#include "vector.h"

enum {
    PANEL_VECTORS = PANEL / LANES,
    TILE_ROWS = 12 / PANEL_VECTORS, /* Twelve accumulators leave four of x86's sixteen registers. */
    BLOCK_BYTES = 256 << 10,        /* Of activations: they stay in L2 while the panels stream past. */
    PREFETCH_BYTES = 1024,
};

/* bfloat16 outputs i and i + LANES share a word, so that a shift and a mask widen two vectors. */
INLINE long packed_index(long output, long inputs, long type) {
    long column = output % PANEL, pair = column % (2 * LANES);
    if (type == BFLOAT16) column += pair % LANES * 2 + pair / LANES - pair;
    return output / PANEL * inputs * PANEL + column;
}

INLINE void widen_panel_row(Floats *w, const char *from, long type) {
    UNROLL for (int v = 0; v < PANEL_VECTORS; v++) {
        if (type == BFLOAT16) {
            Words pairs = (Words)load(from + v / 2 * sizeof(Words));
            w[v] = (Floats)(v % 2 ? pairs & 0xffff0000 : pairs << 16);
        } else {
            w[v] = widen(from, v * LANES, type);
        }
    }
}

INLINE void pack_row(const Pack *job, long row, long type) {
    long size = size_of(type);
    char *to = (char *)job->packed + packed_index(job->first_row + row, job->inputs, type) * size;
    const char *from = (const char *)job->source + row * job->inputs * size;
    for (long k = 0, inputs = job->inputs; k < inputs; k++) memcpy(to + k * PANEL * size, from + k * size, size);
}

static void pack_task(const void *argument, long index, int thread) {
    const Pack *job = argument;
    for (long row = index * 64; row < smaller(job->rows, index * 64 + 64); row++) WITH_TYPE(job->type, pack_row, job, row);
}

static bool pack(Pool *pool, const Pack *job) {
    pool_run(pool, pack_task, job, divide_up(job->rows, 64));
    return true;
}

INLINE void gather_row(const Gather *job, long row, long type) {
    long first = packed_index(job->ids[row], job->inputs, type);
    for (long k = 0; k < job->inputs; k++) job->out[row * job->inputs + k] = widen_one(job->packed, first + k * PANEL, type);
}

static void gather_task(const void *argument, long row, int thread) {
    const Gather *job = argument;
    WITH_TYPE(job->type, gather_row, job, row);
}

static bool gather(Pool *pool, const Gather *job) {
    pool_run(pool, gather_task, job, job->rows);
    return true;
}

typedef struct {
    Matmul call;
    float *tiles; /* The activations as [tile][inputs][rows of the tile]. */
    long bands, block_rows;
} MatmulPlan;

static void transpose_task(const void *argument, long tile, int thread) {
    const MatmulPlan *plan = argument;
    long inputs = plan->call.inputs, rows = smaller(TILE_ROWS, plan->call.rows - tile * TILE_ROWS);
    const float *from = plan->call.x + tile * TILE_ROWS * inputs;
    float *to = plan->tiles + tile * TILE_ROWS * inputs;
    for (long r = 0; r < rows; r++)
        for (long k = 0; k < inputs; k++) to[k * rows + r] = from[r * inputs + k];
}

typedef Floats Sums[TILE_ROWS][PANEL_GROUP][PANEL_VECTORS];

INLINE void clear_sums(Sums sums, int rows, int panels) {
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int p = 0; p < panels; p++)
            UNROLL for (int v = 0; v < PANEL_VECTORS; v++) sums[r][p][v] = splat(0);
}

INLINE void store_sums(const Matmul *call, Sums sums, long row, long panel, int rows, int panels) {
    const long outputs = call->outputs;
    UNROLL for (int r = 0; r < rows; r++) {
        UNROLL for (int p = 0; p < panels; p++) {
            long column = (panel + p) * PANEL;
            float *out = call->out + (row + r) * outputs + column, edge[PANEL];
            bool whole = column + PANEL <= outputs;
            UNROLL for (int v = 0; v < PANEL_VECTORS; v++) store((whole ? out : edge) + v * LANES, sums[r][p][v]);
            if (!whole && column < outputs) memcpy(out, edge, (outputs - column) * sizeof(float));
        }
    }
}

/* `rows` x `panels` of the output. Both are constants here, so the accumulators are registers. */
INLINE void multiply_tile(const MatmulPlan *plan, const void *first_panel, long row, long panel, int rows, int panels,
                          long type) {
    const long inputs = plan->call.inputs, step = PANEL * size_of(type);
    const float *x = plan->tiles + row * inputs;
    const char *weights = first_panel;
    Sums sums;
    clear_sums(sums, rows, panels);
    for (long k = 0; k < inputs; k++, x += rows, weights += step) {
        UNROLL for (int p = 0; p < panels; p++) {
            Floats w[PANEL_VECTORS];
            __builtin_prefetch(weights + p * inputs * step + PREFETCH_BYTES);
            widen_panel_row(w, weights + p * inputs * step, type);
            UNROLL for (int r = 0; r < rows; r++)
                UNROLL for (int v = 0; v < PANEL_VECTORS; v++) sums[r][p][v] += w[v] * x[r];
        }
    }
    store_sums(&plan->call, sums, row, panel, rows, panels);
}

INLINE const char *panel_at(const Matmul *call, long panel, long type) {
    return (const char *)call->packed + panel * call->inputs * PANEL * size_of(type);
}

INLINE void multiply_band(const MatmulPlan *plan, long row, long band, int rows, long type) {
    if (rows > TILE_ROWS) return;
    /* With few rows, several panels at once keep enough sums and memory reads in flight. */
    const int room = TILE_ROWS / rows, panels = room >= 4 ? 4 : room >= 2 ? 2 : 1;
    for (long panel = band * PANEL_GROUP; panel < (band + 1) * PANEL_GROUP; panel += panels)
        multiply_tile(plan, panel_at(&plan->call, panel, type), row, panel, rows, panels, type);
}

INLINE void multiply_block(const MatmulPlan *plan, long index, long type) {
    long band = index % plan->bands, first = index / plan->bands * plan->block_rows;
    long end = smaller(first + plan->block_rows, plan->call.rows), rest = (end - first) % TILE_ROWS;
    for (long panel = band * PANEL_GROUP; panel < (band + 1) * PANEL_GROUP; panel++)
        for (long row = first; row < end - rest; row += TILE_ROWS)
            multiply_tile(plan, panel_at(&plan->call, panel, type), row, panel, TILE_ROWS, 1, type);
    switch (rest) {
    case 1: multiply_band(plan, end - rest, band, 1, type); break;
    case 2: multiply_band(plan, end - rest, band, 2, type); break;
    case 3: multiply_band(plan, end - rest, band, 3, type); break;
    case 4: multiply_band(plan, end - rest, band, 4, type); break;
    case 5: multiply_band(plan, end - rest, band, 5, type); break;
    }
}

static void matmul_task(const void *argument, long index, int thread) {
    const MatmulPlan *plan = argument;
    WITH_TYPE(plan->call.type, multiply_block, plan, index);
}

/* Transposes the activations into `tiles`, and returns how many tasks the product has. */
static long plan_matmul(Pool *pool, MatmulPlan *plan, const Matmul *job, float *tiles) {
    long block_tiles = BLOCK_BYTES / (TILE_ROWS * job->inputs * sizeof(float));
    *plan = (MatmulPlan){
        .call = *job,
        .tiles = tiles,
        .bands = divide_up(job->outputs, PANEL * PANEL_GROUP),
        .block_rows = (block_tiles < 8 ? 8 : block_tiles) * TILE_ROWS,
    };
    pool_run(pool, transpose_task, plan, divide_up(job->rows, TILE_ROWS));
    return plan->bands * divide_up(job->rows, plan->block_rows);
}

static bool matmul(Pool *pool, const Matmul *job) {
    MatmulPlan plan;
    float *tiles = pool_scratch(pool, job->rows * job->inputs);
    if (!tiles) return false;
    long tasks = plan_matmul(pool, &plan, job, tiles);
    pool_run(pool, matmul_task, &plan, tasks);
    return true;
}
