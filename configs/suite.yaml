# Every block of GPT-2 from one pass: sae train --config configs/suite.yaml --data TEXT --out runs/gpt2-suite
model: openai-community/gpt2
layer: all
site: [resid]
width: 6144
l0: 32
