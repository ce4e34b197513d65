"""With this folder on PYTHONPATH, Python on Linux behaves as on a Mac: see `make test-as-mac`."""

import traceback

try:
    import mac

    mac.install()
except Exception:
    # Python would print the error and go on, and the tests would then pass without the stand-in.
    traceback.print_exc()
    raise SystemExit(1) from None
