// The Huber loss in Metal. The traversal does the summing; a missing weight reads as 1.

float huber(float x, float target, float weight, float delta) {
  float error = fabs(x - target);
  return weight * (error < delta ? 0.5f * error * error : delta * (error - 0.5f * delta));
}

float3 huber_backward(float grad, float x, float target, float weight, float delta, float count) {
  // Divide here, in float32: 1 / count is 0 in float16 for a large enough tensor.
  grad = grad / count;
  float error = x - target;
  float slope = error < -delta ? -delta : error > delta ? delta : error;
  float grad_x = grad * weight * slope;
  return float3(grad_x, -grad_x, grad * huber(x, target, 1.0f, delta));
}
