# MDETR's own decoder and losses, at the demo's size. The rate is constant, so a score does not depend on `steps`.
base: demo-mdetr
model:
  head: {encoder_layers: 2, anchors: none, refine: false, deformable: false, denoising: 0, scoring: soft_token}
  phrases: 4
loss: {token: 1}
train: {steps: 12000, save_every: 0, eval_every: 100}
optim: {warmup: 100, schedule: constant}
eval:
  unseen-scenes: {data: "scenes:refs-test:150"}
