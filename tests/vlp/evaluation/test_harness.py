import io
import json

import numpy as np
import pytest
import torch
from scipy.stats import binomtest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, balanced_accuracy_score
from sklearn.neighbors import KNeighborsClassifier

import vlp as library
from data_pipelines.synthetic.splits import KINDS, scene
from tests.support import runs
from tests.support.files import entries, picture, write_files, write_tar
from vlp.evaluation import intervals, suites
from vlp.evaluation.tasks import robustness

NAMES = [" ".join(kind) for kind in KINDS]
SCENES = [scene("classes", number) for number in range(270)]
TEST, TRAIN = SCENES[:90], SCENES[90:]


def write_benchmark(folder, members, notes, splits=(("test", TEST), ("train", TRAIN))):
    for split, samples in splits:
        for shard in (0, 1):
            files = {
                f"s{s.key}.{kind}": data
                for s in samples[shard::2]
                for kind, data in {"webp": s.image, **members(s)}.items()
            }
            write_tar(folder / split / f"{shard}.tar", files)
        write_files(folder, {f"{split}/nshards.txt": "2\n"})
    return write_files(folder, notes)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("benchmarks")
    notes = {"classnames.txt": "\n".join(NAMES), "zeroshot_classification_templates.txt": "a {c}\nthe {c}.\n"}
    write_benchmark(root / "wds_vtab-cifar10", lambda s: {"cls": str(s.label)}, notes)
    write_benchmark(
        root / "wds_vtab-cifar100", lambda s: {"cls": str(s.label // 5)}, {"classnames.txt": "\n".join(NAMES[::5])}
    )
    write_benchmark(root / "wds_flickr30k", lambda s: {"txt": "\n".join(s.captions)}, {"dataset_type.txt": "retrieval"})
    return root


@pytest.fixture
def evaluate(vlp, tiny_run, root, monkeypatch):
    monkeypatch.setenv("VLP_BENCHMARKS", str(root))
    return lambda *arguments: json.loads(vlp("eval", tiny_run, *arguments, "--json"))


@pytest.fixture(scope="module")
def vectors(tiny_run):
    """Training vectors and labels, then the test set's."""
    model = library.load(tiny_run)
    return [
        part for s in (TRAIN, TEST) for part in (model.embed_images(x.image for x in s).numpy(), [x.label for x in s])
    ]


def test_a_suite_uses_each_sets_own_prompts_and_layout(evaluate, root, vlp, tiny_run):
    suite, alone = evaluate("suite", "cifar"), evaluate("classification", root / "wds_vtab-cifar10")
    assert suite["protocol"]["vtab-cifar10"]["templates"] == alone["protocol"]["templates"] == ["a {}", "the {}."]
    assert suite["metrics"]["mean"] == pytest.approx(
        (alone["metrics"]["top1"] + suite["metrics"]["vtab-cifar100/top1"]) / 2
    )
    assert all(low <= suite["metrics"][name] <= high > low for name, (low, high) in suite["intervals"].items())
    assert suite["chance"]["mean"] == pytest.approx((1 / len(NAMES) + 1 / len(NAMES[::5])) / 2)
    assert alone["chance"]["top5"] == pytest.approx(5 / len(NAMES))
    assert evaluate("suite", "flickr30k")["protocol"]["flickr30k"]["captions"] == 270
    assert "wds_imagenet1k_test is not there" in vlp("eval", tiny_run, "suite", "datacomp", status=2)
    assert len({member.data for member in suites.members("datacomp")}) == 31


def test_a_test_set_that_lacks_a_shard_is_refused(vlp, tiny_run, root):
    assert "nshards.txt says 2" in vlp(
        "eval", tiny_run, "classification", root / "wds_vtab-cifar10/test/0.tar", status=2
    )


def test_of_two_classes_with_one_name_the_first_wins(evaluate, tmp_path):
    write_benchmark(tmp_path, lambda s: {"cls": str(int(s.label >= 10))}, {"classnames.txt": "missile\nmissile"})
    assert evaluate("classification", tmp_path)["metrics"] == pytest.approx(
        {"top1": 1 / 3, "top5": 1, "mean_per_class_recall": 0.5}
    )


def test_mean_average_precision_is_scikit_learns(evaluate, tiny_run, vectors, tmp_path):
    def marks(sample):
        return np.array([sample.label % 5 == 0, sample.label < 12, sample.label % 2], np.float32)

    def members(sample):
        np.save(file := io.BytesIO(), marks(sample))
        return {"npy": file.getvalue()}

    result = evaluate("classification", write_benchmark(tmp_path, members, {"classnames.txt": "circle\nred\nodd"}))
    scores = (
        vectors[2]
        @ library.load(tiny_run).embed_texts(f"a photo of a {name}." for name in ("circle", "red", "odd")).numpy().T
    )
    expected, (low, high) = (
        average_precision_score([*map(marks, TEST)], scores),
        result["intervals"]["mean_average_precision"],
    )
    assert result["metrics"] == pytest.approx({"mean_average_precision": expected}, abs=1e-5)
    assert expected - 0.2 < low < expected < high < expected + 0.2


def test_probes_agree_with_scikit_learn_and_learn(evaluate, vectors):
    train, train_labels, test, labels = vectors[0], np.array(vectors[1]) // 5, vectors[2], np.array(vectors[3]) // 5
    probe, knn = (evaluate(task, "benchmark:vtab-cifar100") for task in ("linear-probe", "knn"))
    theirs = LogisticRegression(C=1 / probe["protocol"]["l2_penalty"], max_iter=5000, tol=1e-6).fit(train, train_labels)
    assert probe["metrics"]["top1"] == pytest.approx(theirs.score(test, labels), abs=0.023)
    neighbours = KNeighborsClassifier(20, metric="cosine", weights=lambda distance: np.exp(-distance / 0.07))
    expected = balanced_accuracy_score(labels, neighbours.fit(train, train_labels).predict(test))
    assert knn["metrics"]["mean_per_class_recall"] == pytest.approx(expected)
    one, many = (evaluate("few-shot", "benchmark:vtab-cifar100", f"--shots={n}")["metrics"]["top1"] for n in (1, 25))
    assert 1 / 6 < one < many and probe["metrics"]["top1"] > 0.5
    assert (probe["protocol"]["train_images"], probe["protocol"]["test_images_also_in_train"]) == (180, 0)


def test_a_probe_matches_classes_by_name_and_never_fits_its_test_set(evaluate, vlp, tiny_run, tmp_path):
    write_files(tmp_path / "a", {f"{NAMES[s.label].split()[0]}/{s.key}.jpg": s.image for s in TRAIN})
    write_files(tmp_path / "b", {f"yellow/{s.key}.jpg": s.image for s in TRAIN if "yellow" in NAMES[s.label]})
    result = evaluate("knn", tmp_path / "b", "--train-data", tmp_path / "a")
    assert result["metrics"]["top1"] > 0.5 and result["protocol"]["test_images_also_in_train"] == 30
    assert "its own test set" in vlp("eval", tiny_run, "knn", tmp_path / "a", status=2)


def test_caption_choice_counts_a_tie_as_wrong_and_reports_missing_images(evaluate, tiny_run, tmp_path):
    model = library.load(tiny_run)
    swaps = {n: {"filename": f"{n}.jpg", "caption": NAMES[n], "negative_caption": NAMES[29 - n]} for n in range(30)}
    ties = {0: {**swaps[0], "negative_caption": NAMES[0]}, 1: {**swaps[1], "filename": "gone.jpg"}}
    write_files(
        tmp_path,
        {
            "swap.json": json.dumps(swaps),
            "tie.json": json.dumps(ties),
            **{f"images/{n}.jpg": TEST[n].image for n in range(30)},
        },
    )
    right = sum(
        model.classify(TEST[n].image, [NAMES[n], NAMES[29 - n]], templates="{}")[0].label == NAMES[n] for n in range(30)
    )
    result = evaluate("caption-choice", tmp_path)
    assert result["metrics"] == pytest.approx({"accuracy": right / 31, "accuracy_swap": right / 30, "accuracy_tie": 0})
    assert (result["protocol"]["skipped_choices"], result["protocol"]["skipped"]) == (1, {"missing image": 1})


def test_each_corruption_grows_with_its_level(evaluate):
    image = picture(size=(8, 8)).resize((224, 224), 0)
    for kind, strengths in robustness.STRENGTHS.items():
        harm = [np.abs(np.array(robustness.corrupt(image, kind, s)) - np.array(image, float)).mean() for s in strengths]
        assert 0 < harm[0] < harm[1] < harm[2]
    metrics = evaluate("robustness", "scenes:classes:150")["metrics"]
    assert metrics.pop("top1") == evaluate("classification", "scenes:classes:150")["metrics"]["top1"]
    assert metrics.pop("top1_spoiled") == metrics["top1_corrupted"]
    assert metrics.pop("top1_corrupted") == pytest.approx(sum(metrics.values()) / 12) and len(set(metrics.values())) > 1


def test_intervals_are_wilsons_and_copies_of_a_caption_do_not_narrow_them():
    for right in (0, 7, 40):
        hits = torch.arange(40) < right
        expected = tuple(binomtest(right, 40).proportion_ci(method="wilson"))
        assert intervals.proportion(hits)[1:] == pytest.approx(expected, abs=1e-6)
        assert intervals.proportion(hits.repeat(5), torch.arange(40).repeat(5))[1:] == pytest.approx(expected, abs=1e-6)


def test_several_models_give_one_table_and_a_report_that_keeps_names_text(vlp, tiny_run, tmp_path):
    data = write_benchmark(tmp_path / "data", lambda s: {"cls": str(s.label % 2)}, {"classnames.txt": "<i>a\nb"})
    earlier = tiny_run / "checkpoints/step-00000002"
    heading, top1, *_ = vlp(
        "eval", tiny_run, "classification", data, "--compare", earlier, "--report", tmp_path / "r.html"
    ).splitlines()
    assert heading.split() == [str(tiny_run), str(earlier)] and top1.count("%") == 2
    page = (tmp_path / "r.html").read_text()
    assert page.count("Confusion matrix") == 2 and page.count("<figure>") == 48
    assert "&lt;i&gt;a" in page and "<i>" not in page


@pytest.mark.parametrize("task", ["classification", "retrieval"])
def test_two_ranks_give_one_ranks_figures(evaluate, tiny_run, task):
    data = "scenes:classes:150"
    command = [
        *runs.launcher("--multi_gpu", forks=True),
        "-m",
        "tests.support.shared_command",
        "eval",
        tiny_run,
        task,
        data,
    ]
    output, log = runs.finish(runs.start([*command, "--json"]))
    assert "shared by 2 ranks" in log and "shared by 1 ranks" not in log
    (line,) = [line for line in output.splitlines() if line.startswith("{")]
    assert json.loads(line) == evaluate(task, data)
    assert json.loads(line)["protocol"]["images"] == len(entries(data))


def test_mistakes_show_before_any_image_is_embedded(vlp, tiny_run, root, monkeypatch):
    monkeypatch.setattr(
        "vlp.modeling.contrastive_predictor.ContrastivePredictor.embed_pixels", lambda *_: pytest.fail("embedded")
    )
    data = root / "wds_vtab-cifar10"
    assert "no such folder" in vlp("eval", tiny_run, "classification", data, "--compare=typo", status=2)
    assert "labels but no captions" in vlp("eval", tiny_run, "retrieval", data, status=2)
