"""`mpc-approx run`: its readers, its writers, and the command as a whole."""

import concurrent.futures
import csv
import io
import json

import pytest
import task_models
from hypothesis import given
from hypothesis import strategies as st

from mpc_approx import RunError, UsageError, load, party
from mpc_approx.analysis.tasks import check_task
from mpc_approx.inference.tasks import make_plan, open_task
from mpc_approx.inference.tasks.protocol import Party
from mpc_approx.reports.results import ResultWriter
from mpc_approx.support import records

TEXT, PAIR = records.Columns(("text",)), records.Columns(("question", "context"))


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    return task_models.save(tmp_path_factory.mktemp("classifier"), "BertForSequenceClassification", num_labels=3)


def read(tmp_path, name, content, columns=TEXT):
    (tmp_path / name).write_bytes(content.encode())
    return [record.parts for record in records.read(str(tmp_path / name), columns)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "\ufeffOne, two\r\n\r\n three \r\n"),
        ("a.CSV", '\ufeffid,Text\r\n1,"One, two"\r\n,\r\n2,three'),
        ("a.csv", "sep=;\nReviews;;\n\ntext;id;\nOne, two;1;\nthree;2;\n"),
        ("a.csv", 'text\n"One, two"\ntext\nthree\n'),
        ("a.tsv", "id\ttext\n1\tOne, two\n2\tthree\n"),
        ("a.jsonl", '{"text": "One, two", "id": NaN}\n\n"three"\n'),
        ("a.json", '[{"text": "One, two"}, "three"]'),
    ],
)
def test_files_as_people_save_them(tmp_path, name, content):
    assert read(tmp_path, name, content) == [("One, two",), ("three",)]


def test_pairs(tmp_path):
    for name, content in [("a.txt", "q\tc"), ("a.csv", "context,question\nc,q"), ("a.jsonl", '["q", "c"]')]:
        assert read(tmp_path, name, content, PAIR) == [("q", "c")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", " \n", "holds no inputs"),
        ("a.csv", "Good film\nBad film\n", "no header row with 'text'"),
        ("a.csv", "text\nOne, two\n", "line 2 has more cells"),
        ("a.csv", 'text\none\n"two\nthree\n', "line 3: unexpected end"),
        ("a.csv", 'id,text\n1,"a\nb"\n2,\n', "line 4: 'text' is empty"),
        ("a.csv", "text,text\na,b\n", "two columns"),
        ("a.jsonl", '{"text": "a"}\n{"text": "b"', "line 2: bad JSON"),
        ("a.jsonl", '{"text": "a", "text": "b"}', "a key twice"),
        ("a.jsonl", '{"body": "a"}', "'text' is missing"),
    ],
)
def test_what_is_ambiguous_is_refused(tmp_path, name, content, message):
    with pytest.raises(UsageError, match=message):
        read(tmp_path, name, content)


def written(format, inputs, results, columns=("label",)):
    out = io.StringIO()
    with ResultWriter(out, format, inputs, columns) as writer:
        for index, result in results:
            writer.add(index, result)
    return out.getvalue()


@given(st.text("=+-@\t\r\n\x1b\x9b[]/\"',; 1a", min_size=1))
def test_text_stays_text(text):
    table, lines, sheet = (written(each, [{text: text}], [(0, {"label": text})]) for each in ("table", "jsonl", "csv"))
    assert not set("\x1b\x9b\r") & set(table + lines + sheet)
    assert json.loads(lines) == {"row": 1, "input": {text: text}, "result": {"label": text}}
    for row in csv.reader(io.StringIO(sheet)):
        assert len(row) == 3
        assert all(cell[1:].isdigit() or not cell.lstrip().startswith(tuple("=+-@")) for cell in row)


def test_rows_are_written_in_order_and_none_is_held_back():
    inputs = [{"label": "gold"}] * 4
    sheet = written("csv", inputs, [(1, []), (3, {"label": "d"}), (0, [{"label": "a"}, {"label": "b"}])])
    rows = [["row", "input_label", "label"], ["1", "gold", "a"], ["1", "gold", "b"], ["2", "gold", ""]]
    assert list(csv.reader(io.StringIO(sheet))) == [*rows, ["4", "gold", "d"]]


