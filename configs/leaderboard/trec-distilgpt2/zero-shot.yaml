# zo-fed simulate --config configs/leaderboard/trec-distilgpt2/zero-shot.yaml
label: zero-shot
dataset: trec
large-model: distilbert/distilgpt2
iterations: 0
