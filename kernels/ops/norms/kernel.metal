// rms_norm and layer_norm in Metal. A missing weight reads as 1, and a missing bias as 0.

float inverse_deviation(float squares, Element e) {
  return 1.0f / precise::sqrt(squares / float(e.length) + e.scalars[0]);
}

float4 rms_norm_summarize(Element e) {
  return float4(e.inputs[0] * e.inputs[0]);
}

Statistics rms_norm_conclude(Element e, float4 stats) {
  return {{inverse_deviation(stats.x, e)}};
}

float rms_norm_finish(Element e, Statistics stats) {
  float x = e.inputs[0], weight = e.inputs[1];
  return x * stats.value[0] * weight;
}

float4 rms_norm_backward_summarize(Element e) {
  float x = e.inputs[0], weight = e.inputs[1], grad = e.inputs[2], rstd = e.inputs[3];
  return float4(grad * weight * (x * rstd));
}

float3 rms_norm_backward_finish(Element e, Statistics stats) {
  float x = e.inputs[0], weight = e.inputs[1], grad = e.inputs[2], rstd = e.inputs[3];
  float unit = x * rstd;
  float scale = stats.value[0] / float(e.length);
  return float3(rstd * (grad * weight - unit * scale), grad * unit, grad);
}

// (count, mean, rest, squares). The true mean is mean + rest, finer than one float.
float4 layer_norm_summarize(Element e) {
  return float4(1.0f, e.inputs[0], 0.0f, 0.0f);
}

// Join two stretches: the gap between their means adds to the squared deviations.
float4 layer_norm_merge(float4 a, float4 b) {
  float count = a.x + b.x;
  float gap = (b.y - a.y) + (b.z - a.z);
  float rest = a.z + gap * (b.x / count);
  float mean = a.y + rest;
  return float4(count, mean, rest - (mean - a.y), a.w + b.w + gap * (a.x * b.x / count) * gap);
}

Statistics layer_norm_conclude(Element e, float4 stats) {
  return {{inverse_deviation(stats.w, e), stats.y, stats.z}};
}

float layer_norm_finish(Element e, Statistics stats) {
  float x = e.inputs[0], weight = e.inputs[1], bias = e.inputs[2];
  float rstd = stats.value[0], mean = stats.value[1], rest = stats.value[2];
  return (x - mean - rest) * rstd * weight + bias;
}

// In backward, the inputs are x, weight, grad, rstd, mean and rest.
float standardized(Element e) {
  return (e.inputs[0] - e.inputs[4] - e.inputs[5]) * e.inputs[3];
}

float4 layer_norm_backward_summarize(Element e) {
  float weight = e.inputs[1], grad = e.inputs[2];
  float h = grad * weight + 0.0f;
  return float4(h, h * standardized(e), 0.0f, 0.0f);
}

float3 layer_norm_backward_finish(Element e, Statistics stats) {
  float weight = e.inputs[1], grad = e.inputs[2], rstd = e.inputs[3], unit = standardized(e);
  float shift = stats.value[0] / float(e.length), scale = stats.value[1] / float(e.length);
  float h = grad * weight + 0.0f;  // Rounded as the sum rounded it, so that it cancels `shift`.
  return float3(rstd * (h - shift - unit * scale), grad * unit, grad);
}
