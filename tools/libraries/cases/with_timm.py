import timm
import timm.optim
import timm.scheduler
import torch
from timm.data import Mixup, create_transform, resolve_model_data_config
from timm.loss import SoftTargetCrossEntropy
from timm.utils import ModelEmaV3

from tools.libraries.pictures import picture

MODELS = """
    test_vit test_convnext test_efficientnet test_byobnet test_nfnet test_resnet test_mambaout
    mobilenetv4_conv_small regnety_002 ghostnet_050 swin_tiny_patch4_window7_224 levit_128s
    mobilevit_xxs maxvit_pico_rw_256 eva02_tiny_patch14_224 edgenext_xx_small efficientvit_b0
    xcit_nano_12_p16_224 repvit_m0_9 poolformerv2_s12 coat_lite_tiny eca_halonext26ts pvt_v2_b0
"""


def pretrained():
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    batch = create_transform(**resolve_model_data_config(model))(picture())[None]
    yield "logits", (batch, model(batch))
    features = timm.create_model("resnet18.a1_in1k", pretrained=True, features_only=True).eval()
    yield "features", features(batch)


def architectures():
    for name in MODELS.split():
        model = timm.create_model(name, num_classes=5).eval()
        with torch.no_grad():
            yield name, model(torch.randn(1, *model.pretrained_cfg["input_size"]))


def augmentation():
    for policy in None, "rand-m9-mstd0.5", "augmix-m5", "original":
        transform = create_transform(32, True, auto_augment=policy, re_prob=1, re_mode="pixel")
        yield str(policy), [transform(picture()) for _ in range(3)]


def train():
    for name in "test_vit", "test_convnext", "test_resnet":
        model = timm.create_model(name, num_classes=5, drop_path_rate=0.1)
        model.set_grad_checkpointing(name != "test_resnet")
        optimizer = timm.optim.create_optimizer_v2(model, "sgd", 1e-3, 0.01, layer_decay=0.9)
        schedule = timm.scheduler.CosineLRScheduler(optimizer, 4)
        average, mix = ModelEmaV3(model, 0.5), Mixup(0.8, 1.0, num_classes=5)
        for step in range(2):
            x, y = mix(torch.randn(2, 3, 160, 160), torch.tensor([1, 3]))
            optimizer.zero_grad()
            (loss := SoftTargetCrossEntropy()(model(x), y)).backward()
            optimizer.step()
            schedule.step(step + 1)
            average.update(model)
        yield name, (loss, average.module(x))


def train_with_optimizers():
    for name in timm.optim.list_optimizers(
        exclude_filters=["fused*", "bnb*", "adahessian", "kron*"]
    ):
        torch.manual_seed(0)
        model = torch.nn.Linear(6, 4)
        optimizer = timm.optim.create_optimizer_v2(model, name, lr=1e-2, weight_decay=0.01)
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.randn(5, 6)).square().mean().backward()
            optimizer.step()
        yield name, model.state_dict()
