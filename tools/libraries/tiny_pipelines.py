"""transformers' pipelines around tiny seeded models, and the ways in which people call them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers as t

from tools.libraries.pictures import picture

WORDS = ["red", "green", "blue", "sky", "sea", "leaf", "is", "the", "."]
TEXTS = ["the sky is blue .", "red", "the leaf is green . the sea is blue . the sky is red ."]
LABELS = {"candidate_labels": ["red", "green sea"]}
PICTURES = [picture(40, 48), picture(32, 32).rotate(90), picture(56, 36).rotate(180)]
_TIMES = np.arange(2400, dtype=np.float32)
SOUNDS = [np.sin(_TIMES**power / 90) for power in (1.3, 1.0, 1.6)]

LAYERS = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 24,
    "initializer_range": 0.5,
}
TEXT = LAYERS | {"vocab_size": 5 + len(WORDS)}
VISION = LAYERS | {"image_size": 32, "patch_size": 8}
SPEECH = TEXT | {
    "conv_dim": (8, 8),
    "conv_kernel": (10, 8),
    "conv_stride": (5, 4),
    "num_conv_pos_embeddings": 4,
    "num_conv_pos_embedding_groups": 2,
}
ENDS = {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
SQUARE = {"size": {"height": 32, "width": 32}}


class Job(NamedTuple):
    pipeline: Callable[..., Any]
    inputs: Sequence[Any]
    options: dict[str, Any]
    # The ways that transformers itself fails in.
    refused: tuple[str, ...] = ()

    @property
    def ways(self) -> list[str]:
        return [way for way in WAYS if way not in self.refused]


class Items(torch.utils.data.Dataset):
    def __init__(self, items: Sequence[Any]) -> None:
        self.items = items

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> Any:
        return self.items[index]


def _fresh(item: Any) -> Any:
    return dict(item) if isinstance(item, dict) else item  # some pipelines pop from their input


WAYS: dict[str, Callable[[Any, list[Any]], Any]] = {
    "one by one": lambda run, items: [run(each) for each in items],
    "list": lambda run, items: run(items),
    "dataset": lambda run, items: run(Items(items)),
    "generator": lambda run, items: run(each for each in items),
    "batches": lambda run, items: run(Items(items), batch_size=2),
    "worker": lambda run, items: run(Items(items), batch_size=2, num_workers=1),
}


def answers(job: Job, way: str) -> list[Any]:
    def run(inputs: Any, **options: Any) -> Any:
        return job.pipeline(inputs, **options, **job.options)

    found = WAYS[way](run, [_fresh(each) for each in job.inputs])
    return list(itertools.islice(found, len(job.inputs) + 1))


def _tokenizer(**options: Any) -> Any:
    names = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    return t.BertTokenizer(vocab={name: i for i, name in enumerate(names)}, **options)


def _pipeline(task: str, kind: str, sizes: dict[str, Any], **parts: Any) -> Any:
    torch.manual_seed(0)
    model = getattr(t, kind)(getattr(t, kind).config_class(**sizes)).eval()
    return t.pipeline(task, model=model, **parts)


def text_jobs() -> Iterator[tuple[str, Job]]:
    def bert(task: str, kind: str, **sizes: Any) -> Any:
        return _pipeline(task, kind, TEXT | sizes, tokenizer=_tokenizer(model_max_length=32))

    classify = bert("text-classification", "BertForSequenceClassification")
    yield "text-classification", Job(classify, TEXTS, {"top_k": None})
    tags = {"id2label": {0: "B-X", 1: "I-X", 2: "B-Y"}}
    tag = bert("token-classification", "BertForTokenClassification", **tags)
    yield "token-classification", Job(tag, TEXTS, {})
    chunks = {"stride": 4, "aggregation_strategy": "simple"}
    yield "token-classification in chunks", Job(tag, [(each + " ") * 5 for each in TEXTS], chunks)
    masked = [f"{each} [MASK]" for each in TEXTS]
    yield "fill-mask", Job(bert("fill-mask", "BertForMaskedLM"), masked, {"top_k": 2})
    alike = ["red sky", "green leaf", "blue sea"]  # padding would have features too
    yield "feature-extraction", Job(bert("feature-extraction", "BertModel"), alike, {})
    names = {"label2id": {"contradiction": 0, "entailment": 1}}
    entail = bert("zero-shot-classification", "BertForSequenceClassification", **names)
    yield "zero-shot-classification", Job(entail, TEXTS, LABELS)
    left = _tokenizer(padding_side="left", model_input_names=["input_ids", "attention_mask"])
    write = _pipeline("text-generation", "LlamaForCausalLM", TEXT | ENDS, tokenizer=left)
    for beams in 1, 2:
        options = {"max_new_tokens": 4, "do_sample": False, "num_beams": beams}
        yield f"text-generation with {beams} beams", Job(write, TEXTS, options)


def image_jobs() -> Iterator[tuple[str, Job]]:
    vit = {"image_processor": t.ViTImageProcessorPil(**SQUARE)}
    classify = _pipeline("image-classification", "ViTForImageClassification", VISION, **vit)
    yield "image-classification", Job(classify, PICTURES, {})
    extract = _pipeline("image-feature-extraction", "ViTModel", VISION, **vit)
    yield "image-feature-extraction", Job(extract, PICTURES, {"pool": True})
    towers = {"text_config": TEXT | ENDS, "vision_config": VISION, "projection_dim": 8}
    words = {"tokenizer": _tokenizer(model_input_names=["input_ids", "attention_mask"])}
    match = _pipeline("zero-shot-image-classification", "CLIPModel", towers, **vit, **words)
    yield "zero-shot-image-classification", Job(match, PICTURES, LABELS)
    owl = {"image_processor": t.OwlViTImageProcessorPil(**SQUARE)}
    towers["projection_dim"] = 16
    find = _pipeline(
        "zero-shot-object-detection", "OwlViTForObjectDetection", towers, **owl, **words
    )
    queries = [{"image": each, **LABELS} for each in PICTURES]
    yield "zero-shot-object-detection", Job(find, queries, {"threshold": 0, "top_k": 2})
    yolos = VISION | {"image_size": [32, 32], "num_detection_tokens": 3}
    boxes = {"image_processor": t.YolosImageProcessorPil(**SQUARE)}
    detect = _pipeline("object-detection", "YolosForObjectDetection", yolos, **boxes)
    yield "object-detection", Job(detect, PICTURES, {"threshold": 0})
    stages = {
        "hidden_sizes": [4, 4, 8, 8],
        "depths": [1] * 4,
        "num_attention_heads": [1] * 4,
        "decoder_hidden_size": 8,
        "initializer_range": 0.5,
    }
    masks = {"image_processor": t.SegformerImageProcessorPil(**SQUARE)}
    segment = _pipeline("image-segmentation", "SegformerForSemanticSegmentation", stages, **masks)
    yield "image-segmentation", Job(segment, PICTURES, {})
    depths = {"image_processor": t.GLPNImageProcessorPil()}
    estimate = _pipeline("depth-estimation", "GLPNForDepthEstimation", stages, **depths)
    yield "depth-estimation", Job(estimate, PICTURES, {})


def speech_jobs() -> Iterator[tuple[str, Job]]:
    waves = {"feature_extractor": t.Wav2Vec2FeatureExtractor()}
    classify = _pipeline(
        "audio-classification", "Wav2Vec2ForSequenceClassification", SPEECH, **waves
    )
    yield "audio-classification", Job(classify, SOUNDS, {})
    task = "automatic-speech-recognition"
    transcribe = _pipeline(task, "Wav2Vec2ForCTC", SPEECH, tokenizer=_tokenizer(), **waves)
    yield task, Job(transcribe, SOUNDS, {})
    yield f"{task} in chunks", Job(transcribe, SOUNDS, {"chunk_length_s": 0.06})
    voice = TEXT | {
        "ffn_dim": 16,
        "flow_size": 8,
        "spectrogram_bins": 9,
        "upsample_initial_channel": 8,
        "upsample_rates": [2, 2],
        "upsample_kernel_sizes": [4, 4],
        "resblock_kernel_sizes": [3],
        "resblock_dilation_sizes": [[1, 3]],
        "initializer_range": 0.1,
        "noise_scale": 0.0,
        "noise_scale_duration": 0.0,
    }
    words = _tokenizer(model_input_names=["input_ids", "attention_mask"])
    yield (
        "text-to-audio",
        Job(_pipeline("text-to-audio", "VitsModel", voice, tokenizer=words), TEXTS, {}),
    )


def mixed_jobs() -> Iterator[tuple[str, Job]]:
    task, short = "document-question-answering", _tokenizer(model_max_length=32)
    read = _pipeline(task, "LayoutLMForQuestionAnswering", TEXT, tokenizer=short)
    pages = [[(word, [i, i, i + 9, i + 9]) for i, word in enumerate(x.split())] for x in TEXTS]
    questions = [{"image": None, "question": "the sky", "word_boxes": each} for each in pages]
    yield task, Job(read, questions, {}, ("batches", "worker"))

    task, decoder = "image-text-to-text", {"sep_token_id": 3, "encoder_hidden_size": 16}
    towers = {"text_config": TEXT | ENDS | decoder, "vision_config": VISION}
    blip = t.BlipProcessor(t.BlipImageProcessorPil(**SQUARE), _tokenizer())
    caption = _pipeline(task, "BlipForConditionalGeneration", towers, processor=blip)
    prompts = [{"images": each, "text": "the sky"} for each in PICTURES]
    yield task, Job(caption, prompts, {"max_new_tokens": 4}, ("list",))

    ear = {
        "spec_size": 32,
        "num_mel_bins": 8,
        "window_size": 2,
        "patch_embeds_hidden_size": 8,
        "hidden_size": 16,
        "depths": [1, 1],
        "num_attention_heads": [1, 2],
    }
    spectra = t.ClapFeatureExtractor(
        feature_size=8,
        sampling_rate=2400,
        max_length_s=1,
        hop_length=40,
        fft_window_size=128,
        frequency_max=1200,
        truncation="rand_trunc",
    )
    task = "zero-shot-audio-classification"
    towers = {"text_config": TEXT, "audio_config": ear, "projection_dim": 8}
    words = _tokenizer(model_input_names=["input_ids", "attention_mask"])
    listen = _pipeline(task, "ClapModel", towers, feature_extractor=spectra, tokenizer=words)
    yield task, Job(listen, SOUNDS, LABELS)

    detector = t.SuperPointConfig(
        encoder_hidden_sizes=[4, 4, 8, 8],
        decoder_hidden_size=8,
        descriptor_decoder_dim=16,
        max_keypoints=6,
        initializer_range=0.3,
    )
    glue = {
        "keypoint_detector_config": detector,
        "hidden_size": 16,
        "keypoint_encoder_sizes": [8],
        "gnn_layers_types": ["self", "cross"],
        "sinkhorn_iterations": 3,
        "initializer_range": 0.3,
    }
    task, grey = "keypoint-matching", t.SuperGlueImageProcessorPil(**SQUARE)
    match = _pipeline(task, "SuperGlueForKeypointMatching", glue, image_processor=grey)
    pairs = [[PICTURES[i], PICTURES[i - 1]] for i in range(3)]
    yield task, Job(match, pairs, {}, ("dataset", "generator", "batches", "worker"))


GROUPS = text_jobs, image_jobs, speech_jobs, mixed_jobs
