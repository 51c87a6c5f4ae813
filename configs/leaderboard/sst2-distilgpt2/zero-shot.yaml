# zo-fed simulate --config configs/leaderboard/sst2-distilgpt2/zero-shot.yaml
label: zero-shot
dataset: sst2
large-model: distilbert/distilgpt2
iterations: 0
