# Fine-tunes a generative model, or any single stream, given as `init`, to write captions. The settings are ours.
# We have not run it at full size.
base: vilt-b32
loss: {masked_words: 0, matching: 0, transport: 0, captions: 1, word_share: 0.7}
train: {steps: 30000, batch_size: 256}
optim: {lr: 0.00003}
