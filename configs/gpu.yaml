# A full-sized dictionary on one GPU: sae train --config configs/gpu.yaml --out runs/gpt2-wide
model: openai-community/gpt2
layer: 5
data: HuggingFaceFW/fineweb-edu
data-config: sample-10BT
tokens: 500_000_000
width: 24576
l0: 48
device: cuda
