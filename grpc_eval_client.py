"""The evaluator; the same as `zo-fed eval`.

python grpc_eval_client.py --config configs/sst2-opt-125m.yaml
"""

import sys

from zo_fed.cli import main

if __name__ == "__main__":
    main(["eval", *sys.argv[1:]])
