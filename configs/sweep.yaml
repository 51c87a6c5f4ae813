# zo-fed sweep configs/sweep.yaml
#
# Two methods over three seeds, on the demo's sentences. A list gives a run for each value.
dataset: demo
large-model: distilbert/distilgpt2
method: [rge, fast]
seed: [1, 2, 3]
iterations: 20
eval-iterations: 4
