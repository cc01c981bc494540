import peft
import torch
import transformers as t

TOKENS = torch.arange(3, 27).view(2, 12)


def _llama():
    torch.manual_seed(1)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "vocab_size": 40}
    return t.LlamaForCausalLM(t.LlamaConfig(num_hidden_layers=2, num_attention_heads=4, **sizes))


def _fitted(model):
    trained = [each for each in model.train().parameters() if each.requires_grad]
    optimizer = torch.optim.SGD(trained, lr=0.1, momentum=0.9)
    for step in range(3):
        loss = model(TOKENS, labels=TOKENS).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield f"loss {step}", loss
    yield "logits", model.eval()(TOKENS).logits


def train_lora_on_distilgpt2():
    base = t.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=4, lora_dropout=0.1, fan_in_fan_out=True)
    model = peft.get_peft_model(base, config)
    yield from _fitted(model)
    yield "adapter", peft.get_peft_model_state_dict(model)
    model.save_pretrained("adapter")
    merged = peft.AutoPeftModelForCausalLM.from_pretrained("adapter").merge_and_unload()
    yield "merged", merged(TOKENS).logits
    yield "text", merged.generate(TOKENS[:1], max_new_tokens=4, do_sample=False)


def train_lora_with_trainer():
    model = peft.get_peft_model(_llama(), peft.LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.1))
    options = t.TrainingArguments(
        "out", max_steps=3, learning_rate=1e-3, gradient_checkpointing=True, report_to=[]
    )
    samples = [{"input_ids": row, "labels": row} for row in TOKENS]
    yield "loss", t.Trainer(model, options, train_dataset=samples).train().training_loss
    yield "logits", peft.PeftModel.from_pretrained(_llama(), "out/checkpoint-3")(TOKENS).logits


def train_other_methods():
    linear = {"target_modules": ["q_proj", "v_proj"]}
    prompt = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 3}
    configs = {
        "dora": peft.LoraConfig(use_dora=True, use_rslora=True, **linear),
        "pissa": peft.LoraConfig(init_lora_weights="pissa", **linear),
        "olora": peft.LoraConfig(init_lora_weights="olora", **linear),
        "embedding": peft.LoraConfig(target_modules=["embed_tokens"], modules_to_save=["norm"]),
        "adalora": peft.AdaLoraConfig(total_step=3, **linear),
        "ia3": peft.IA3Config(),
        "loha": peft.LoHaConfig(**linear),
        "lokr": peft.LoKrConfig(**linear),
        "vera": peft.VeraConfig(r=4, **linear),
        "oft": peft.OFTConfig(oft_block_size=8, **linear),
        "prefix": peft.PrefixTuningConfig(**prompt),
        "prompt": peft.PromptTuningConfig(**prompt),
    }
    for name, config in configs.items():
        yield name, dict(_fitted(peft.get_peft_model(_llama(), config)))


def several_adapters():
    model = peft.get_peft_model(_llama(), peft.LoraConfig(init_lora_weights=False), "a").eval()
    model.add_adapter("b", peft.LoraConfig(init_lora_weights=False))
    yield "mixed", model(TOKENS, adapter_names=["a", "b"]).logits
    for kind in "linear", "svd", "cat", "ties":
        model.add_weighted_adapter(["a", "b"], [0.3, 0.7], kind, kind, density=0.5)
        model.set_adapter(kind)
        yield kind, model(TOKENS).logits
    with model.disable_adapter():
        yield "disabled", model(TOKENS).logits
