"""Run `python -m MODULE …`, then print its peak resident megabytes.

A child's peak starts from its parent's, so this go-between must stay small: it imports no torch.
"""

import resource
import subprocess
import sys

if __name__ == "__main__":
    status = subprocess.run([sys.executable, "-m", *sys.argv[1:]]).returncode
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    print(peak / 1e6 if sys.platform == "darwin" else peak * 1024 / 1e6)
    sys.exit(status)
