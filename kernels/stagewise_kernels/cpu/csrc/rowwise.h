/* The fused operations that treat each token by itself. One task is one row. */
#pragma once
#include "vector.h"

static void add_rms_norm_task(const void *argument, long row, int thread) {
    const AddRmsNorm *job = argument;
    const long width = job->width;
    const float *x = job->x + row * width;
    if (job->residual) {
        float *total = job->residual + row * width;
        for (long i = 0; i < width; i++) total[i] += x[i];
        x = total;
    }
    Floats squares = splat(0);
    long i = 0;
    for (; i + LANES <= width; i += LANES) squares += load(x + i) * load(x + i);
    float square = sum(squares);
    for (; i < width; i++) square += x[i] * x[i];
    float scale = 1 / sqrtf(square / width + job->eps), *out = job->out + row * width;
    for (i = 0; i < width; i++) out[i] = x[i] * scale * job->weight[i];
}

static bool add_rms_norm(Pool *pool, const AddRmsNorm *job) {
    pool_run(pool, add_rms_norm_task, job, job->rows);
    return true;
}

INLINE Floats silu(Floats x) {
    Floats small = exponential(-larger(x, -x)); /* e^-|x| cannot overflow. */
    return x * choose(x < 0.0f, small, splat(1)) / (1.0f + small);
}

static void silu_mul_task(const void *argument, long row, int thread) {
    const SiluMul *job = argument;
    const long width = job->width;
    const float *gate = job->gate_up + row * 2 * width, *up = gate + width;
    float *out = job->out + row * width;
    long i = 0;
    for (; i + LANES <= width; i += LANES) store(out + i, silu(load(gate + i)) * load(up + i));
    for (; i < width; i++) out[i] = silu(splat(gate[i]))[0] * up[i];
}

static bool silu_mul(Pool *pool, const SiluMul *job) {
    pool_run(pool, silu_mul_task, job, job->rows);
    return true;
}

INLINE void rotate(void *to, long at, const float *x, const float *cos, const float *sin, long half, long type) {
    for (long i = 0; i < half; i++) {
        float low = x[i], high = x[half + i], c = cos[i], s = sin[i];
        narrow_one(to, at + i, low * c - high * s, type);
        narrow_one(to, at + half + i, high * c + low * s, type);
    }
}

INLINE void rope_and_cache_row(const RopeAndCache *job, long row, long type) {
    const long dim = job->dim, half = dim / 2, q_width = job->heads * dim, kv_width = job->kv_heads * dim;
    const float *q = job->qkv + row * (q_width + 2 * kv_width), *k = q + q_width, *v = k + kv_width;
    const float *cos = job->cos + row * half, *sin = job->sin + row * half;
    for (long at = 0; at < q_width; at += dim) rotate(job->out, row * q_width + at, q + at, cos, sin, half, FLOAT32);
    if (job->slots[row] < 0) return;
    long slot = job->slots[row] * kv_width;
    for (long at = 0; at < kv_width; at += dim) rotate(job->keys, slot + at, k + at, cos, sin, half, type);
    for (long i = 0; i < kv_width; i++) narrow_one(job->values, slot + i, v[i], type);
}

static void rope_and_cache_task(const void *argument, long row, int thread) {
    const RopeAndCache *job = argument;
    WITH_TYPE(job->type, rope_and_cache_row, job, row);
}

static bool rope_and_cache(Pool *pool, const RopeAndCache *job) {
    pool_run(pool, rope_and_cache_task, job, job->rows);
    return true;
}
