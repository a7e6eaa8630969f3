"""`make bench`: the named benchmarks, or all, in turn. Keep the machine otherwise idle."""

import subprocess
import sys

NAMES = """against_trl peak credit coordinator store sharing asynchrony balance deltas
saving browsers sites tasks sandbox viewer agent"""

failed = False
for name in sys.argv[1:] or NAMES.split():
    print(f"\n== {name}", flush=True)
    failed |= bool(subprocess.run([sys.executable, "-u", "-m", f"benchmarks.{name}"]).returncode)
sys.exit(failed)