def test_a_failure_keeps_the_rows_done_and_the_old_file(cli, classifier, tmp_path, monkeypatch):
    texts, output = ["a warm film", "dull", "a dog"], tmp_path / "out.csv"
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO("\n".join(texts).encode("utf-8-sig"))))
    output.write_text("old")
    run_batch, calls = Party.run_batch, []

    def lost_at_the_third(*arguments):
        calls.append(arguments)
        if len(calls) == 3:
            raise RunError("The helper is gone.")
        return run_batch(*arguments)

    monkeypatch.setattr(Party, "run_batch", lost_at_the_third)
    status, _, err = cli("run", "--model", classifier, "--batch-size", 1, "-o", output, "--overwrite")
    (partial,) = tmp_path.glob("out.csv.*.partial")
    assert (status, output.read_text()) == (3, "old")
    assert f"2 of 3 inputs are in {partial}" in err
    rows = list(csv.DictReader(io.StringIO(partial.read_text())))
    assert [row["text"] for row in rows] == texts[:2]
    for row in rows:
        logits = task_models.outputs(classifier, row["text"])["logits"]
        assert logits[int(row["label"][-1])] > logits.max() - 0.1  # Rounding may decide a near-tie.


@pytest.mark.slow
def test_ranking_into_a_file(cli, tmp_path):
    (tmp_path / "model").mkdir()
    model = task_models.save(tmp_path / "model", "BertForSequenceClassification", num_labels=1)
    status, out, _ = cli("run", "--model", model, "--query", "who", "dull", "a dog", "-o", tmp_path / "out.jsonl")
    rows = list(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines()))
    assert (status, out, [row["result"] for row in rows]) == (0, "", [{"rank": 1}, {"rank": 2}])
    first, second = (task_models.outputs(model, "who", row["input"]["document"])["logits"] for row in rows)
    assert first > second - 0.1
    assert not list(tmp_path.glob("*.partial"))


@pytest.mark.slow
def test_a_clusters_client(cli, cluster, classifier):
    file = cluster(tls=False, model=classifier, silence_seconds=60)
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        others = [pool.submit(party.serve, file, role, once=True) for role in ("owner", "helper")]
        status, out, err = cli("run", "--cluster", file, "a warm film", "--json")
    assert status == 0, err
    assert not any(each.exception() for each in others)
    logits = task_models.outputs(classifier, "a warm film")["logits"]
    assert logits[int(json.loads(out)["result"]["label"][-1])] > logits.max() - 0.1


def test_mistakes_are_refused_before_any_work(cli, classifier, tmp_path):
    source = tmp_path / "in.txt"
    source.write_text("a dog\n\n" + "a " * 50)
    for arguments, message in [
        (["-i", source], "in.txt, line 3: It has 52 tokens"),
        (["-i", source, "-o", source, "--overwrite"], "is an input too"),
        (["-i", source, "--column", "body"], "have no columns"),
        (["a", "-o", source], "pass --overwrite"),
        (["a", "--question", "who"], "takes no question"),
        (["a", "--pooling", "cls"], "no option 'pooling'"),
    ]:
        status, out, err = cli("run", "--model", classifier, *arguments)
        assert (status, out) == (2, "")
        assert message in err
    assert source.read_text().startswith("a dog")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "kind"), [("BertForQuestionAnswering", "distribution"), ("BertModel", "embedding")]
)
def test_a_check_takes_the_tasks_measure(tmp_path, architecture, kind):
    task = open_task(None, load(task_models.save(tmp_path, architecture)))
    result = check_task(make_plan(task, task.examples(), task.read_options({})), half=())
    assert result.ok, result.faults
    assert [each.kind for each in result.stages["fixed point"].judgements] == [kind]


@pytest.mark.slow
def test_check_and_profile_take_the_same_inputs(cli, classifier, tmp_path):
    (tmp_path / "in.csv").write_text("id,body\n1,a warm film\n2,dull\n")
    inputs = "--model", classifier, "-i", tmp_path / "in.csv", "--column", "body", "--json"
    status, out, _ = cli("check", *inputs, "--half")
    assert (status, json.loads(out)["stages"]["fixed point"]["judgements"][0]["kind"]) == (0, "distribution")
    from_file = json.loads(cli("profile", *inputs)[1])
    assert "argmax" in from_file["patched"]["by_operation"]
    assert from_file == json.loads(cli("profile", "--model", classifier, "--length", 16, "--batch", 2, "--json")[1])
