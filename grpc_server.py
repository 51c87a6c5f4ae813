"""The master alone; the same as `zo-fed master`.

python grpc_server.py --config configs/sst2-opt-125m.yaml
"""

import sys

from zo_fed.cli import main

if __name__ == "__main__":
    main(["master", *sys.argv[1:]])
