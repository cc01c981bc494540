import copy
from pathlib import Path

import torch
from torchvision import datasets, io, models, ops, transforms, tv_tensors, utils
from torchvision.models.feature_extraction import create_feature_extractor
from torchvision.transforms import v2

from tools.libraries.pictures import picture

CLASSIFIERS = """
    resnet18 resnext50_32x4d mobilenet_v2 mobilenet_v3_small efficientnet_b0 squeezenet1_1
    shufflenet_v2_x0_5 densenet121 regnet_y_400mf mnasnet0_5 googlenet convnext_tiny swin_v2_t
"""
TRANSFORMS = {
    "Resize": [(25, 41)],
    "CenterCrop": [33],
    "RandomCrop": [40, 4],
    "RandomResizedCrop": [32],
    "RandomHorizontalFlip": [1],
    "Pad": [3, 0, "reflect"],
    "RandomRotation": [30],
    "RandomAffine": [20, (0.1, 0.1), (0.8, 1.2), 10, transforms.InterpolationMode.BILINEAR],
    "RandomPerspective": [0.5, 1],
    "ElasticTransform": [],
    "ColorJitter": [0.4, 0.4, 0.4, 0.1],
    "Grayscale": [3],
    "GaussianBlur": [5],
    "RandomAdjustSharpness": [2, 1],
    "RandomAutocontrast": [1],
    "RandomSolarize": [0.5, 1],
    "RandomErasing": [1],
    "Normalize": [[0.5] * 3, [0.2] * 3],
    "TenCrop": [20],
}


def _boxes(count, extent):
    corners = torch.rand(count, 2) * extent * 1.2 - extent * 0.2
    return torch.cat([corners, corners + torch.rand(count, 2) * extent / 2], 1)


def classifiers():
    for name in CLASSIFIERS.split():
        with torch.no_grad():
            yield name, models.get_model(name, num_classes=5).eval()(torch.randn(1, 3, 64, 64))
    vit = models.VisionTransformer(32, 8, 2, 2, 16, 32).eval()
    yield "vit", vit.encoder(torch.randn(1, 17, 16))


def segmentation():
    for name in "lraspp_mobilenet_v3_large", "deeplabv3_mobilenet_v3_large":
        yield name, models.get_model(name, weights_backbone=None).eval()(torch.randn(1, 3, 64, 64))


def features():
    extractor = create_feature_extractor(models.resnet18(), ["layer1", "layer3.0.relu"]).eval()
    yield "features", copy.deepcopy(extractor).eval()(torch.randn(1, 3, 32, 32))


def _mask_rcnn():
    backbone = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 8, 8), torch.nn.Tanh())
    backbone.out_channels = 8
    anchors = models.detection.rpn.AnchorGenerator(((16, 32),), ((0.5, 1, 2),))
    limits = {"box_detections_per_img": 5, "box_batch_size_per_image": 8}
    return models.detection.MaskRCNN(
        backbone, 3, min_size=64, max_size=96, rpn_anchor_generator=anchors, **limits
    )


def detection():
    with torch.no_grad():
        yield "mask r-cnn", _mask_rcnn().eval()([transforms.ToTensor()(picture())])


def train_detection():
    model, masks = _mask_rcnn(), (torch.rand(2, 60, 80) > 0.5).to(torch.uint8)
    boxes = torch.tensor([[5.0, 5, 30, 40], [30, 10, 70, 50]])
    target = {"boxes": boxes, "labels": torch.tensor([1, 2]), "masks": masks}
    losses = model([transforms.ToTensor()(picture())], [target])
    sum(losses.values()).backward()
    yield "losses", losses
    yield "gradient", model.backbone[0].weight.grad


def float_transforms():
    image = transforms.ToTensor()(picture())
    for module in transforms, v2:
        for name, arguments in TRANSFORMS.items():
            yield f"{module.__name__}.{name}", getattr(module, name)(*arguments)(image)


def byte_transforms():
    image = v2.ToImage()(picture())
    for mode in "bilinear", "bicubic", "nearest", "nearest-exact":
        for size in (25, 41), (70, 133):
            yield f"{mode} {size}", v2.Resize(size, transforms.InterpolationMode(mode))(image)
    yield "equalized", v2.functional.equalize(image)
    yield "posterized", v2.functional.posterize(image, 3)
    yield "floats", v2.ToDtype(torch.float32, scale=True)(image)
    for name in "RandAugment", "AutoAugment", "TrivialAugmentWide":
        yield name, v2.PILToTensor()(getattr(v2, name)()(picture()))
    # It truncates floats, so rounding moves about one byte in a thousand by 1.
    yield "AugMix", v2.PILToTensor()(v2.AugMix()(picture())).float().mean((1, 2))


