// The lower rungs of layer_norm in Metal, for contiguous float rows with a weight and a bias.
#include <metal_stdlib>
using namespace metal;

// A threadgroup of 256 threads keeps a row of up to 4,096 values in its registers.
constant constexpr uint GROUP = 256;
constant constexpr uint PER_THREAD = 16;

// Every thread of the threadgroup must call this, and every thread gets the sum.
inline float group_sum(float value, uint id, threadgroup float* scratch) {
  value = simd_sum(value);
  if (id % 32 == 0) scratch[id / 32] = value;
  threadgroup_barrier(mem_flags::mem_threadgroup);
  float sum = 0.0f;
  for (uint k = 0; k < GROUP / 32; k++) sum += scratch[k];
  threadgroup_barrier(mem_flags::mem_threadgroup);  // The next call overwrites `scratch`.
  return sum;
}

kernel void forward_kernel(device const float* x, device const float* weight,
                           device const float* bias, device float* y,
                           device float* means, device float* rstds,
                           constant long& n, constant float& eps,
                           uint row [[threadgroup_position_in_grid]],
                           uint id [[thread_position_in_threadgroup]]) {
  threadgroup float scratch[GROUP / 32];
  float values[PER_THREAD], sum = 0.0f, squares = 0.0f;
  for (uint i = 0, column = id; i < PER_THREAD && column < n; i++, column += GROUP) {
    values[i] = x[row * n + column];
    sum += values[i];
  }
  float mean = group_sum(sum, id, scratch) / float(n);

  for (uint i = 0, column = id; i < PER_THREAD && column < n; i++, column += GROUP) {
    values[i] -= mean;
    squares += values[i] * values[i];
  }
  float rstd = 1.0f / precise::sqrt(group_sum(squares, id, scratch) / float(n) + eps);
  if (id == 0) {
    means[row] = mean;
    rstds[row] = rstd;
  }

  for (uint i = 0, column = id; i < PER_THREAD && column < n; i++, column += GROUP) {
    y[row * n + column] = values[i] * rstd * weight[column] + bias[column];
  }
}

kernel void terms_kernel(device const float* x, device const float* weight,
                         device const float* means, device const float* rstds,
                         device const float* dy, device float* dx, device float* terms,
                         constant long& n,
                         uint row [[threadgroup_position_in_grid]],
                         uint id [[thread_position_in_threadgroup]]) {
  threadgroup float scratch[GROUP / 32];
  float mean = means[row], rstd = rstds[row];
  float x_hat[PER_THREAD], h[PER_THREAD], sum_h = 0.0f, sum_h_x_hat = 0.0f;
  for (uint i = 0, column = id; i < PER_THREAD && column < n; i++, column += GROUP) {
    float incoming = dy[row * n + column];
    x_hat[i] = (x[row * n + column] - mean) * rstd;
    h[i] = incoming * weight[column];
    sum_h += h[i];
    sum_h_x_hat += h[i] * x_hat[i];
    terms[row * n + column] = incoming * x_hat[i];
  }
  float mean_h = group_sum(sum_h, id, scratch) / float(n);
  float mean_h_x_hat = group_sum(sum_h_x_hat, id, scratch) / float(n);
  for (uint i = 0, column = id; i < PER_THREAD && column < n; i++, column += GROUP) {
    dx[row * n + column] = rstd * (h[i] - mean_h - x_hat[i] * mean_h_x_hat);
  }
}

kernel void column_sums_kernel(device const float* terms, device float* sums,
                               constant long& rows, constant long& n,
                               uint column [[thread_position_in_grid]]) {
  float sum = 0.0f;
  for (long row = 0; row < rows; row++) sum += terms[row * n + column];
  sums[column] = sum;
}

kernel void atomics_kernel(device const float* x, device const float* weight,
                           device const float* means, device const float* rstds,
                           device const float* dy, device float* dx,
                           device atomic_float* dweight, device atomic_float* dbias,
                           constant long& n,
                           uint row [[threadgroup_position_in_grid]],
                           uint id [[thread_position_in_threadgroup]]) {
  threadgroup float scratch[GROUP / 32];
  float mean = means[row], rstd = rstds[row];
  float x_hat[PER_THREAD], h[PER_THREAD], sum_h = 0.0f, sum_h_x_hat = 0.0f;
  for (uint i = 0, column = id; i < PER_THREAD && column < n; i++, column += GROUP) {
    float incoming = dy[row * n + column];
    x_hat[i] = (x[row * n + column] - mean) * rstd;
    h[i] = incoming * weight[column];
    sum_h += h[i];
    sum_h_x_hat += h[i] * x_hat[i];
    // region atomic_adds
    atomic_fetch_add_explicit(dweight + column, incoming * x_hat[i], memory_order_relaxed);
    atomic_fetch_add_explicit(dbias + column, incoming, memory_order_relaxed);
    // endregion
  }
  float mean_h = group_sum(sum_h, id, scratch) / float(n);
  float mean_h_x_hat = group_sum(sum_h_x_hat, id, scratch) / float(n);
  for (uint i = 0, column = id; i < PER_THREAD && column < n; i++, column += GROUP) {
    dx[row * n + column] = rstd * (h[i] - mean_h - x_hat[i] * mean_h_x_hat);
  }
}

