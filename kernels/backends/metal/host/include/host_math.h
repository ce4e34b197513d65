// Metal's maths, computed by the C library. Metal has no expm1, erf, log1p or hypot.
#pragma once
#include "host_vector.h"

#define INFINITY __builtin_inff()
#define HUGE_VALF INFINITY
#define NAN __builtin_nanf("")
#define FLT_MAX 3.402823466e+38f
#define MAXFLOAT FLT_MAX
#define FLT_MIN 1.175494351e-38f
#define FLT_EPSILON 1.192092896e-7f
#define INT_MAX 2147483647
#define INT_MIN (-INT_MAX - 1)
#define UINT_MAX 4294967295u
#define LONG_MAX 9223372036854775807l
#define LONG_MIN (-LONG_MAX - 1)
#define M_E_F 2.718281828459f
#define M_LOG2E_F 1.442695040889f
#define M_LOG10E_F 0.434294481903f
#define M_LN2_F 0.693147180560f
#define M_LN10_F 2.302585092994f
#define M_PI_F 3.141592653590f
#define M_PI_2_F 1.570796326795f
#define M_PI_4_F 0.785398163397f
#define M_1_PI_F 0.318309886184f
#define M_2_PI_F 0.636619772368f
#define M_2_SQRTPI_F 1.128379167096f
#define M_SQRT2_F 1.414213562373f
#define M_SQRT1_2_F 0.707106781187f

namespace host {
// The type that a function works in. Metal overloads its functions for each type, which makes a
// call that mixes types, such as max(x, 0) on a float, ambiguous. A bfloat is taken as a float.
template <class T> struct promote { typedef T type; };
template <> struct promote<bfloat> { typedef float type; };
template <class A, class B> struct match : vector_result<A, B> {};
template <class A> struct match<A, A> { typedef A type; };
template <class A, class B = A>
using Common = typename match<typename promote<A>::type, typename promote<B>::type>::type;
template <class A, class B = A>
using Real = If<real<Element<Common<A, B>>>, Common<A, B>>;

// The CPU flushes subnormals in arithmetic, but not where the C library or a selection moves bits.
template <class T> inline T flush(T a) { return a; }
inline float flush(float a) {
  uint bits = as_type<uint>(a);
  return as_type<float>(bits & 0x7f800000 ? bits : bits & 0x80000000);
}

template <class T> inline T smaller(T a, T b) { return flush(b < a || a != a ? b : a); }
template <class T> inline T larger(T a, T b) { return flush(b > a || a != a ? b : a); }
inline float power(float a, float b) { return flush(__builtin_powf(flush(a), flush(b))); }
inline float modulo(float a, float b) { return flush(__builtin_fmodf(flush(a), flush(b))); }
inline float angle(float a, float b) { return flush(__builtin_atan2f(flush(a), flush(b))); }
inline float quotient(float a, float b) { return a / b; }
template <class T> inline T magnitude(T a) { return a < 0 ? T(-a) : a; }
inline float magnitude(float a) { return __builtin_fabsf(a); }
inline half magnitude(half a) { return __builtin_fabsf(a); }
}  // namespace host

// In `formula`, x and y are one component of each argument.
#define HOST_UNARY(Result, name, formula)                         \
  template <class A, class V = host::Real<A>>                     \
  inline Result name(A a) {                                       \
    struct One { static auto of(float x) { return formula; } };   \
    HOST_EACH(Result, One::of(host::at(a, i)))                    \
  }
#define HOST_BINARY(Kind, name, function)                         \
  template <class A, class B, class V = host::Kind<A, B>>         \
  inline V name(A left, B right) {                                \
    V a = left, b = right;                                        \
    HOST_EACH(V, function(host::at(a, i), host::at(b, i)))        \
  }
#define HOST_LIBM(name) HOST_UNARY(V, name, host::flush(__builtin_##name##f(host::flush(x))))

