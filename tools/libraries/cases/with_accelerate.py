import accelerate
import torch
from accelerate.state import AcceleratorState
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def _model():
    return nn.Sequential(nn.Linear(6, 16), nn.LayerNorm(16), nn.Dropout(0.1), nn.Linear(16, 2))


def _loop(**options):
    AcceleratorState._reset_state(True)
    accelerator = accelerate.Accelerator(gradient_accumulation_steps=2, **options)
    accelerate.utils.set_seed(0)
    model, data = _model(), TensorDataset(torch.randn(22, 6), torch.randint(2, (22,)))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2)
    model, optimizer, loader, schedule = accelerator.prepare(
        model, optimizer, DataLoader(data, 4, shuffle=True), schedule
    )

    def epoch(batches):
        for x, y in batches:
            with accelerator.accumulate(model):
                accelerator.backward(nn.functional.cross_entropy(logits := model(x), y))
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 0.5)
                optimizer.step()
                schedule.step()
                optimizer.zero_grad()
            yield accelerator.gather_for_metrics(logits.detach())

    yield "first", list(epoch(loader))
    accelerator.save_state("state")
    yield "second", list(epoch(loader))
    accelerator.load_state("state")
    yield "resumed", list(epoch(accelerator.skip_first_batches(loader, 2)))
    yield "weights", accelerator.get_state_dict(model)


def train():
    yield from _loop()


def mixed_precision():
    AcceleratorState._reset_state(True)
    model = accelerate.Accelerator(mixed_precision="bf16").prepare(nn.Linear(6, 2))
    yield "output", model(torch.randn(3, 6))
    AcceleratorState._reset_state(True)


def big_models():
    x, model = torch.randn(3, 6), _model().eval()
    accelerate.Accelerator().save_model(model, "shards", max_shard_size=300)
    with accelerate.init_empty_weights():
        empty = _model().eval()
    yield "map", str(accelerate.infer_auto_device_map(empty, {"cpu": 800}))
    places = {"0": "cpu", "1": "disk", "2": "cpu", "3": "disk"}
    loaded = accelerate.load_checkpoint_and_dispatch(empty, "shards", places, offload_folder="disk")
    yield "from disk", loaded(x)
    yield "offloaded", accelerate.cpu_offload(model, torch.device("cpu"))(x)
