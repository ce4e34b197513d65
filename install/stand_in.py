"""The wheel's `kernels`. It lies outside site-packages' top level, which is Hugging Face's."""

from op_by_op.alias import redirect

redirect()
