// The elementwise traversals. The launcher defines INPUTS, OUTPUTS, the types Value and Scalar,
// and CALL, which applies the op's function to an array of inputs and the scalars.

namespace traversal {

constant constexpr uint PER_THREAD = 4;

// Every operand is one run of T in the same order, so the index is the offset.
template <typename T>
inline void dense(device void* thread* buffers, uint count, constant Scalar* scalars, uint id) {
  uint start = id * PER_THREAD;
  uint mine = min(PER_THREAD, count - start);
  Value x[PER_THREAD][INPUTS];
  // All loads come before the first store, so that they can be in flight together.
  for (uint i = 0; i < PER_THREAD; i++) {
    for (int k = 0; k < INPUTS; k++) {
      if (i < mine) x[i][k] = Value(read<T>(buffers[k], start + i));
    }
  }
  for (uint i = 0; i < PER_THREAD; i++) {
    if (i < mine) {
      Value y[OUTPUTS];
      unpack(CALL(x[i], scalars), y);
      for (int k = 0; k < OUTPUTS; k++) write(buffers[INPUTS + k], start + i, T(y[k]));
    }
  }
}

// Any dtypes: load the inputs at `offsets`, and compute the outputs there.
inline void evaluate(device void* thread* buffers, constant long* table, constant Scalar* scalars,
                     thread const long* offsets, thread Value* y) {
  Value x[INPUTS];
  for (int k = 0; k < INPUTS; k++) {
    x[k] = in_dtype(load<Value>(buffers[k], offsets[k], operand(table, k)), table[DTYPE]);
  }
  unpack(CALL(x, scalars), y);
}

}  // namespace traversal

#define DENSE(T)                                                                       \
  kernel void traverse_dense_##T(BUFFERS, constant long* table, constant Scalar* scalars, \
                                 uint id [[thread_position_in_grid]]) {                \
    device void* buffers[] = ALL_BUFFERS;                                              \
    traversal::dense<T>(buffers, uint(table[traversal::COUNT]), scalars, id);                \
  }

kernel void traverse_strided(BUFFERS, constant long* table, constant Scalar* scalars,
                             uint id [[thread_position_in_grid]]) {
  device void* buffers[] = ALL_BUFFERS;
  long offsets[INPUTS + OUTPUTS] = {};
  traversal::advance(offsets, id, table, 0, int(table[traversal::RANK]));
  Value y[OUTPUTS];
  traversal::evaluate(buffers, table, scalars, offsets, y);
  for (int k = INPUTS; k < INPUTS + OUTPUTS; k++) {
    traversal::store(buffers[k], offsets[k], y[k - INPUTS], traversal::operand(table, k));
  }
}
