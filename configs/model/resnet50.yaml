name: resnet50
repository: timm/resnet50.a1_in1k
size: 224
crop: 0.95
