// What whole Metal kernels share: offsets from strides, and reductions across threads.
#include <metal_stdlib>
using namespace metal;

constant constexpr uint GROUP = 256;      // The threads in a threadgroup.
constant constexpr uint PER_THREAD = 16;  // The values of a row that one thread keeps in registers.

// A row kernel sees a tensor as rows and columns, each of which may span several dimensions. The
// tensor's layout is a list: how many dimensions the rows span, how many the columns span, and
// then a size and a stride for each of them, fastest first. For a contiguous M by N matrix it is
// {1, 1, M, N, N, 1}.

// Division is the costly step, so it is done in 32 bits, and not at all for one dimension.
inline long offset_of(uint index, constant long* dims, long count) {
  long offset = 0;
  for (long dim = 0; dim + 1 < count; dim++) {
    uint size = uint(dims[2 * dim]);
    offset += long(index % size) * dims[2 * dim + 1];
    index /= size;
  }
  return offset + long(index) * dims[2 * count - 1];
}

// Where a row starts.
inline long row_offset(uint row, constant long* layout) {
  return offset_of(row, layout + 2, layout[0]);
}

// How far a column lies from the start of its row.
inline long column_offset(uint column, constant long* layout) {
  return offset_of(column, layout + 2 + 2 * layout[0], layout[1]);
}

// In the two reductions below, each `width` neighbouring threads of a threadgroup share a row, and
// every one of them gets that row's result. `width` is a power of two, `id` is the thread's number
// in its threadgroup, and `scratch` has a float for each SIMD group. Every thread must make the
// call, even one that has no row, because they wait for each other.

inline float row_sum(float value, uint width, uint id, threadgroup float* scratch) {
  // Within a SIMD group, threads swap values through their registers.
  for (uint distance = 1; distance < min(width, 32u); distance *= 2) {
    value += simd_shuffle_xor(value, ushort(distance));
  }
  if (width <= 32) return value;
  // SIMD groups meet in threadgroup memory.
  if (id % 32 == 0) scratch[id / 32] = value;
  threadgroup_barrier(mem_flags::mem_threadgroup);
  uint first = id / width * (width / 32);
  value = scratch[first];
  for (uint k = 1; k < width / 32; k++) value += scratch[first + k];
  threadgroup_barrier(mem_flags::mem_threadgroup);  // The next reduction overwrites `scratch`.
  return value;
}

inline float row_max(float value, uint width, uint id, threadgroup float* scratch) {
  for (uint distance = 1; distance < min(width, 32u); distance *= 2) {
    value = fmax(value, simd_shuffle_xor(value, ushort(distance)));
  }
  if (width <= 32) return value;
  if (id % 32 == 0) scratch[id / 32] = value;
  threadgroup_barrier(mem_flags::mem_threadgroup);
  uint first = id / width * (width / 32);
  value = scratch[first];
  for (uint k = 1; k < width / 32; k++) value = fmax(value, scratch[first + k]);
  threadgroup_barrier(mem_flags::mem_threadgroup);
  return value;
}
