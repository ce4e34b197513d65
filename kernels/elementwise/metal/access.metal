// Loads and stores for any dtype and strides. A kernel gets bare buffers, so the launcher
// describes them in a table of integers. Every thread takes the same branch of each switch.

// The operands, inputs first. Buffers that an op does not use repeat one that it does.
#define BUFFERS                                                                        \
  device void *b0, device void *b1, device void *b2, device void *b3, device void *b4, \
      device void *b5, device void *b6
#define ALL_BUFFERS {b0, b1, b2, b3, b4, b5, b6}

namespace traversal {

// launcher.py writes these codes and this table in the same order.
enum Format { F32, F16, BF16, BOOL, U8, I8, I16, I32, I64, C64, ABSENT };
enum Header { COUNT, DTYPE, DIVISOR, RANK, KEPT_DIMS, SHARE, SIZES };
enum Field { FORMAT, NEGATED, CONJUGATED, SUMMED, STRIDES };

inline constant long* operand(constant long* table, int k) {
  return table + SIZES + table[RANK] + k * (STRIDES + table[RANK]);
}

// Add to each operand's offset that of `index`, counted over dimensions first to last - 1.
// Division is the costly step, so it is done in 32 bits, and not at all for one dimension.
inline void advance(thread long* offsets, uint index, constant long* table, int first, int last) {
  for (int dim = first; dim < last; dim++) {
    uint place = index;
    if (dim + 1 < last) {
      uint size = uint(table[SIZES + dim]);
      index /= size;
      place -= index * size;
    }
    for (int k = 0; k < INPUTS + OUTPUTS; k++) {
      offsets[k] += long(place) * operand(table, k)[STRIDES + dim];
    }
  }
}

template <typename T>
inline T read(device void* buffer, long offset) {
  return static_cast<device T*>(buffer)[offset];
}

template <typename T>
inline void write(device void* buffer, long offset, T value) {
  static_cast<device T*>(buffer)[offset] = value;
}

template <typename V>
inline V load(device void* buffer, long offset, constant long* fields) {
  V value = V(0);
  switch (int(fields[FORMAT])) {
    case F32: value = V(read<float>(buffer, offset)); break;
    case F16: value = V(float(read<half>(buffer, offset))); break;
    case BF16: value = V(float(read<bfloat>(buffer, offset))); break;
    case BOOL:
    case U8: value = V(read<uchar>(buffer, offset)); break;
    case I8: value = V(read<char>(buffer, offset)); break;
    case I16: value = V(read<short>(buffer, offset)); break;
    case I32: value = V(read<int>(buffer, offset)); break;
    case I64: value = V(read<long>(buffer, offset)); break;
    case ABSENT: value = V(1); break;
  }
  return fields[NEGATED] ? -value : value;
}

inline float2 with_signs(float2 z, constant long* fields) {
  return float2(fields[NEGATED] ? -z.x : z.x, fields[NEGATED] != fields[CONJUGATED] ? -z.y : z.y);
}

template <>
inline float2 load<float2>(device void* buffer, long offset, constant long* fields) {
  return with_signs(read<float2>(buffer, offset), fields);
}

template <typename V>
inline void store(device void* buffer, long offset, V value, constant long* fields) {
  V real = fields[NEGATED] ? -value : value;
  switch (int(fields[FORMAT])) {
    case F32: write(buffer, offset, float(real)); break;
    case F16: write(buffer, offset, half(float(real))); break;
    case BF16: write(buffer, offset, bfloat(float(real))); break;
    case BOOL: write(buffer, offset, uchar(real != V(0))); break;
    case U8: write(buffer, offset, uchar(long(real))); break;
    case I8: write(buffer, offset, char(long(real))); break;
    case I16: write(buffer, offset, short(long(real))); break;
    case I32: write(buffer, offset, int(long(real))); break;
    case I64: write(buffer, offset, long(real)); break;
    case C64: write(buffer, offset, with_signs(float2(float(value), 0.0f), fields)); break;
  }
}

inline void store(device void* buffer, long offset, float2 z, constant long* fields) {
  if (fields[FORMAT] == C64) {
    write(buffer, offset, with_signs(z, fields));
  } else {
    store(buffer, offset, fields[FORMAT] == BOOL ? fabs(z.x) + fabs(z.y) : z.x, fields);
  }
}

// Convert an input to the op's dtype, because that is where PyTorch decides its branches.
inline float in_dtype(float value, long dtype) {
  return dtype == F16 ? float(half(value)) : dtype == BF16 ? float(bfloat(value)) : value;
}

inline long in_dtype(long value, long dtype) {
  switch (int(dtype)) {
    case U8: return uchar(value);
    case I8: return char(value);
    case I16: return short(value);
    case I32: return int(value);
  }
  return value;
}

inline float2 in_dtype(float2 value, long) { return value; }

// A function returns one value, or a vector with one float for each output.
template <typename V>
inline void unpack(V result, thread V* outputs) {
  outputs[0] = result;
}

inline void unpack(float2 result, thread float* outputs) {
  for (int k = 0; k < 2; k++) outputs[k] = result[k];
}

inline void unpack(float3 result, thread float* outputs) {
  for (int k = 0; k < 3; k++) outputs[k] = result[k];
}

}  // namespace traversal
