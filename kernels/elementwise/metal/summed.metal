// Some outputs keep only the first KEPT_DIMS dimensions, and sum over the others: a broadcast's
// gradient. A thread owns one kept element and every SHARE-th term of its sum, and writes a partial
// sum. Other outputs are stored as usual.
kernel void traverse_summed(BUFFERS, constant long* table, constant Scalar* scalars,
                            constant long& kept, constant long& terms_are_neighbours,
                            uint id [[thread_position_in_grid]]) {
  using namespace traversal;
  device void* buffers[] = ALL_BUFFERS;
  uint splits = uint(table[SHARE]), terms = uint(table[COUNT] / kept);
  // Neighbouring threads read neighbouring elements, whichever of the two those are.
  uint own = terms_are_neighbours ? id / splits : id % uint(kept);
  uint split = terms_are_neighbours ? id % splits : id / uint(kept);

  long starts[INPUTS + OUTPUTS] = {};
  advance(starts, own, table, 0, int(table[KEPT_DIMS]));
  float sums[OUTPUTS] = {};
  for (uint term = split; term < terms; term += splits) {
    long offsets[INPUTS + OUTPUTS];
    for (int k = 0; k < INPUTS + OUTPUTS; k++) offsets[k] = starts[k];
    advance(offsets, term, table, int(table[KEPT_DIMS]), int(table[RANK]));
    float y[OUTPUTS];
    evaluate(buffers, table, scalars, offsets, y);
    for (int k = INPUTS; k < INPUTS + OUTPUTS; k++) {
      sums[k - INPUTS] += y[k - INPUTS];
      if (!operand(table, k)[SUMMED]) store(buffers[k], offsets[k], y[k - INPUTS], operand(table, k));
    }
  }
  for (int k = INPUTS; k < INPUTS + OUTPUTS; k++) {
    constant long* fields = operand(table, k);
    if (fields[SUMMED]) store(buffers[k], long(split) * kept + starts[k], sums[k - INPUTS], fields);
  }
}
