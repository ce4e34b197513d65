// cross_entropy in Metal: loss = sum over the classes of q * (m - x + log l).
//
// m is the row's largest logit, l is the sum of exp(x - m), and q is a class's weight times its
// smoothed target probability. The target is a class index or a row of probabilities, as its dtype
// says. For an index, q is `smoothing / n` of every weight, plus the rest at that one class.
// Forward saves m, l and the sum of q for backward.
//
// In front of this file go helpers.metal, which describes the layouts, and typedefs for the dtypes
// of the logits (Logit), the target (Target), the class weights (Weight) and the loss (Loss).

constant constexpr bool INDEXED = is_integral_v<Target>;

struct Problem {
  long rows, n, ignore_index, has_weight;
};

// What every kernel here takes first. Without class weights, that buffer is never touched.
#define INPUTS                                                                               \
  device const Logit *x, device const Target *target, device const Weight *weight,           \
      constant long *x_layout, constant long *target_layout, constant long *weight_layout,   \
      constant Problem &problem, constant float &smoothing
#define PASS_INPUTS x, target, weight, x_layout, target_layout, weight_layout, problem, smoothing

// One class of one row: its logit, its weight, and its smoothed target without the one class.
struct Class {
  float x, weight, p;
};

inline Class load_class(INPUTS, uint row, uint column) {
  Class c = {float(x[row_offset(row, x_layout) + column_offset(column, x_layout)]), 1.0f,
             smoothing / float(problem.n)};
  if (problem.has_weight) c.weight = float(weight[column_offset(column, weight_layout)]);
  if (!INDEXED) {
    long at = row_offset(row, target_layout) + column_offset(column, target_layout);
    c.p += (1.0f - smoothing) * float(target[at]);
  }
  return c;
}

// The online softmax of some classes, with their sums of q and of q * (m - x).
struct Running {
  float m, l, q_sum, distance;
};

// What to subtract before exp. While all is -inf, subtracting m would give NaN.
inline float shift_for(float m) {
  return m == -INFINITY ? 0.0f : m;
}

// The same classes, measured from a higher maximum. Each is then that much further from it.
inline Running raised(Running r, float m) {
  float shift = shift_for(m);
  return {m, r.l * precise::exp(r.m - shift), r.q_sum, r.distance + r.q_sum * (shift - shift_for(r.m))};
}

inline Running combine(Running a, Running b) {
  float m = fmax(a.m, b.m);
  a = raised(a, m);
  b = raised(b, m);
  return {m, a.l + b.l, a.q_sum + b.q_sum, a.distance + b.distance};
}

// The same rule for the `width` threads that share a row.
inline Running combine_threads(Running own, uint width, uint id, threadgroup float* scratch) {
  own = raised(own, row_max(own.m, width, id, scratch));
  own.l = row_sum(own.l, width, id, scratch);
  own.q_sum = row_sum(own.q_sum, width, id, scratch);
  own.distance = row_sum(own.distance, width, id, scratch);
  return own;
}

// This thread's part of a row: every width-th class from `first` up to `last`.
inline Running reduce_chunk(INPUTS, uint row, uint first, uint last, uint width) {
  Running own = {-INFINITY, 0.0f, 0.0f, 0.0f};
  for (uint column = first; column < last; column += width) {
    Class c = load_class(PASS_INPUTS, row, column);
    float q = c.weight * c.p;
    own = combine(own, Running{c.x, 1.0f, q, q * (shift_for(c.x) - c.x)});
  }
  return own;
}

// For rows that are split across threadgroups: store what each chunk adds up to.
kernel void cross_entropy_partials(INPUTS, device Running* partials,
                                   constant long& splits, constant long& chunk,
                                   uint group [[threadgroup_position_in_grid]],
                                   uint id [[thread_position_in_threadgroup]]) {
  threadgroup float scratch[GROUP / 32];
  uint row = group / splits, first = group % splits * chunk, last = min(first + chunk, problem.n);
  Running own = reduce_chunk(PASS_INPUTS, row, first + id, last, GROUP);
  Running all = combine_threads(own, GROUP, id, scratch);
  if (id == 0) partials[group] = all;
}

// The loss as its definition has it, from one more pass over the row.
inline float term_by_term(INPUTS, uint row, Running all) {
  float loss = 0.0f;
  for (uint column = 0; column < problem.n; column++) {
    Class c = load_class(PASS_INPUTS, row, column);
    loss += c.weight * c.p * (all.m - c.x + precise::log(all.l));
  }
  return loss;
}

