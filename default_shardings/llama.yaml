# Llama 2 and 3.
# Each value is the axis to split over the devices, or -1 to replicate. Matrices are [outputs, inputs].
# Scales and biases follow their weight. See docs/sharding.md.

tok_embeddings.weight: 1
output.weight: 0  # A head that is tied to the embedding gives its axis to both.

# Heads are divided among the devices, and the output projection sums over them.
layers.*.attention.wq.weight: 0
layers.*.attention.wk.weight: 0
layers.*.attention.wv.weight: 0
layers.*.attention.wo.weight: 1

# The hidden layer stays on the device that computed it.
layers.*.feed_forward.w1.weight: 0
layers.*.feed_forward.w3.weight: 0
layers.*.feed_forward.w2.weight: 1

layers.*.attention_norm.weight: -1
layers.*.ffn_norm.weight: -1
norm.weight: -1
