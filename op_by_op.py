"""In a checkout, loads the folder `kernels/` as `op_by_op`. A wheel has the folder by that name."""

import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

if __name__ == "__main__":
    from op_by_op.__main__ import main

    sys.exit(main())

spec = spec_from_file_location(__name__, Path(__file__).with_name("kernels") / "__init__.py")
assert spec and spec.loader
sys.modules[__name__] = module_from_spec(spec)
spec.loader.exec_module(sys.modules[__name__])
