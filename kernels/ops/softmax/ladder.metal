// The steps from the plainest softmax to kernel.metal, for the rows of a contiguous float matrix.
// m is a row's maximum, and l is the sum of exp(x - m). Launch whole threadgroups of GROUP threads.
#include <metal_stdlib>
using namespace metal;

constant constexpr uint GROUP = 256;

// Every thread of the threadgroup calls this, and every one gets the sum.
inline float group_sum(float value, uint id, threadgroup float* scratch) {
  value = simd_sum(value);
  if (id % 32 == 0) scratch[id / 32] = value;
  threadgroup_barrier(mem_flags::mem_threadgroup);
  value = scratch[0];
  for (uint k = 1; k < GROUP / 32; k++) value += scratch[k];
  threadgroup_barrier(mem_flags::mem_threadgroup);
  return value;
}

inline float group_max(float value, uint id, threadgroup float* scratch) {
  value = simd_max(value);
  if (id % 32 == 0) scratch[id / 32] = value;
  threadgroup_barrier(mem_flags::mem_threadgroup);
  value = scratch[0];
  for (uint k = 1; k < GROUP / 32; k++) value = fmax(value, scratch[k]);
  threadgroup_barrier(mem_flags::mem_threadgroup);
  return value;
}

kernel void three_passes(device const float* x, device float* y, constant long& n,
                         uint row [[threadgroup_position_in_grid]],
                         uint id [[thread_position_in_threadgroup]]) {
  threadgroup float scratch[GROUP / 32];

  float m = -INFINITY;
  for (uint column = id; column < n; column += GROUP) m = fmax(m, x[row * n + column]);
  m = group_max(m, id, scratch);

  float l = 0.0f;
  for (uint column = id; column < n; column += GROUP) l += precise::exp(x[row * n + column] - m);
  l = group_sum(l, id, scratch);

  for (uint column = id; column < n; column += GROUP) {
    y[row * n + column] = precise::exp(x[row * n + column] - m) / l;
  }
}

// What to subtract before exp. While all is -inf, subtracting m would give NaN.
inline float shift_for(float m) {
  return m == -INFINITY ? 0.0f : m;
}

kernel void online(device const float* x, device float* y, constant long& n,
                   uint row [[threadgroup_position_in_grid]],
                   uint id [[thread_position_in_threadgroup]]) {
  threadgroup float scratch[GROUP / 32];

  float own_m = -INFINITY, own_l = 0.0f;
  for (uint column = id; column < n; column += GROUP) {
    float value = x[row * n + column];
    float new_m = fmax(own_m, value), shift = shift_for(new_m);
    own_l = own_l * precise::exp(own_m - shift) + precise::exp(value - shift);
    own_m = new_m;
  }
  float m = group_max(own_m, id, scratch);
  float l = group_sum(own_l * precise::exp(own_m - m), id, scratch);

  for (uint column = id; column < n; column += GROUP) {
    y[row * n + column] = precise::exp(x[row * n + column] - m) / l;
  }
}

constant constexpr uint PER_THREAD = 16;

// For rows of up to GROUP * PER_THREAD columns.
kernel void in_registers(device const float* x, device float* y, constant long& n,
                         uint row [[threadgroup_position_in_grid]],
                         uint id [[thread_position_in_threadgroup]]) {
  threadgroup float scratch[GROUP / 32];
  float values[PER_THREAD], m = -INFINITY, l = 0.0f;

  for (uint i = 0, column = id; i < PER_THREAD; i++, column += GROUP) {
    values[i] = column < n ? x[row * n + column] : -INFINITY;
    m = fmax(m, values[i]);
  }
  m = group_max(m, id, scratch);

  for (uint i = 0; i < PER_THREAD; i++) {
    values[i] = precise::exp(values[i] - m);
    l += values[i];
  }
  l = group_sum(l, id, scratch);

  for (uint i = 0, column = id; i < PER_THREAD; i++, column += GROUP) {
    if (column < n) y[row * n + column] = values[i] / l;
  }
}

// `width` threads share a row. It is a power of two, with n <= width <= 32.
kernel void many_rows(device const float* x, device float* y,
                      constant long& rows, constant long& n, constant long& width,
                      uint position [[thread_position_in_grid]]) {
  uint row = position / uint(width), column = position % uint(width);
  bool exists = row < rows && column < n;
  float value = exists ? x[row * n + column] : -INFINITY;

  float m = value;
  for (ushort distance = 1; distance < width; distance *= 2) {
    m = fmax(m, simd_shuffle_xor(m, distance));
  }
  float exponential = precise::exp(value - m), l = exponential;
  for (ushort distance = 1; distance < width; distance *= 2) {
    l += simd_shuffle_xor(l, distance);
  }
  if (exists) y[row * n + column] = exponential / l;
}

// A chunk is GROUP columns, one for each thread.
kernel void partials(device const float* x, device float* chunk_m, device float* chunk_l,
                     constant long& n, constant long& chunks,
                     uint group [[threadgroup_position_in_grid]],
                     uint id [[thread_position_in_threadgroup]]) {
  threadgroup float scratch[GROUP / 32];
  uint row = group / chunks, column = group % chunks * GROUP + id;
  float value = column < n ? x[row * n + column] : -INFINITY;
  float m = group_max(value, id, scratch);
  float l = group_sum(precise::exp(value - shift_for(m)), id, scratch);
  if (id == 0) {
    chunk_m[group] = m;
    chunk_l[group] = l;
  }
}

kernel void combine(device const float* x, device float* y,
                    device const float* chunk_m, device const float* chunk_l,
                    constant long& n, constant long& chunks,
                    uint group [[threadgroup_position_in_grid]],
                    uint id [[thread_position_in_threadgroup]]) {
  threadgroup float scratch[GROUP / 32];
  uint row = group / chunks, column = group % chunks * GROUP + id;
  uint first = row * chunks, last = first + chunks;

  float m = -INFINITY, l = 0.0f;
  for (uint k = first + id; k < last; k += GROUP) m = fmax(m, chunk_m[k]);
  m = group_max(m, id, scratch);
  for (uint k = first + id; k < last; k += GROUP) l += chunk_l[k] * precise::exp(chunk_m[k] - m);
  l = group_sum(l, id, scratch);

  if (column < n) y[row * n + column] = precise::exp(x[row * n + column] - m) / l;
}

kernel void backward(device const float* y, device const float* dy, device float* dx,
                     constant long& n, uint row [[threadgroup_position_in_grid]],
                     uint id [[thread_position_in_threadgroup]]) {
  threadgroup float scratch[GROUP / 32];
  float ys[PER_THREAD], dys[PER_THREAD], sum = 0.0f;

  for (uint i = 0, column = id; i < PER_THREAD; i++, column += GROUP) {
    ys[i] = column < n ? y[row * n + column] : 0.0f;
    dys[i] = column < n ? dy[row * n + column] : 0.0f;
    sum += dys[i] * ys[i];
  }
  sum = group_sum(sum, id, scratch);

  for (uint i = 0, column = id; i < PER_THREAD; i++, column += GROUP) {
    if (column < n) dx[row * n + column] = ys[i] * (dys[i] - sum);
  }
}
