import torch
from datasets import Dataset
from sentence_transformers import (
    CrossEncoder,
    InputExample,
    SentenceTransformer,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
    util,
)
from sentence_transformers.sentence_transformer import evaluation, losses

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
QUESTIONS = ["Who wrote Hamlet?", "How tall is Everest?", "What do bees make?", "Où est Lyon ?"]
ANSWERS = ["Shakespeare did.", "It rises 8,849 metres above the sea.", "Honey", "In France."]


def encode():
    model = SentenceTransformer(MODEL)
    yield "array", model.encode([*QUESTIONS, "", "word " * 400], batch_size=4)
    yield "tokens", model.encode(ANSWERS, output_value="token_embeddings")
    yield "truncated", model.encode(ANSWERS[0], truncate_dim=32, normalize_embeddings=True)
    questions, answers = (model.encode(x, convert_to_tensor=True) for x in (QUESTIONS, ANSWERS))
    for name in "cosine", "dot", "euclidean", "manhattan":
        model.similarity_fn_name = name
        yield name, model.similarity(questions, answers)
        yield f"pairwise {name}", model.similarity_pairwise(questions, answers)
    yield "search", util.semantic_search(questions, answers, top_k=2)
    yield "paraphrases", util.paraphrase_mining(model, QUESTIONS + ANSWERS)[:3]
    yield "clusters", util.community_detection(torch.cat([questions, answers]), 0.4, 2)
    model.save("saved")
    yield "reloaded", SentenceTransformer("saved").encode(QUESTIONS)


def rerank():
    model = CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2")
    yield "ranks", model.rank(QUESTIONS[0], ANSWERS)


def _trained(loss_of, **columns):
    model = SentenceTransformer(MODEL, config_kwargs={"num_hidden_layers": 2})
    options = SentenceTransformerTrainingArguments(
        "out", max_steps=3, per_device_train_batch_size=4, logging_steps=1, report_to=[]
    )
    data = Dataset.from_dict({"question": QUESTIONS, "answer": ANSWERS, **columns})
    trainer = SentenceTransformerTrainer(model, options, data, loss=loss_of(model))
    trainer.train()
    yield "losses", torch.tensor([x["loss"] for x in trainer.state.log_history if "loss" in x])
    yield "embeddings", SentenceTransformer("out/checkpoint-3").encode(QUESTIONS)
    evaluator = evaluation.EmbeddingSimilarityEvaluator(QUESTIONS, ANSWERS, [0.1, 0.9, 0.4, 0.6])
    yield "scores", evaluator(model)


def train_ranking():
    yield from _trained(lambda model: losses.MultipleNegativesRankingLoss(model, scale=3))


def train_cached_matryoshka():
    def loss_of(model):
        inner = losses.CachedMultipleNegativesRankingLoss(model, scale=3, mini_batch_size=2)
        return losses.MatryoshkaLoss(model, inner, [384, 64])

    yield from _trained(loss_of)


def train_cosent():
    yield from _trained(losses.CoSENTLoss, score=[0.1, 0.9, 0.4, 0.6])


def train_with_fit():
    model = SentenceTransformer(MODEL, config_kwargs={"num_hidden_layers": 2})
    pairs = zip(QUESTIONS, ANSWERS, strict=True)
    examples = [InputExample(texts=list(pair), label=0.9) for pair in pairs]
    loader = torch.utils.data.DataLoader(examples, batch_size=2, shuffle=True)
    model.fit([(loader, losses.CosineSimilarityLoss(model))], epochs=2, warmup_steps=1)
    yield "embeddings", model.encode(QUESTIONS)