namespace host {
namespace math {
HOST_LIBM(exp) HOST_LIBM(exp2) HOST_LIBM(log) HOST_LIBM(log2) HOST_LIBM(log10) HOST_LIBM(sqrt)
HOST_LIBM(sin) HOST_LIBM(cos) HOST_LIBM(tan) HOST_LIBM(asin) HOST_LIBM(acos) HOST_LIBM(atan)
HOST_LIBM(sinh) HOST_LIBM(cosh)
HOST_LIBM(floor) HOST_LIBM(ceil) HOST_LIBM(rint) HOST_LIBM(round) HOST_LIBM(trunc)
HOST_UNARY(V, fabs, magnitude(x))
HOST_UNARY(V, rsqrt, 1.0f / __builtin_sqrtf(x))
HOST_UNARY(V, sign, x > 0 ? 1.0f : x < 0 ? -1.0f : x == 0 ? flush(x) : 0.0f)
HOST_UNARY(V, saturate, smaller(larger(x, 0.0f), 1.0f))
HOST_UNARY(Mask<V>, isnan, x != x)
HOST_UNARY(Mask<V>, isinf, __builtin_fabsf(x) == INFINITY)
HOST_UNARY(Mask<V>, isfinite, __builtin_fabsf(x) < INFINITY)
HOST_UNARY(Mask<V>, signbit, as_type<int>(x) < 0)
HOST_BINARY(Real, pow, power)
HOST_BINARY(Real, fmod, modulo)
HOST_BINARY(Real, atan2, angle)
HOST_BINARY(Real, copysign, __builtin_copysignf)
HOST_BINARY(Real, divide, quotient)
HOST_BINARY(Real, fmin, smaller)
HOST_BINARY(Real, fmax, larger)
HOST_BINARY(Common, min, smaller)
HOST_BINARY(Common, max, larger)

template <class A, class V = Common<A>>
inline V abs(A value) {
  V a = value;
  HOST_EACH(V, magnitude(at(a, i)))
}
template <class A, class B, class C, class V = Common<Common<A, B>, C>>
inline V clamp(A x, B low, C high) { return min(max(V(x), V(low)), V(high)); }
template <class A, class B, class C, class V = Real<Real<A, B>, C>>
inline V mix(A x, B y, C t) { return V(x) + (V(y) - V(x)) * V(t); }
template <class A, class B, class C, class V = Real<Real<A, B>, C>>
inline V fma(A x, B y, C z) {
  V a = x, b = y, c = z;
  HOST_EACH(V, __builtin_fmaf(at(a, i), at(b, i), at(c, i)))
}
template <class A, class B, class V = Real<A>, If<integer<Element<B>>> = 0>
inline V ldexp(A x, B k) { HOST_EACH(V, flush(__builtin_ldexpf(flush(at(x, i)), at(k, i)))) }
template <class A, class V = Real<A>>
inline V frexp(A x, typename Shape<A>::template With<int>& k) {
  HOST_EACH(V, __builtin_frexpf(flush(at(x, i)), &at(k, i)))
}
}  // namespace math
}  // namespace host

namespace metal {
using namespace host::math;

// On a Mac, tanh is reported to overflow to NaN above about 44 unless it is precise::tanh.
HOST_UNARY(V, tanh, x > 44.0f ? NAN : __builtin_tanhf(host::flush(x)))

namespace fast {
using namespace host::math;
using metal::tanh;
}  // namespace fast

namespace precise {
using namespace host::math;
HOST_LIBM(tanh)
}  // namespace precise

template <class A, class B, class C, class V = typename host::match<A, B>::type>
inline V select(A if_false, B if_true, C condition) {
  static_assert(host::width<C> == 1 || host::width<C> == host::width<V>, "lengths differ");
  V a = if_false, b = if_true;
  HOST_EACH(V, host::at(condition, i) ? host::at(b, i) : host::at(a, i))
}
template <class T, int N, host::If<host::real<T>> = 0>
inline T dot(vec<T, N> a, vec<T, N> b) {
  T sum = a[0] * b[0];
  for (int i = 1; i < N; i++) sum += a[i] * b[i];
  return sum;
}
template <class T, int N>
inline T length(vec<T, N> a) { return sqrt(dot(a, a)); }
template <int N>
inline bool any(vec<bool, N> a) { return a[0] || a[1] || a[N - 2] || a[N - 1]; }
template <int N>
inline bool all(vec<bool, N> a) { return !any(!a); }
}  // namespace metal
