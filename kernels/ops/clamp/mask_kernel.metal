// clamp with a one-bit mask, in Metal. Thread i owns byte i, whose bit j is element 8 i + j.
// The launch defines Element as float, half or bfloat.

kernel void mask_forward(device const Element* x, device Element* y, device uchar* mask,
                         constant long& count, constant float& low, constant float& high,
                         constant float& first, constant float& last,
                         uint byte [[thread_position_in_grid]]) {
  uint bits = 0;
  for (uint j = 0, i = 8 * byte; j < 8 && i < uint(count); j++, i++) {
    float value = float(x[i]);
    y[i] = Element(clamp_scalar(value, low, high, first, last));
    bits |= uint(passes(value, low, high, first, last)) << j;
  }
  mask[byte] = uchar(bits);
}

kernel void mask_backward(device const Element* grad, device Element* grad_x,
                          device const uchar* mask, constant long& count,
                          uint byte [[thread_position_in_grid]]) {
  uint bits = mask[byte];
  for (uint j = 0, i = 8 * byte; j < 8 && i < uint(count); j++, i++) {
    grad_x[i] = (bits >> j & 1) ? grad[i] : Element(0.0f);
  }
}
