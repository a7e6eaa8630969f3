"""`make bench`: the named benchmarks, or all, in turn. Keep the machine otherwise idle."""

import subprocess
import sys

NAMES = "asynchrony coordinator sharing deltas store browsers tasks sandbox viewer against_trl"

failed = False
for name in sys.argv[1:] or NAMES.split():
    print(f"\n== {name}", flush=True)
    failed |= bool(subprocess.run([sys.executable, "-m", f"benchmarks.{name}"]).returncode)
sys.exit(failed)
