# zo-fed run --config configs/demo.yaml
#
# A small federation on the sentences that ship in the package; `make demo` runs it.
dataset: demo
large-model: distilbert/distilgpt2
method: fast
iterations: 20
eval-iterations: 4
