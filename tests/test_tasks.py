"""Each task on SPU, against what transformers' own class gives for each input alone and unpadded.

Where two candidates are closer than `TIE` in the reference, rounding may choose either, and the tests allow both.
"""

import concurrent.futures
import functools
import shutil

import jax
import numpy as np
import pytest
import task_models
from hypothesis import given
from hypothesis import strategies as st
from scipy import special

from mpc_approx import Session, UsageError, load
from mpc_approx.inference.shared import SharedModel
from mpc_approx.inference.tasks import infer_task, make_plan, open_task, pipeline
from mpc_approx.inference.tasks.options import Job
from mpc_approx.inference.tasks.protocol import BatchRequest
from mpc_approx.runtime.cluster import ROLES, Cluster

TIE = 0.1
TEXTS = ["a warm film .", "ada lovelace was born in london zzz", "dull"]
SETTINGS = {
    "text-classification": ("BertForSequenceClassification", {"num_labels": 4}),
    "token-classification": ("BertForTokenClassification", {"id2label": task_models.TAGS}),
    "fill-mask": ("BertForMaskedLM", {}),
    "question-answering": ("BertForQuestionAnswering", {}),
    "sentence-embeddings": ("BertModel", {}),
    "text-ranking": ("BertForSequenceClassification", {"num_labels": 1}),
    "image-classification": ("ViTForImageClassification", {"num_labels": 5}),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return functools.cache(
        lambda task: task_models.save(tmp_path_factory.mktemp(task), SETTINGS[task][0], **SETTINGS[task][1])
    )


@pytest.fixture
def pipe(folder, spu):
    return lambda task: pipeline(model=folder(task), session=spu.session)


def plan_of(model, inputs, **options):
    task = open_task(None, load(model))
    return make_plan(task, inputs, task.read_options(options))


def assert_best(indices, scores, logits):
    np.testing.assert_allclose(logits[indices], np.sort(logits)[::-1][: len(indices)], atol=TIE)
    if scores:
        np.testing.assert_allclose(scores, special.softmax(logits)[indices], atol=0.03)


def number(entry):
    return int(entry["label"].removeprefix("LABEL_"))


def test_text_classification(pipe, folder):
    classify, inputs = pipe("text-classification"), [*TEXTS[:2], {"text": "dull", "text_pair": "a dog"}]
    results = classify(inputs, top_k=2, scores=True, batch_size=2)
    for texts, labels in zip([TEXTS[:1], TEXTS[1:2], ["dull", "a dog"]], results, strict=True):
        logits = task_models.outputs(folder("text-classification"), *texts)["logits"]
        assert len(labels) == 2
        assert_best(list(map(number, labels)), [label["score"] for label in labels], logits)


@pytest.mark.slow
def test_token_classification(pipe, folder):
    tagger = pipe("token-classification")
    for text, entities in zip(TEXTS, tagger(TEXTS, scores=True), strict=True):
        logits = task_models.outputs(folder("token-classification"), text)["logits"]
        found = {entity["index"]: entity for entity in entities}
        assert found.keys() <= set(range(1, len(logits) - 1))
        for token in range(1, len(logits) - 1):
            entity = found.get(token, {"entity": "O"})
            scores = [entity["score"]] if token in found else []
            assert_best([_tag(entity)], scores, logits[token])


def _tag(entity):
    return list(task_models.TAGS.values()).index(entity["entity"])


@pytest.mark.parametrize(
    ("strategy", "wanted"),
    [
        ("simple", [("PER", "ada love", 0, 8), ("LOC", "##lace", 8, 12)]),
        ("first", [("PER", "ada lovelace", 0, 12)]),
    ],
)  # fmt: skip
def test_entities_are_joined(folder, strategy, wanted):
    plan = plan_of(folder("token-classification"), ["Ada Lovelace in London zzz"], aggregation_strategy=strategy)
    entities = plan.task.result(plan.rows[0], [{"indices": np.array([0, 1, 2, 4, 0, 3, 3, 0])}], plan.options)
    assert [tuple(entity.values()) for entity in entities] == [
        *wanted,
        ("LOC", "london", 16, 22),
        ("LOC", "zzz", 23, 26),
    ]


@pytest.mark.slow
def test_fill_mask(pipe, folder):
    texts = ["a [MASK] film", "[MASK] was born in [MASK]"]
    one, two = pipe("fill-mask")(texts, top_k=3, scores=True)
    for text, place, fillings in [(texts[0], 2, one), (texts[1], 1, two[0]), (texts[1], 5, two[1])]:
        logits = task_models.outputs(folder("fill-mask"), text)["logits"][place]
        assert_best([each["token"] for each in fillings], [each["score"] for each in fillings], logits)
    assert two[0][0]["sequence"].endswith("was born in [MASK] [SEP]")


@pytest.mark.parametrize("family", ["Bert", "DistilBert", "Roberta"])
def test_only_the_mask_meets_the_output_layer(tmp_path, family):
    plan = plan_of(task_models.save(tmp_path, f"{family}ForMaskedLM"), ["a warm [MASK] ."])
    (batch,) = plan.batches
    evaluate, arguments = (
        functools.partial(plan.task.evaluate, batch.job),
        (plan.task.model.weights, plan.arrays(batch)),
    )
    assert f"[1,16,{len(task_models.VOCABULARY)}]" not in str(jax.make_jaxpr(evaluate)(*arguments))
    wanted = task_models.outputs(tmp_path, "a warm [MASK] .")["logits"][3]
    np.testing.assert_allclose(jax.jit(evaluate)(*arguments)[0], wanted, atol=1e-4)


@pytest.mark.slow
def test_question_answering(pipe, folder):
    question, contexts = "where was ada born ?", ["in london , a warm dog", "paris"]
    options = {"top_k": 3, "scores": True, "max_answer_len": 2, "handle_impossible_answer": True}
    results = pipe("question-answering")(question=question, context=contexts, **options)
    for context, answers in zip(contexts, results, strict=True):
        output, words = task_models.outputs(folder("question-answering"), question, context), context.split()
        places = [0, *range(7, 7 + len(words))]
        starts, ends = (special.log_softmax(output[f"{name}_logits"][places]) for name in ("start", "end"))
        spans = {"": starts[0] + ends[0]} | {
            " ".join(words[first : last + 1]): starts[first + 1] + ends[last + 1]
            for first in range(len(words))
            for last in range(first, min(first + 2, len(words)))
        }
        chosen = [spans[answer["answer"]] for answer in answers]
        np.testing.assert_allclose(chosen, sorted(spans.values(), reverse=True)[:3], atol=TIE)
        np.testing.assert_allclose(np.log([answer["score"] for answer in answers]), chosen, atol=TIE)
        assert all(context[answer["start"] : answer["end"]] == answer["answer"] for answer in answers)


@pytest.mark.slow
def test_embeddings_take_the_checkpoints_pooling(folder, spu, tmp_path):
    shutil.copytree(folder("sentence-embeddings"), tmp_path, dirs_exist_ok=True)
    flags = "cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken"
    task_models.describe_pooling(tmp_path, "Normalize", **dict.fromkeys(flags, True))
    for text, vector in zip(TEXTS, pipeline(model=tmp_path, session=spu.session)(TEXTS), strict=True):
        x = task_models.outputs(tmp_path, text)["last_hidden_state"]
        weighted = np.average(x, 0, np.arange(1, len(x) + 1))
        wanted = np.concatenate([x[0], x.max(0), x.mean(0), x.sum(0) / len(x) ** 0.5, weighted, x[-1]])
        assert np.linalg.norm(vector - wanted / np.linalg.norm(wanted)) < 0.02

    task_models.describe_pooling(tmp_path, "Dense", mean_tokens=True)
    with pytest.raises(UsageError, match="Dense"):
        plan_of(tmp_path, TEXTS)


@pytest.mark.slow
def test_ranking(pipe, folder):
    ranker = pipe("text-ranking")
    logits = np.array([task_models.outputs(folder("text-ranking"), "who ?", text)["logits"][0] for text in TEXTS])
    scores = ranker([("who ?", text) for text in TEXTS], batch_size=2)
    np.testing.assert_allclose(scores, special.expit(logits), atol=0.02)
    ranked = ranker.rank("who ?", TEXTS, batch_size=2)
    assert sorted(ranked, key=str) == [{"corpus_id": index} for index in range(3)]
    assert_best([each["corpus_id"] for each in ranked], [], logits)


@pytest.mark.slow
def test_image_classification(pipe, folder, tmp_path, random):
    import transformers
    from PIL import Image

    image, model = (
        Image.fromarray(random.integers(256, size=(20, 30, 3), dtype=np.uint8)),
        folder("image-classification"),
    )
    image.save(tmp_path / "image.png")
    pixels = transformers.ViTImageProcessor.from_pretrained(model)(image, return_tensors="np")
    classify = pipe("image-classification")
    for (label,) in classify([tmp_path / "image.png", image]):
        assert list(label) == ["label"]
        assert_best([number(label)], [], task_models.outputs(model, **pixels)["logits"])
    with pytest.raises(UsageError, match="Input 2: Cannot read the image"):
        classify([image, b"not an image"])


@pytest.mark.parametrize("name", [name for name in SETTINGS if name not in ("sentence-embeddings", "text-ranking")])
def test_by_default_only_the_choice_is_revealed(folder, name):
    model = load(folder(name))
    task = open_task(None, model)
    assert infer_task(model) == name
    plan = make_plan(task, task.examples(), task.read_options({}))
    batch = plan.batches[0]
    arrays = plan.arrays(batch)
    revealed = jax.jit(functools.partial(task.run, batch.job))(model.weights, arrays)
    assert list(revealed) == ["indices"]
    if name == "token-classification":
        assert not np.asarray(revealed["indices"])[~arrays["attention_mask"]].any()
    else:
        assert revealed["indices"].shape == (batch.job.batch, 1)


def test_the_job_shows_neither_lengths_nor_places(folder):
    def jobs(task, inputs, **options):
        return [batch.job for batch in plan_of(folder(task), inputs, **options).batches]

    assert jobs("fill-mask", ["[MASK]", "a dog [MASK]"]) == jobs("fill-mask", ["the [MASK] of the [MASK] is a dog"])
    assert jobs("fill-mask", ["[MASK]"], pad_to=40) == jobs("fill-mask", ["[MASK]" + " a" * 30], pad_to=40)
    lengths = [jobs("text-classification", ["a", "a " * words])[0].length for words in (14, 15, 22, 23, 31)]
    assert lengths == [16, 24, 24, 32, 40]
    assert jobs("question-answering", [("who", "a b c")]) == jobs("question-answering", [("who was born ?", "ada")])


def test_every_row_is_in_one_batch_that_holds_it(folder):
    task = open_task(None, load(folder("text-classification")))

    @given(st.lists(st.integers(1, 38), max_size=40), st.integers(1, 9), st.booleans(), st.booleans())
    def holds(lengths, most, has_buckets, pad_batch):
        options = {"batch_size": most, "pad_to": [40, 8] if has_buckets else None, "pad_batch": pad_batch}
        plan = make_plan(task, ["a " * length for length in lengths], task.read_options(options))
        seen = {}
        for batch in plan.batches:
            assert len(batch.entries) <= batch.job.batch <= most
            masks = plan.arrays(batch)["attention_mask"]
            seen |= {entry.input: mask.sum() - 2 for entry, mask in zip(batch.entries, masks, strict=False)}
        assert seen == dict(enumerate(lengths))
        assert len({batch.job for batch in plan.batches}) <= 1 + has_buckets

    holds()


def test_long_input_is_cut_only_on_request(folder):
    model, long = folder("question-answering"), ("who was born ?", "a " * 50)
    with pytest.raises(UsageError, match=r"Input 2: It has 57 tokens, and the limit is 40.*truncation=True"):
        plan_of(model, [("who", "ada"), long])
    ((row,),) = plan_of(model, [long], truncation=True, pad_to=9).rows
    assert row.encoding.tokens() == ["[CLS]", "who", "was", "born", "?", "[SEP]", "a", "a", "[SEP]"]
    with pytest.raises(UsageError, match="cannot be cut"):
        plan_of(model, [long], truncation=True, pad_to=7)
    with pytest.raises(UsageError, match="drop a mask"):
        plan_of(folder("fill-mask"), ["[MASK] " + "a " * 50 + "[MASK]"], truncation=True)


def test_bad_calls_are_refused(pipe, folder, tiny_gpt2):
    fill = pipe("fill-mask")
    for inputs, options, message in [
        (["[MASK]", " "], {}, "Input 2: The text is empty"),
        ("a dog", {}, "no mask"),
        ([7], {}, "must be a string"),
        ("[MASK] \udcff", {}, "UTF-8"),
        ({"txt": "[MASK]"}, {}, "needs each input's text"),
        (None, {}, "Give an input"),
        ("[MASK]", {"top_k": 0}, "from 1 up"),
        ("[MASK]", {"top_k": 101}, "at most 100"),
        ("[MASK]", {"scores": "no"}, "True or False"),
        ("[MASK]", {"pad_to": 41}, "from 1 to 40"),
        ("[MASK]", {"pooling": "cls"}, "no option 'pooling'"),
    ]:
        with pytest.raises(UsageError, match=message):
            fill(inputs, **options)
    assert fill([]) == []
    for task, model, message in [
        ("ner", folder("fill-mask"), "for fill-mask and not ner"),
        ("translation", folder("fill-mask"), "Unknown task"),
        (None, tiny_gpt2, "Use `generate`"),
        ("ner", None, "Name a model"),
    ]:
        with pytest.raises(UsageError, match=message):
            pipeline(task, model)


@pytest.mark.slow
def test_three_parties_rank_without_each_others_files(cluster, folder, tmp_path):
    file, model = Cluster.load(cluster(tls=False, silence_seconds=60)), folder("text-ranking")
    shutil.copytree(model, tmp_path / "client", ignore=shutil.ignore_patterns("*.msgpack"))
    (tmp_path / "helper").mkdir()
    shutil.copy(f"{model}/config.json", tmp_path / "helper")

    def take_part(role):
        own = load(model if role == "owner" else tmp_path / role)
        with Session(cluster=file, role=role) as session, SharedModel(own, session=session) as shared:
            if role != "client":
                return shared.serve()
            with (
                pytest.raises(UsageError),
                shared.request("task", BatchRequest(Job(task="text-ranking", length=10**6))),
            ):
                pytest.fail("The parties took a job that is too large.")
            ranker = pipeline(model=shared)
            return ranker([("who ?", text) for text in TEXTS]), ranker.rank("who ?", TEXTS, top_k=1, scores=True)

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        results = dict(zip(ROLES, pool.map(take_part, ROLES), strict=True))
    scores, (first,) = results.pop("client")
    wanted = special.expit([task_models.outputs(model, "who ?", text)["logits"][0] for text in TEXTS])
    np.testing.assert_allclose(scores, wanted, atol=0.02)
    np.testing.assert_allclose([first["score"], wanted[first["corpus_id"]]], wanted.max(), atol=0.03)
    assert results == {"owner": 2, "helper": 2}