kernel void resident_kernel(device const float* x, device const float* weight,
                            device const float* means, device const float* rstds,
                            device const float* dy, device float* dx,
                            device float* dweight, device float* dbias,
                            constant long& rows, constant long& n,
                            uint group [[threadgroup_position_in_grid]],
                            uint groups [[threadgroups_per_grid]],
                            uint id [[thread_position_in_threadgroup]]) {
  threadgroup float scratch[GROUP / 32];
  float own_dweight[PER_THREAD] = {}, own_dbias[PER_THREAD] = {};

  for (long row = group; row < rows; row += groups) {
    float mean = means[row], rstd = rstds[row];
    float x_hat[PER_THREAD], h[PER_THREAD], sum_h = 0.0f, sum_h_x_hat = 0.0f;
    for (uint i = 0, column = id; i < PER_THREAD && column < n; i++, column += GROUP) {
      float incoming = dy[row * n + column];
      x_hat[i] = (x[row * n + column] - mean) * rstd;
      h[i] = incoming * weight[column];
      sum_h += h[i];
      sum_h_x_hat += h[i] * x_hat[i];
      own_dweight[i] += incoming * x_hat[i];
      own_dbias[i] += incoming;
    }
    float mean_h = group_sum(sum_h, id, scratch) / float(n);
    float mean_h_x_hat = group_sum(sum_h_x_hat, id, scratch) / float(n);
    for (uint i = 0, column = id; i < PER_THREAD && column < n; i++, column += GROUP) {
      dx[row * n + column] = rstd * (h[i] - mean_h - x_hat[i] * mean_h_x_hat);
    }
  }

  for (uint i = 0, column = id; i < PER_THREAD && column < n; i++, column += GROUP) {
    dweight[group * n + column] = own_dweight[i];
    dbias[group * n + column] = own_dbias[i];
  }
}

// Loads one thread's share of a row into its registers.
inline void load_row(device const float* row, long n, uint id, thread float* values) {
  for (uint i = 0, column = id; i < PER_THREAD && column < n; i++, column += GROUP) {
    values[i] = row[column];
  }
}

kernel void pipelined_kernel(device const float* x, device const float* weight,
                             device const float* means, device const float* rstds,
                             device const float* dy, device float* dx,
                             device float* dweight, device float* dbias,
                             constant long& rows, constant long& n,
                             uint group [[threadgroup_position_in_grid]],
                             uint groups [[threadgroups_per_grid]],
                             uint id [[thread_position_in_threadgroup]]) {
  threadgroup float scratch[GROUP / 32];
  float own_dweight[PER_THREAD] = {}, own_dbias[PER_THREAD] = {};

  // region load_ahead
  float next_x[PER_THREAD], next_dy[PER_THREAD];
  if (group < rows) {
    load_row(x + group * n, n, id, next_x);
    load_row(dy + group * n, n, id, next_dy);
  }
  for (long row = group; row < rows; row += groups) {
    float mean = means[row], rstd = rstds[row];
    float x_hat[PER_THREAD], h[PER_THREAD], sum_h = 0.0f, sum_h_x_hat = 0.0f;
    for (uint i = 0, column = id; i < PER_THREAD && column < n; i++, column += GROUP) {
      x_hat[i] = (next_x[i] - mean) * rstd;
      h[i] = next_dy[i] * weight[column];
      sum_h += h[i];
      sum_h_x_hat += h[i] * x_hat[i];
      own_dweight[i] += next_dy[i] * x_hat[i];
      own_dbias[i] += next_dy[i];
    }
    if (row + groups < rows) {  // Nothing needs these values until the next turn of the loop.
      load_row(x + (row + groups) * n, n, id, next_x);
      load_row(dy + (row + groups) * n, n, id, next_dy);
    }
    float mean_h = group_sum(sum_h, id, scratch) / float(n);
    float mean_h_x_hat = group_sum(sum_h_x_hat, id, scratch) / float(n);
    for (uint i = 0, column = id; i < PER_THREAD && column < n; i++, column += GROUP) {
      dx[row * n + column] = rstd * (h[i] - mean_h - x_hat[i] * mean_h_x_hat);
    }
  }
  // endregion

  for (uint i = 0, column = id; i < PER_THREAD && column < n; i++, column += GROUP) {
    dweight[group * n + column] = own_dweight[i];
    dbias[group * n + column] = own_dbias[i];
  }
}