// Store each row's loss, or with `reduce` this threadgroup's sums of the losses and their weights.
// The logits are read once: here, by `width` threads a row, or by cross_entropy_partials.
kernel void cross_entropy_rows(INPUTS, device Loss* losses, device float2* sums, device float* stats,
                               device const Running* partials,
                               constant long* losses_layout, constant long* stats_layout,
                               constant long& width, constant long& splits, constant long& reduce,
                               uint position [[thread_position_in_grid]],
                               uint id [[thread_position_in_threadgroup]]) {
  threadgroup float scratch[GROUP / 32];
  uint row = position / uint(width), lane = position % uint(width);
  bool exists = row < problem.rows;  // A thread with no row still joins the reductions.

  Running own = {-INFINITY, 0.0f, 0.0f, 0.0f};
  if (exists && splits == 1) {
    own = reduce_chunk(PASS_INPUTS, row, lane, problem.n, width);
  } else if (exists) {
    for (uint k = lane; k < splits; k += width) own = combine(own, partials[row * splits + k]);
  }
  Running all = combine_threads(own, width, id, scratch);

  float loss = 0.0f, row_weight = 0.0f;
  if (exists && lane == 0) {
    row_weight = 1.0f;
    if (!INDEXED || smoothing > 0.0f) loss = all.distance + all.q_sum * precise::log(all.l);
    // An infinite q makes one of those two parts inf * 0, where their sum need not be NaN.
    if (isinf(all.q_sum)) loss = term_by_term(PASS_INPUTS, row, all);
    if (INDEXED) {
      // A kernel cannot raise, so an index out of range makes its row NaN.
      long index = long(target[row_offset(row, target_layout)]);
      Class c = {0.0f, NAN, 0.0f};
      if (index >= 0 && index < problem.n) c = load_class(PASS_INPUTS, row, uint(index));
      loss += (1.0f - smoothing) * c.weight * (all.m - c.x + precise::log(all.l));
      all.q_sum += (1.0f - smoothing) * c.weight;
      row_weight = c.weight;
      if (index == problem.ignore_index) loss = row_weight = 0.0f;
    }
    device float* saved = stats + row_offset(row, stats_layout);
    saved[0] = all.m;
    saved[1] = all.l;
    saved[2] = all.q_sum;
    if (!reduce) losses[row_offset(row, losses_layout)] = Loss(loss);
  }
  if (reduce) {
    loss = row_sum(loss, GROUP, id, scratch);
    row_weight = row_sum(row_weight, GROUP, id, scratch);
    if (id == 0) sums[position / GROUP] = float2(loss, row_weight);
  }
}

// One threadgroup adds up `count` pairs of sums. For a mean it divides, and saves the divisor.
kernel void cross_entropy_reduce(device const float2* sums, device Loss* result,
                                 device float* divisor, constant long& count, constant long& mean,
                                 uint id [[thread_position_in_threadgroup]]) {
  threadgroup float scratch[GROUP / 32];
  float2 own = float2(0.0f);
  for (uint k = id; k < count; k += GROUP) own += sums[k];
  float loss = row_sum(own.x, GROUP, id, scratch), weight = row_sum(own.y, GROUP, id, scratch);
  if (id != 0) return;
  result[0] = Loss(mean ? loss / weight : loss);
  if (mean) divisor[0] = weight;
}

// What backward takes next: the loss's gradient, and what forward saved.
#define SAVED                                                                                \
  device const Loss *grads, device const float *stats, device const float *divisor,          \
      constant long *grads_layout, constant long *stats_layout, constant long &mean
#define PASS_SAVED grads, stats, divisor, grads_layout, stats_layout, mean

struct Row {
  float grad, m, l, q_sum;
};

inline Row load_row(SAVED, uint row) {
  float grad = float(grads[row_offset(row, grads_layout)]);
  device const float* saved = stats + row_offset(row, stats_layout);
  return {mean ? grad / divisor[0] : grad, saved[0], saved[1], saved[2]};
}

// Backward has no sum along a row, so each logit gets its own thread, which rebuilds the
// probability from two saved numbers.
kernel void cross_entropy_backward(INPUTS, SAVED, device Logit* dx, device Target* dtarget,
                                   constant long* dx_layout, constant long* dtarget_layout,
                                   constant long& wants_dx, constant long& wants_dtarget,
                                   uint position [[thread_position_in_grid]]) {
  uint row = position / uint(problem.n), column = position % uint(problem.n);
  Row r = load_row(PASS_SAVED, row);
  Class c = load_class(PASS_INPUTS, row, column);
  bool ignored = false;
  if (INDEXED) {
    long index = long(target[row_offset(row, target_layout)]);
    if (index == long(column)) c.p += 1.0f - smoothing;
    ignored = index == problem.ignore_index;
  }
  if (wants_dx) {
    float result = r.grad * (precise::exp(c.x - r.m) * (r.q_sum / r.l) - c.weight * c.p);
    dx[row_offset(row, dx_layout) + column_offset(column, dx_layout)] = Logit(ignored ? 0.0f : result);
  }
  if (wants_dtarget) {
    float result = r.grad * (r.m - c.x + precise::log(r.l)) * c.weight * (1.0f - smoothing);
    dtarget[row_offset(row, dtarget_layout) + column_offset(column, dtarget_layout)] = Target(result);
  }
}

// With probabilities as the target, the class weights have a gradient: a sum down each column,
// which `width` threads share.
kernel void class_weight_gradient(INPUTS, SAVED, device Weight* dweight, constant long& width,
                                  uint position [[thread_position_in_grid]],
                                  uint id [[thread_position_in_threadgroup]]) {
  threadgroup float scratch[GROUP / 32];
  uint column = position / uint(width), lane = position % uint(width);
  float sum = 0.0f;
  for (uint row = lane; row < problem.rows && column < problem.n; row += width) {
    Row r = load_row(PASS_SAVED, row);
    Class c = load_class(PASS_INPUTS, row, column);
    sum += r.grad * (r.m - c.x + precise::log(r.l)) * c.p;
  }
  sum = row_sum(sum, width, id, scratch);
  if (lane == 0 && column < problem.n) dweight[column] = Weight(sum);
}
