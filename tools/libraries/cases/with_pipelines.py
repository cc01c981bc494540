import numpy as np
import transformers as t

from tools.libraries import tiny_pipelines
from tools.libraries.pictures import picture
from tools.libraries.tiny_pipelines import Job, answers

TEXTS = ["Maria flew from Lisbon to Oslo.", "What a dull film.", "The Nile is long, and I love it."]
PICTURES = [picture(96, 96), picture(96, 96).rotate(90), picture(96, 96).rotate(180)]
SOUNDS = [np.tile(each, 20) for each in tiny_pipelines.SOUNDS]
GREEDY = {"max_new_tokens": 5, "do_sample": False}


def _numbers(value):
    """Lists of floats as arrays, so that each is measured against the largest."""
    if isinstance(value, dict):
        return {key: _numbers(each) for key, each in value.items()}
    if isinstance(value, list):
        return np.array(value) if value and type(value[0]) is float else [*map(_numbers, value)]
    return value


def _every_way(name, job):
    for way in job.ways:
        yield f"{name}, {way}", _numbers(answers(job, way))


def _pretrained(task, model, inputs, **options):
    pipeline = t.pipeline(task, model)
    if pipeline.tokenizer is not None and pipeline.tokenizer.pad_token is None:
        pipeline.tokenizer.pad_token = pipeline.tokenizer.eos_token
    yield from _every_way(model, Job(pipeline, inputs, options))


def tiny_models():
    for group in tiny_pipelines.GROUPS:
        for name, job in group():
            yield from _every_way(name, job)


def text():
    options = {"aggregation_strategy": "simple"}
    yield from _pretrained("token-classification", "dslim/bert-base-NER", TEXTS, **options)
    base = "distilbert/distilbert-base-uncased"
    yield from _pretrained("text-classification", f"{base}-finetuned-sst-2-english", TEXTS)
    yield from _pretrained("fill-mask", base, [f"{each} It is [MASK]." for each in TEXTS])
    yield from _pretrained("feature-extraction", "sentence-transformers/all-MiniLM-L6-v2", TEXTS)
    yield from _pretrained("text-generation", "distilbert/distilgpt2", TEXTS, **GREEDY)


def decisions():
    # In its own bfloat16, the order of sums alone moves a probability by some percent.
    decide = t.pipeline("decision", "HuggingFaceTB/SmolLM2-135M-Instruct", dtype="float32")
    questions = {"glad": {"type": "noul", "instructions": "Is the writer glad?"}}
    requests = [{"state": each, "questions": questions} for each in TEXTS]
    for way in "one by one", "list", "dataset":
        yield way, answers(Job(decide, requests, {}), way)


def images():
    yield from _pretrained("image-classification", "microsoft/resnet-50", PICTURES)
    yield from _pretrained("image-feature-extraction", "facebook/dinov2-small", PICTURES, pool=True)


def speech():
    task = "automatic-speech-recognition"
    yield from _pretrained(task, "facebook/wav2vec2-base-960h", SOUNDS, chunk_length_s=2)
    options = {"chunk_length_s": 2, "generate_kwargs": GREEDY | {"num_beams": 1}}
    yield from _pretrained(task, "openai/whisper-tiny", SOUNDS[:2], **options)
