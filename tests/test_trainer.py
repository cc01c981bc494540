"""transformers' Trainer, unmodified."""

import json
import subprocess
import sys

PROGRAM = """
import json, transformers as t

def losses(folder, checkpoint=None):
    t.set_seed(0)
    config = t.BertConfig(vocab_size=8, hidden_size=16, num_hidden_layers=1,
                          num_attention_heads=2, intermediate_size=16)
    options = t.TrainingArguments(folder, max_steps=12, per_device_train_batch_size=4, save_steps=7,
                                  logging_steps=1, learning_rate=0.03, report_to=[])
    samples = [{"input_ids": [i % 2, i % 8], "labels": i % 2} for i in range(20)]
    trainer = t.Trainer(t.BertForSequenceClassification(config), options, train_dataset=samples)
    trainer.train(checkpoint)
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]

print(json.dumps([losses("whole"), losses("resumed", "whole/checkpoint-7")]))
"""


def test_a_resumed_run_has_the_losses_of_an_uninterrupted_one(tmp_path):
    command = [sys.executable, "-m", "opweave", "run", "-c", PROGRAM]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    whole, resumed = json.loads(done.stdout.splitlines()[-1])
    assert whole == resumed
    assert whole[-1] < whole[0] / 2
