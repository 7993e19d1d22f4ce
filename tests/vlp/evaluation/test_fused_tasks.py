import json

import pytest
import torch

import vlp as library
from data_pipelines.dataset.opening import open_dataset
from data_pipelines.dataset.shuffled_images import ShuffledImages
from data_pipelines.sample import stored_entries
from data_pipelines.synthetic.splits import scene
from tests.support import fused, runs
from tests.support.files import write_files
from vlp.evaluation.tasks import captioning
from vlp.families.fusion.predictor import FusionPredictor

COUNT = 20
SCENES = [scene("vqa-test", number) for number in range(COUNT)]
DATA = f"scenes:vqa-test:{COUNT}"


@pytest.fixture
def evaluate(vlp, fused_run):
    return lambda *arguments: json.loads(vlp("eval", fused_run, *arguments, "--json"))


@pytest.fixture(scope="module")
def model(fused_run):
    return library.load(fused_run)


def logits(model, samples, texts):
    reader = model.predictor
    return torch.stack(
        reader.match([reader.processor.of_sample(one) for one in samples], [reader.token_ids(texts)] * len(samples))
    )


def recalls(scores, right):
    """Plainly, with ties against the model."""
    ranks = [int((row[~own] >= row[own].max()).sum()) for row, own in zip(scores, right, strict=True)]
    return [sum(rank < k for rank in ranks) / len(ranks) for k in (1, 5, 10)]


def test_retrieval_reads_all_pairs_or_a_dual_encoders_shortlist(vlp, evaluate, model, tiny_run):
    texts, dual = [text for one in SCENES for text in one.captions], library.load(tiny_run)
    right, scores = torch.arange(COUNT)[:, None] == torch.arange(3 * COUNT) // 3, logits(model, SCENES, texts)
    whole = evaluate("retrieval", DATA)
    assert list(whole["metrics"].values()) == pytest.approx(recalls(scores.T, right.T) + recalls(scores, right))
    assert evaluate("retrieval", DATA, "--rerank", tiny_run, "--shortlist", 99)["metrics"] == whole["metrics"]
    first = dual.embed_images([one.image for one in SCENES]) @ dual.embed_texts(texts).T

    def reranked(first, second):
        listed = first.topk(6).indices
        return (first - 100).scatter(1, listed, second.gather(1, listed))

    short = evaluate("retrieval", DATA, "--rerank", tiny_run, "--shortlist", 6)
    assert list(short["metrics"].values())[:3] == pytest.approx(recalls(reranked(first.T, scores.T), right.T))
    assert list(short["metrics"].values())[3:] == pytest.approx(recalls(reranked(first, scores), right))
    assert short["protocol"]["shortlist"] == 6 and short["protocol"]["pairs"] < whole["protocol"]["pairs"] / 2


def test_classification_and_vqa_score_what_the_api_gives(evaluate, model):
    samples = list(stored_entries(data := open_dataset("scenes:classes:60")))
    best = model.classify([one.image for one in samples], data.classes, top_k=5)
    hits = [data.classes[one.label] in [p.label for p in own] for one, own in zip(samples, best, strict=True)]
    assert 0 < evaluate("classification", "scenes:classes:60")["metrics"]["top5"] == pytest.approx(sum(hits) / 60)
    hits = [model.answer(one.image, query.text)[0].label in query.answers for one in SCENES for query in one.queries]
    result = evaluate("vqa", DATA)
    assert 0 < result["metrics"]["accuracy"] == pytest.approx(sum(hits) / len(hits))
    assert list(result["metrics"]) == ["accuracy", "accuracy_yes_no", "accuracy_number", "accuracy_other"]


def test_a_model_that_always_says_yes_matches_half_of_the_pairs(evaluate, monkeypatch):
    monkeypatch.setattr(FusionPredictor, "logits", lambda _, head, pictures, rows: [torch.ones(len(rows), 1)])
    result = evaluate("matching", DATA)
    assert (result["metrics"]["accuracy"], result["protocol"]["pairs"]) == (0.5, 6 * COUNT)
    assert evaluate("retrieval", DATA)["metrics"]["text_to_image_r10"] == 0


def test_masked_words_are_hidden_and_counted(evaluate, model, monkeypatch):
    ((_, red, _),), mask = model.predictor.token_ids(["red"]), model.module.special_tokens.mask

    def always_red(_, head, pictures, rows):
        assert all(row.token_ids[place] == mask for row in rows for place in row.output_positions)
        yield torch.eye(99)[[red] * sum(len(row.output_positions) for row in rows)]

    monkeypatch.setattr(FusionPredictor, "logits", always_red)
    reds, rings = (sum(text.count(word) for one in SCENES for text in one.captions) for word in ("red", "ring"))
    result = evaluate("masked-words", DATA, "--word", "Red", "--word", "ring")
    assert (result["metrics"]["accuracy"], result["protocol"]["words"]) == (
        pytest.approx(reds / (reds + rings)),
        reds + rings,
    )


