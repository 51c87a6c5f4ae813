"""Master, clients and evaluator as local processes; the same as `zo-fed run`.

python run_grpc.py --config configs/sst2-opt-125m.yaml
"""

import sys

from zo_fed.cli import main

if __name__ == "__main__":
    main(["run", *sys.argv[1:]])
