// softmax and log_softmax in Metal. m is a row's maximum, and l is the sum of exp(x - m).
//
// In front of this file go helpers.metal, which describes the layouts, and typedefs for the dtypes
// of the input (In), the output (Out) and the output's gradient (Grad).

// Rows that fit stay in registers from the load to the store. `width` threads share a row, so a
// threadgroup takes one long row or many short ones.
kernel void softmax_fits(device const In* x, device Out* y,
                         constant long* x_layout, constant long* y_layout,
                         constant long& rows, constant long& n, constant long& width,
                         constant long& take_log,
                         uint position [[thread_position_in_grid]],
                         uint id [[thread_position_in_threadgroup]]) {
  threadgroup float scratch[GROUP / 32];
  uint row = position / uint(width), lane = position % uint(width);
  uint length = row < rows ? uint(n) : 0;  // A thread with no row still joins the reductions.
  long x_row = row_offset(row, x_layout), y_row = row_offset(row, y_layout);

  float values[PER_THREAD];
  float m = -INFINITY;
  for (uint i = 0, column = lane; i < PER_THREAD && column < length; i++, column += width) {
    values[i] = float(x[x_row + column_offset(column, x_layout)]);
    m = fmax(m, values[i]);
  }
  m = row_max(m, width, id, scratch);

  float l = 0.0f;
  for (uint i = 0, column = lane; i < PER_THREAD && column < length; i++, column += width) {
    l += precise::exp(values[i] - m);
  }
  l = row_sum(l, width, id, scratch);

  for (uint i = 0, column = lane; i < PER_THREAD && column < length; i++, column += width) {
    float result = take_log ? values[i] - m - precise::log(l) : precise::exp(values[i] - m) / l;
    y[y_row + column_offset(column, y_layout)] = Out(result);
  }
}

// The running maximum and sum of exponentials of some of a row's elements.
struct Running {
  float m, l;
};

// What to subtract before exp. While all is -inf, subtracting m would give NaN.
inline float shift_for(float m) {
  return m == -INFINITY ? 0.0f : m;
}

// The online softmax. Each sum is relative to its own maximum: rescale both to the higher, and add.
inline Running combine(Running a, Running b) {
  float m = fmax(a.m, b.m), shift = shift_for(m);
  return {m, a.l * precise::exp(a.m - shift) + b.l * precise::exp(b.m - shift)};
}

// The same rule for all the threads of a threadgroup at once.
inline Running combine_threads(Running own, uint id, threadgroup float* scratch) {
  float m = row_max(own.m, GROUP, id, scratch);
  return {m, row_sum(own.l * precise::exp(own.m - shift_for(m)), GROUP, id, scratch)};
}

// The first pass: this thread's part of the columns from `first` up to `last`.
inline Running reduce_chunk(device const In* x_row, constant long* x_layout, uint first, uint last,
                            uint id) {
  Running own = {-INFINITY, 0.0f};
  for (uint column = first + id; column < last; column += GROUP) {
    // One element is its own maximum, and its sum is exp(0).
    own = combine(own, Running{float(x_row[column_offset(column, x_layout)]), 1.0f});
  }
  return own;
}

// For rows that are split across threadgroups: store each chunk's m and l.
kernel void softmax_partials(device const In* x, device Running* partials, constant long* x_layout,
                             constant long& n, constant long& splits, constant long& chunk,
                             uint group [[threadgroup_position_in_grid]],
                             uint id [[thread_position_in_threadgroup]]) {
  threadgroup float scratch[GROUP / 32];
  uint row = group / splits, first = group % splits * chunk, last = min(first + chunk, n);
  Running own = reduce_chunk(x + row_offset(row, x_layout), x_layout, first, last, id);
  Running all = combine_threads(own, id, scratch);
  if (id == 0) partials[group] = all;
}

// Longer rows are read twice. If they are split, softmax_partials has made the first pass.
kernel void softmax_loop(device const In* x, device Out* y, device const Running* partials,
                         constant long* x_layout, constant long* y_layout,
                         constant long& n, constant long& splits, constant long& chunk,
                         constant long& take_log,
                         uint group [[threadgroup_position_in_grid]],
                         uint id [[thread_position_in_threadgroup]]) {
  threadgroup float scratch[GROUP / 32];
  uint row = group / splits, first = group % splits * chunk, last = min(first + chunk, n);
  x += row_offset(row, x_layout);
  y += row_offset(row, y_layout);

  Running own = {-INFINITY, 0.0f};
  if (splits == 1) {
    own = reduce_chunk(x, x_layout, first, last, id);
  } else {
    for (uint k = id; k < splits; k += GROUP) own = combine(own, partials[row * splits + k]);
  }
  Running all = combine_threads(own, id, scratch);

  for (uint column = first + id; column < last; column += GROUP) {
    float shifted = float(x[column_offset(column, x_layout)]) - all.m;
    float result = take_log ? shifted - precise::log(all.l) : precise::exp(shifted) / all.l;
    y[column_offset(column, y_layout)] = Out(result);
  }
}

