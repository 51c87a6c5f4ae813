# zo-fed simulate --config configs/leaderboard/e2e-distilgpt2/zero-shot.yaml
label: zero-shot
dataset: e2e
large-model: distilbert/distilgpt2
iterations: 0
max-new-tokens: 1
eval-examples: 100
