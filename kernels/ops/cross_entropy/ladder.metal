// The lower rungs of cross_entropy's ladder, for contiguous 2-D float logits and class indices.
// They take none of the options, and a target out of range makes its row's loss NaN.
#include <metal_stdlib>
using namespace metal;

constant constexpr uint GROUP = 256;  // The threads in a threadgroup.

// The running max and the sum of exponentials of some logits.
struct Running {
  float m, l;
};

inline Running combine(Running a, Running b) {
  float m = fmax(a.m, b.m);
  float shift = m == -INFINITY ? 0.0f : m;  // -inf minus -inf would be NaN.
  return {m, a.l * precise::exp(a.m - shift) + b.l * precise::exp(b.m - shift)};
}

// Combine within each SIMD group, and then across them. Every thread gets the result.
inline Running combine_threads(Running own, uint id, threadgroup Running* scratch) {
  for (ushort k = 1; k < 32; k *= 2) {
    own = combine(own, Running{simd_shuffle_xor(own.m, k), simd_shuffle_xor(own.l, k)});
  }
  if (id % 32 == 0) scratch[id / 32] = own;
  threadgroup_barrier(mem_flags::mem_threadgroup);
  Running all = scratch[0];
  for (uint k = 1; k < GROUP / 32; k++) all = combine(all, scratch[k]);
  return all;
}

// One threadgroup finds m and l of the n logits that start at x, in one pass.
inline Running reduce(device const float* x, long n, uint id, threadgroup Running* scratch) {
  Running own = {-INFINITY, 0.0f};
  for (long column = id; column < n; column += GROUP) own = combine(own, Running{x[column], 1.0f});
  return combine_threads(own, id, scratch);
}

// The logit of the row's right class, or NaN if there is no such class.
inline float target_logit(device const float* x, device const long* target, uint row, long n) {
  long t = target[row];
  return t >= 0 && t < n ? x[row * n + t] : NAN;
}

kernel void stored_forward(device const float* x, device const long* target, device float* losses,
                           device float* log_p, constant long& n,
                           uint row [[threadgroup_position_in_grid]],
                           uint id [[thread_position_in_threadgroup]]) {
  threadgroup Running scratch[GROUP / 32];
  Running r = reduce(x + row * n, n, id, scratch);
  float log_l = precise::log(r.l);
  if (id == 0) losses[row] = r.m - target_logit(x, target, row, n) + log_l;
  for (long column = id; column < n; column += GROUP) {
    log_p[row * n + column] = x[row * n + column] - r.m - log_l;
  }
}

kernel void stored_backward(device const float* log_p, device const long* target,
                            device const float* grad, device float* dx, constant long& n,
                            uint row [[threadgroup_position_in_grid]],
                            uint id [[thread_position_in_threadgroup]]) {
  for (long column = id; column < n; column += GROUP) {
    float p = precise::exp(log_p[row * n + column]);
    dx[row * n + column] = grad[row] * (column == target[row] ? p - 1.0f : p);
  }
}

kernel void rebuilt_forward(device const float* x, device const long* target, device float* losses,
                            device Running* stats, constant long& n,
                            uint row [[threadgroup_position_in_grid]],
                            uint id [[thread_position_in_threadgroup]]) {
  threadgroup Running scratch[GROUP / 32];
  Running r = reduce(x + row * n, n, id, scratch);
  if (id != 0) return;
  losses[row] = r.m - target_logit(x, target, row, n) + precise::log(r.l);
  stats[row] = r;
}

// Rebuild one probability from its logit, and return that logit's gradient.
inline float gradient(float x, Running r, bool is_target, float grad) {
  float p = precise::exp(x - r.m) / r.l;
  return grad * (is_target ? p - 1.0f : p);
}

kernel void rebuilt_backward(device const float* x, device const long* target,
                             device const Running* stats, device const float* grad,
                             device float* dx, constant long& n,
                             uint row [[threadgroup_position_in_grid]],
                             uint id [[thread_position_in_threadgroup]]) {
  for (long column = id; column < n; column += GROUP) {
    long at = row * n + column;
    dx[at] = gradient(x[at], stats[row], column == target[row], grad[row]);
  }
}

// The grid is n threads wide and has a line for each row.
kernel void blockwise_backward(device const float* x, device const long* target,
                               device const Running* stats, device const float* grad,
                               device float* dx, constant long& n,
                               uint2 position [[thread_position_in_grid]]) {
  long row = position.y, column = position.x, at = row * n + column;
  dx[at] = gradient(x[at], stats[row], column == target[row], grad[row]);
}

// The offsets [first, last) of a row's aligned body, and the offset of thread id's element at the
// row's ends, if it has one. The tensor itself must start on a 16-byte boundary.
struct Peeled {
  long first, last, end;
  bool exists;
};

inline Peeled peel(long row, long n, uint id) {
  long start = row * n, stop = start + n;
  long first = (start + 3) / 4 * 4, last = max(stop / 4 * 4, first);
  long end = start + id;
  if (end >= first) end += last - first;  // Jump over the body.
  return {first, last, end, end < stop};
}

kernel void peeled_forward(device const float* x, device const long* target, device float* losses,
                           device Running* stats, constant long& n,
                           uint row [[threadgroup_position_in_grid]],
                           uint id [[thread_position_in_threadgroup]]) {
  threadgroup Running scratch[GROUP / 32];
  Peeled p = peel(row, n, id);
  Running own = {p.exists ? x[p.end] : -INFINITY, p.exists ? 1.0f : 0.0f};
  for (long at = p.first + 4 * id; at < p.last; at += 4 * GROUP) {
    float4 four = *(device const float4*)(x + at);
    for (int k = 0; k < 4; k++) own = combine(own, Running{four[k], 1.0f});
  }
  Running r = combine_threads(own, id, scratch);
  if (id != 0) return;
  losses[row] = r.m - target_logit(x, target, row, n) + precise::log(r.l);
  stats[row] = r;
}

// Each line of the grid has a thread for every four logits, and at least six for the ends.
kernel void peeled_backward(device const float* x, device const long* target,
                            device const Running* stats, device const float* grad,
                            device float* dx, constant long& n,
                            uint2 position [[thread_position_in_grid]]) {
  long row = position.y, hit = row * n + target[row];
  Peeled p = peel(row, n, position.x);
  if (p.exists) dx[p.end] = gradient(x[p.end], stats[row], p.end == hit, grad[row]);
  long at = p.first + 4 * long(position.x);
  if (at >= p.last) return;
  float4 four = *(device const float4*)(x + at);
  for (int k = 0; k < 4; k++) four[k] = gradient(four[k], stats[row], at + k == hit, grad[row]);
  *(device float4*)(dx + at) = four;
}
