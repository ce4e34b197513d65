// What comes before every op's source: the standard library, and what it lacks.
#include <metal_stdlib>
using namespace metal;

namespace maths {

// exp(x) - 1. Near zero the subtraction would cancel every digit, so sum the series there.
inline float expm1(float x) {
  float series = x * (1.0f / 40320);
  series = (series + 1.0f / 5040) * x;
  series = (series + 1.0f / 720) * x;
  series = (series + 1.0f / 120) * x;
  series = (series + 1.0f / 24) * x;
  series = (series + 1.0f / 6) * x;
  series = (series + 0.5f) * x;
  series = (series + 1.0f) * x;
  return fabs(x) < 0.5f ? series : precise::exp(x) - 1.0f;
}

// s and s (1 - s), from an exponential that cannot overflow and with no 1 - s to cancel.
inline float2 sigmoid_and_slope(float x) {
  float small = precise::exp(-fabs(x));
  float large = 1.0f / (1.0f + small);
  return float2(x < 0.0f ? small * large : large, small * large * large);
}

// The standard normal distribution function Phi(x) and its density. They share one exp.
// The polynomial is the fit that ../triton/maths.py describes.
inline float2 normal(float x) {
  float bell = precise::exp(-0.5f * x * x);
  float t = 1.0f / (1.0f + 0.25f * fabs(x));
  float tail = t * 0.0256158316f;
  tail = (tail - 0.152172619f) * t;
  tail = (tail + 0.29455394f) * t;
  tail = (tail - 0.203678716f) * t;
  tail = (tail + 0.200073267f) * t;
  tail = (tail + 0.0337516335f) * t;
  tail = (tail + 0.103506811f) * t;
  tail = (tail + 0.0985548518f) * t;
  tail = (tail + 0.0997949741f) * t;
  return float2(x < 0.0f ? tail * bell : 1.0f - tail * bell, bell * 0.3989422804f);
}

}  // namespace maths