def test_a_word_that_no_caption_has_is_named(model, tmp_path, capsys):
    data = write_files(tmp_path, {"a.png": SCENES[0].image, "a.txt": "a red ring"})
    library.evaluate(model, "mlm", data, words=["Red", "ring"])
    assert "no caption has" not in capsys.readouterr().err
    library.evaluate(model, "mlm", data, words=["Red", "blue"])
    assert "no caption has 'blue', so" in capsys.readouterr().err


def test_nlvr2_is_consistent_only_where_every_pair_of_a_sentence_is_right(evaluate, tmp_path, monkeypatch):
    labels = {"dev-1-0-0": "True", "dev-1-1-0": "False", "dev-1-0-1": "True", "dev-1-1-1": "True"}
    rows = "\n".join(json.dumps({"identifier": key, "sentence": "a", "label": label}) for key, label in labels.items())
    images = {f"dev-1-{pair}-img{side}.png": SCENES[0].image for pair in "01" for side in "01"}
    monkeypatch.setattr(
        FusionPredictor, "logits", lambda _, head, pictures, rows: [torch.eye(2)[[1] * (len(rows) // 2)]]
    )
    result = evaluate("nlvr2", write_files(tmp_path, {"dev.json": rows, **images}) / "dev.json")
    assert result["metrics"] == {"accuracy": 0.75, "consistency": 0.5}


def test_caption_choice_takes_the_better_match(evaluate, model, tmp_path):
    texts = ["a red ring", "a blue bar"]
    choices = [
        {"filename": f"{n}.jpg", "caption": texts[n % 2], "negative_caption": texts[1 - n % 2]} for n in range(5)
    ]
    folder = write_files(tmp_path, {"c.json": json.dumps(choices), **{f"{n}.jpg": SCENES[n].image for n in range(5)}})
    expected = (logits(model, SCENES[:5], texts).argmax(1) == torch.arange(5) % 2).float().mean().item()
    assert evaluate("caption-choice", folder / "c.json")["metrics"]["accuracy"] == pytest.approx(expected)


def test_captions_are_scored_whatever_their_case_and_punctuation():
    references = [["A man's dog doesn't run."], ["Two well-fed cats, asleep indoors"], ["the tall red bus"]]
    estimates, _ = captioning.score(
        ["a man's dog doesn't run", "two well-fed cats asleep indoors", "The tall red bus!"], references
    )
    assert (estimates["bleu4"].value, estimates["cider"].value) == pytest.approx((1, 10))
    assert captioning._tokenized(references[0][0]) == "a man 's dog does n't run"


@pytest.mark.parametrize("task", ["captioning", "masked-words", "matching", "vqa", "nlvr2"])
def test_each_task_prints_a_table_and_a_report(vlp, fused_run, tmp_path, task):
    data = "scenes:pairs-test:20" if task == "nlvr2" else DATA
    assert "20 images" in vlp("eval", fused_run, task, data, "--shuffle-images", "--report", tmp_path / "r.html")
    assert "shuffle_images" in (tmp_path / "r.html").read_text()


def test_shuffled_images_are_all_used_and_none_stays():
    shuffled = list(stored_entries(ShuffledImages(open_dataset(DATA), "seed")))
    assert sorted((one.image, one.regions) for one in shuffled) == sorted((one.image, one.regions) for one in SCENES)
    assert all(a.captions == b.captions and a.image != b.image for a, b in zip(shuffled, SCENES, strict=True))


def test_an_unfit_model_is_refused(vlp, fused_run, tiny_run):
    assert "cannot answer questions" in vlp("eval", tiny_run, "vqa", DATA, status=2)
    assert "cannot match" in vlp("eval", tiny_run, "retrieval", DATA, "--rerank", tiny_run, status=2)
    assert "cannot embed texts" in vlp("eval", fused_run, "retrieval", DATA, "--rerank", fused_run, status=2)
    assert "or embed texts" in vlp("eval", fused_run, "robustness", "scenes:classes:60", status=2)
    assert "not one word" in vlp("eval", fused_run, "masked-words", DATA, "--word", "banana", status=2)


@pytest.mark.parametrize("task", ["masked-words", "captioning"])
def test_a_model_over_regions_trains_and_is_scored_in_bf16(tmp_path, task):
    scored = f"eval.own={{task: {task}, data: '{DATA}'}}"
    run = fused.train(tmp_path, "uniter", "loss.captioning=1", "train={precision: bf16, steps: 2}", scored)
    assert any(key.startswith("eval/own/") for key in runs.metrics(run)[-1])


def test_matching_counts_the_sample_that_is_lent_an_unusable_image(evaluate, tmp_path):
    images = {f"{number}.jpg": one.image[: None if number else 20] for number, one in enumerate(SCENES[:5])}
    write_files(tmp_path, images | {f"{number}.txt": "a red ring" for number in range(5)})
    protocol = evaluate("matching", tmp_path)["protocol"]
    assert (protocol["images"], protocol["skipped"]) == (3, {"unreadable image": 1, "lent an unusable image": 1})