// Backward has the shape of forward: one sum over the row, then a value for each element.
inline float term(float y, float dy, bool take_log) {
  return take_log ? dy : dy * y;
}

inline float gradient(float y, float dy, float total, bool take_log) {
  return take_log ? dy - precise::exp(y) * total : y * (dy - total);
}

kernel void softmax_backward_fits(device const Out* y, device const Grad* dy, device In* dx,
                                  constant long* y_layout, constant long* dy_layout,
                                  constant long* dx_layout,
                                  constant long& rows, constant long& n, constant long& width,
                                  constant long& take_log,
                                  uint position [[thread_position_in_grid]],
                                  uint id [[thread_position_in_threadgroup]]) {
  threadgroup float scratch[GROUP / 32];
  uint row = position / uint(width), lane = position % uint(width);
  uint length = row < rows ? uint(n) : 0;
  long y_row = row_offset(row, y_layout), dy_row = row_offset(row, dy_layout);

  float ys[PER_THREAD], dys[PER_THREAD];
  float total = 0.0f;
  for (uint i = 0, column = lane; i < PER_THREAD && column < length; i++, column += width) {
    ys[i] = float(y[y_row + column_offset(column, y_layout)]);
    dys[i] = float(dy[dy_row + column_offset(column, dy_layout)]);
    total += term(ys[i], dys[i], take_log);
  }
  total = row_sum(total, width, id, scratch);

  long dx_row = row_offset(row, dx_layout);
  for (uint i = 0, column = lane; i < PER_THREAD && column < length; i++, column += width) {
    dx[dx_row + column_offset(column, dx_layout)] = In(gradient(ys[i], dys[i], total, take_log));
  }
}

// Backward's first pass: this thread's part of the sum, from `first` up to `last`.
inline float sum_chunk(device const Out* y_row, device const Grad* dy_row, constant long* y_layout,
                       constant long* dy_layout, uint first, uint last, uint id, bool take_log) {
  float total = 0.0f;
  for (uint column = first + id; column < last; column += GROUP) {
    float y = float(y_row[column_offset(column, y_layout)]);
    total += term(y, float(dy_row[column_offset(column, dy_layout)]), take_log);
  }
  return total;
}

kernel void softmax_backward_partials(device const Out* y, device const Grad* dy,
                                      device float* partials,
                                      constant long* y_layout, constant long* dy_layout,
                                      constant long& n, constant long& splits, constant long& chunk,
                                      constant long& take_log,
                                      uint group [[threadgroup_position_in_grid]],
                                      uint id [[thread_position_in_threadgroup]]) {
  threadgroup float scratch[GROUP / 32];
  uint row = group / splits, first = group % splits * chunk, last = min(first + chunk, n);
  y += row_offset(row, y_layout);
  dy += row_offset(row, dy_layout);
  float total = sum_chunk(y, dy, y_layout, dy_layout, first, last, id, take_log);
  total = row_sum(total, GROUP, id, scratch);
  if (id == 0) partials[group] = total;
}

kernel void softmax_backward_loop(device const Out* y, device const Grad* dy, device In* dx,
                                  device const float* partials, constant long* y_layout,
                                  constant long* dy_layout, constant long* dx_layout,
                                  constant long& n, constant long& splits, constant long& chunk,
                                  constant long& take_log,
                                  uint group [[threadgroup_position_in_grid]],
                                  uint id [[thread_position_in_threadgroup]]) {
  threadgroup float scratch[GROUP / 32];
  uint row = group / splits, first = group % splits * chunk, last = min(first + chunk, n);
  y += row_offset(row, y_layout);
  dy += row_offset(row, dy_layout);
  dx += row_offset(row, dx_layout);

  float total = 0.0f;
  if (splits == 1) {
    total = sum_chunk(y, dy, y_layout, dy_layout, first, last, id, take_log);
  } else {
    for (uint k = id; k < splits; k += GROUP) total += partials[row * splits + k];
  }
  total = row_sum(total, GROUP, id, scratch);

  for (uint column = first + id; column < last; column += GROUP) {
    float result = gradient(float(y[column_offset(column, y_layout)]),
                            float(dy[column_offset(column, dy_layout)]), total, take_log);
    dx[column_offset(column, dx_layout)] = In(result);
  }
}
