name: resnet18
repository: timm/resnet18.a1_in1k
size: 224
crop: 0.95
