// The reduction: each threadgroup sums SHARE results into one partial sum. No atomics, so the order
// of the additions never varies.
kernel void traverse_total(BUFFERS, constant long* table, constant Scalar* scalars,
                           uint group [[threadgroup_position_in_grid]],
                           uint id [[thread_position_in_threadgroup]],
                           uint threads [[threads_per_threadgroup]]) {
  device void* buffers[] = ALL_BUFFERS;
  threadgroup float partials[32];
  uint start = group * uint(table[traversal::SHARE]);
  uint end = min(start + uint(table[traversal::SHARE]), uint(table[traversal::COUNT]));

  float sum = 0.0f;
  for (uint index = start + id; index < end; index += threads) {
    long offsets[INPUTS + OUTPUTS] = {};
    traversal::advance(offsets, index, table, 0, int(table[traversal::RANK]));
    float term;
    traversal::evaluate(buffers, table, scalars, offsets, &term);
    sum += term;
  }
  sum = simd_sum(sum);  // Across the 32 threads of a SIMD group, in registers.
  if (id % 32 == 0) partials[id / 32] = sum;
  threadgroup_barrier(mem_flags::mem_threadgroup);
  if (id == 0) {
    for (uint k = 1; k < threads / 32; k++) sum += partials[k];
    sum /= float(table[traversal::DIVISOR]);
    traversal::store(buffers[INPUTS], group, sum, traversal::operand(table, INPUTS));
  }
}
