# TransUNet (Chen et al., 2021): a transformer over a ResNet's map, then a U-Net decoder with the ResNet's skip
# connections, trained with cross-entropy and Dice.
# Departs from the paper: the transformer starts at random, with sincos positions, and only ResNet-50 is pretrained;
# the last doubling is of the logits; Dice is taken for each image, over the classes in it; AdamW, not SGD; crops in
# the place of rotations; RGB images, not volumes. We have not run it at full size.
base: setr-naive
model:
  image: {kind: timm, name: resnet50.a1_in1k, pretrained: true}
  head: {kind: cascaded, width: 512}
  preprocess: {size: 224}
loss: {dice: 1}
train: {steps: 14000, batch_size: 24, eval_every: 1000}
optim: {lr: 0.0001, head_lr_scale: 3}