def annotated_transforms():
    sample = {
        "image": v2.ToDtype(torch.float32, scale=True)(v2.ToImage()(picture())),
        "boxes": tv_tensors.BoundingBoxes(_boxes(5, 60), format="XYXY", canvas_size=(60, 80)),
        "masks": tv_tensors.Mask(torch.randint(2, (5, 60, 80), dtype=torch.uint8)),
        "labels": torch.arange(5),
    }
    steps = [v2.RandomZoomOut(p=1), v2.RandomIoUCrop(), v2.RandomHorizontalFlip(1), v2.Resize(32)]
    yield "sample", v2.Compose([*steps, v2.SanitizeBoundingBoxes()])(copy.deepcopy(sample))
    for mix in v2.CutMix, v2.MixUp:
        yield mix.__name__, mix(num_classes=4)(torch.rand(4, 3, 8, 8), torch.arange(4))


def folders():
    for label in "ab":
        Path(label).mkdir()
        picture().save(f"{label}/1.png")
    steps = transforms.Compose([transforms.RandomResizedCrop(16), transforms.ToTensor()])
    loader = torch.utils.data.DataLoader(datasets.ImageFolder(".", steps), 2, num_workers=1)
    yield "batch", (batch := next(iter(loader)))
    yield "grid", utils.make_grid(batch[0], normalize=True)


def box_operators():
    boxes, scores = _boxes(300, 50), torch.rand(300).round(decimals=2)
    for threshold in 0, 0.3, 0.7:
        yield f"nms {threshold}", ops.nms(boxes, scores, threshold)
    yield "batched", ops.batched_nms(boxes, scores, torch.arange(300) % 3, 0.3)
    yield "iou", ops.complete_box_iou(boxes[:9], boxes[9:20])


def region_operators():
    x = torch.randn(2, 12, 14, 17, requires_grad=True)
    rois = torch.cat([torch.randint(2, (40, 1)), _boxes(40, 30)], 1)
    pools = {
        "align": lambda: ops.roi_align(x, rois, (2, 3), 0.5),
        "aligned": lambda: ops.roi_align(x, rois, (3, 2), 0.5, 2, aligned=True),
        "pool": lambda: ops.roi_pool(x, rois, (2, 3), 0.5),
        "ps align": lambda: ops.ps_roi_align(x, rois, (2, 3), 0.5),
        "ps pool": lambda: ops.ps_roi_pool(x, rois, (2, 3), 0.25),
    }
    for name, pool in pools.items():
        yield name, (out := pool(), torch.autograd.grad(out, x, torch.randn(out.shape)))
    yield "ps pool at the edges", ops.ps_roi_pool(x, rois, (2, 3), 0.6)


def deformable_convolution():
    shapes = (2, 6, 7, 8), (2, 36, 4, 6), (4, 3, 3, 2), (4,), (2, 18, 4, 6)
    x, offset, weight, bias, mask = given = [torch.randn(s, requires_grad=True) for s in shapes]
    for name, moves in ("random", offset), ("whole", offset + (offset.round() - offset).detach()):
        out = ops.deform_conv2d(x, moves, weight, bias, (2, 1), (1, 0), (1, 2), mask)
        yield name, (out, torch.autograd.grad(out, given, torch.randn(out.shape)))
    yield "plain", ops.deform_conv2d(x, offset, weight, None, (2, 1), (1, 0), (1, 2))


def image_files():
    for name in "a.png", "a.jpg", "a.webp", "a.gif":
        picture().save(name)
        yield name, [io.decode_image(name, mode) for mode in ("UNCHANGED", "RGB")]
    yield "grey", io.decode_image("a.jpg", "GRAY")
    for mode in "1", "L", "LA", "P", "RGBA":
        picture().convert(mode).save("a.png")
        yield mode, [io.decode_image("a.png", mode) for mode in ("UNCHANGED", "RGB")]
    (exif := picture().getexif())[0x0112] = 6
    picture().save("a.jpg", exif=exif)
    yield "upright", (image := io.decode_image("a.jpg", apply_exif_orientation=True))
    io.write_png(image, "b.png")
    yield "written", (io.read_image("b.png"), io.decode_jpeg(io.encode_jpeg(image, 80)))