// Rows that do not fit in registers. Each is cut into `splits` chunks of `chunk` columns, and a
// threadgroup loops over one chunk.

struct Moments {
  float count, mean, m2;
};

// Chan's rule. If b is one element, this is Welford's algorithm.
inline Moments combine(Moments a, Moments b) {
  float gap = b.mean - a.mean, share = b.count / (a.count + b.count);
  return {a.count + b.count, a.mean + gap * share, a.m2 + b.m2 + gap * gap * a.count * share};
}

// The same rule for all the threads of a threadgroup at once.
inline Moments combine_threads(Moments own, uint id, threadgroup float* scratch) {
  float count = group_sum(own.count, id, scratch);
  float mean = group_sum(own.count * own.mean, id, scratch) / count;
  float gap = own.mean - mean;
  return {count, mean, group_sum(own.m2 + own.count * gap * gap, id, scratch)};
}

kernel void chunk_moments_kernel(device const float* x, device Moments* partials,
                                 constant long& n, constant long& splits, constant long& chunk,
                                 uint group [[threadgroup_position_in_grid]],
                                 uint id [[thread_position_in_threadgroup]]) {
  threadgroup float scratch[GROUP / 32];
  long row = group / splits, first = group % splits * chunk, last = min(first + chunk, n);
  Moments own = {};
  for (long column = first + id; column < last; column += GROUP) {
    own = combine(own, Moments{1.0f, x[row * n + column], 0.0f});
  }
  Moments all = combine_threads(own, id, scratch);
  if (id == 0) partials[group] = all;
}

kernel void chunk_forward_kernel(device const float* x, device const float* weight,
                                 device const float* bias, device float* y,
                                 device float* means, device float* rstds,
                                 device const Moments* partials, constant float& eps,
                                 constant long& n, constant long& splits, constant long& chunk,
                                 uint group [[threadgroup_position_in_grid]],
                                 uint id [[thread_position_in_threadgroup]]) {
  threadgroup float scratch[GROUP / 32];
  long row = group / splits, first = group % splits * chunk, last = min(first + chunk, n);
  Moments own = {};
  for (long k = id; k < splits; k += GROUP) own = combine(own, partials[row * splits + k]);
  Moments all = combine_threads(own, id, scratch);
  float rstd = 1.0f / precise::sqrt(all.m2 / float(n) + eps);
  if (first + id == 0) {
    means[row] = all.mean;
    rstds[row] = rstd;
  }

  for (long column = first + id; column < last; column += GROUP) {
    y[row * n + column] = (x[row * n + column] - all.mean) * rstd * weight[column] + bias[column];
  }
}

kernel void chunk_sums_kernel(device const float* x, device const float* weight,
                              device const float* means, device const float* rstds,
                              device const float* dy, device float2* partials,
                              constant long& n, constant long& splits, constant long& chunk,
                              uint group [[threadgroup_position_in_grid]],
                              uint id [[thread_position_in_threadgroup]]) {
  threadgroup float scratch[GROUP / 32];
  long row = group / splits, first = group % splits * chunk, last = min(first + chunk, n);
  float mean = means[row], rstd = rstds[row], sum_h = 0.0f, sum_h_x_hat = 0.0f;
  for (long column = first + id; column < last; column += GROUP) {
    float h = dy[row * n + column] * weight[column];
    sum_h += h;
    sum_h_x_hat += h * (x[row * n + column] - mean) * rstd;
  }
  sum_h = group_sum(sum_h, id, scratch);
  sum_h_x_hat = group_sum(sum_h_x_hat, id, scratch);
  if (id == 0) partials[group] = float2(sum_h, sum_h_x_hat);
}

kernel void chunk_terms_kernel(device const float* x, device const float* weight,
                               device const float* means, device const float* rstds,
                               device const float* dy, device float* dx, device float* terms,
                               device const float2* partials,
                               constant long& n, constant long& splits, constant long& chunk,
                               uint group [[threadgroup_position_in_grid]],
                               uint id [[thread_position_in_threadgroup]]) {
  threadgroup float scratch[GROUP / 32];
  long row = group / splits, first = group % splits * chunk, last = min(first + chunk, n);
  float2 sums = float2(0.0f);
  for (long k = id; k < splits; k += GROUP) sums += partials[row * splits + k];
  float mean_h = group_sum(sums.x, id, scratch) / float(n);
  float mean_h_x_hat = group_sum(sums.y, id, scratch) / float(n);

  float mean = means[row], rstd = rstds[row];
  for (long column = first + id; column < last; column += GROUP) {
    float incoming = dy[row * n + column], x_hat = (x[row * n + column] - mean) * rstd;
    dx[row * n + column] = rstd * (incoming * weight[column] - mean_h - x_hat * mean_h_x_hat);
    terms[row * n + column] = incoming * x_hat;
  }
}
