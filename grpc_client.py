"""One client; the same as `zo-fed client`.

python grpc_client.py --config configs/sst2-opt-125m.yaml
"""

import sys

from zo_fed.cli import main

if __name__ == "__main__":
    main(["client", *sys.argv[1:]])
