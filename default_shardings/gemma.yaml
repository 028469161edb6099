# Gemma.
# Each value is the axis to split over the devices, or -1 to replicate. Matrices are [outputs, inputs].
# Scales and biases follow their weight. See docs/sharding.md.

embedder.weight: 0  # Also the head, which needs no sum when split by token.
output.weight: 0  # For fine-tunes that untie it.

# Heads are divided among the devices, and the output projection sums over them.
layers.*.self_attn.wq.weight: 0
layers.*.self_attn.wk.weight: 0
layers.*.self_attn.wv.weight: 0
layers.*.self_attn.o_proj.weight: 1

# The hidden layer stays on the device that computed it.
layers.*.mlp.gate_proj.weight: 0
layers.*.mlp.up_proj.weight: 0
layers.*.mlp.down_proj.weight: 1

layers.*.input_layernorm.weight: -1
layers.*.post_attention_layernorm.weight: -1
norm.weight: -1
