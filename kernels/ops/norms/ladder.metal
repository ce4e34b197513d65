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
