"""Reading, writing and resuming, around an engine that only echoes."""

import bz2
import contextlib
import datetime
import decimal
import errno
import gzip
import itertools
import json
import os
import random
import resource
import zlib

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jetstream_pt.config import EngineConfig
from jetstream_pt.errors import ConfigError, EngineError
from jetstream_pt.offline import csv_header, csv_rows, lines, parquet_writer
from jetstream_pt.offline.ray_data import Processor
from jetstream_pt.offline.rows import Question, answer_rows
from jetstream_pt.offline.settings import BatchConfig, PoolConfig, RowConfig
from jetstream_pt.orchestrator.outputs import Delta
from jetstream_pt.params import SamplingParams
from tests.offline.stand_in import EchoService, echo

CSV = 'id,prompt\na,"ďábel, ""🔥"""\nb,"two\nlines"\n'
JSONL = '{"id": "a", "prompt": "ďábel, \\"🔥\\""}\n{"id": "b", "prompt": "two\\nlines"}\n'
ANSWERS = [("a", 'ĎÁBEL, "🔥"'), ("b", "TWO\nLINES")]


SAVED = {
    "clean": str.encode,
    **{name: lambda text, name=name: text.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32")},
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: ("\n \n" + text + "\n\n").encode(),
    "no last newline": lambda text: text[:-1].encode(),
    "header case": lambda text: text.replace("prompt", " Prompt").replace("id", "ID").encode(),
    "bzip2 -1": lambda text: bz2.compress(text.encode(), 1),
    "gzip of utf-16": lambda text: gzip.compress(text.encode("utf-16")),
}


@pytest.mark.parametrize("save", SAVED)
@pytest.mark.parametrize(("name", "text"), [("in.csv", CSV), ("in.JSONL.gz", JSONL)])
def test_files_as_people_save_them(run, name, text, save):
    assert [(row["id"], row["text"]) for row in run(name, SAVED[save](text))] == ANSWERS


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("title", ["", "My prompts, March\n\n", "sep=;\n", "Prompt\n"])
def test_delimiters_and_titles(run, delimiter, title):
    text = title + CSV.replace("id,", f"id{delimiter}").replace(',"', f'{delimiter}"') + f"{delimiter}\n"
    assert [(row["id"], row["text"]) for row in run("in.csv", text)] == ANSWERS


def test_plain_text_and_a_single_column(run):
    assert [(row["id"], row["text"]) for row in run("in.txt", "a, b\r\n\r\nc\n")] == [(0, "A, B"), (1, "C")]
    assert [row["text"] for row in run("in.csv", 'prompt\na, b\n"c; d"\n', overwrite=True)] == ["A, B", "C; D"]


def test_a_legacy_encoding_is_named_and_can_be_given(run):
    data = "prompt\nplain\ncafé\n".encode("cp1252")
    assert run("in.csv", data)[1]["error"].startswith("line 3: this is not UTF-8 text")
    assert run("in.csv", encoding="cp1252", overwrite=True)[1]["text"] == "CAFÉ"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"prompt": ', "not JSON"),
        ('"text"', "must be a JSON object"),
        ('{"prompt": "a", "prompt": "b"}', "'prompt' appears twice"),
        ('{"prompt": "a", "Prompt": "b"}', "mean the same"),
        ('{"prompt": 3}', "must be text"),
        ('{"other": "\\ud83d"}', "no 'prompt'"),
        ('{"prompt": "refuse"}', "refused"),
        ('{"prompt": "a", "messages": []}', "both"),
        ("""{"prompt": "a", "stop": "['.' ',']"}""", "neither JSON nor"),
        ('{"prompt": "a", "tools": [{"name": "f"}]}', "add --chat"),
        ('{"prompt": "a\0"}', "NUL character"),
        ('{"prompt": "a", "temperature": NaN}', "temperature must be"),
        ('{"prompt": "a", "sampling_params": {"temprature": 1}}', "did you mean 'temperature'"),
        ('{"prompt": "a", "x": ' + "[" * 200 + "]" * 200 + "}", "more than 100 levels"),
        ("[" * 4000, "cannot be read|not JSON"),
        ('{"prompt": "' + "a" * 12000 + '"}', "longer than the limit of 5000"),
    ],
    ids=lambda value: value[:30],
)
@pytest.mark.parametrize("output", ["out.jsonl", "out.parquet"])
def test_a_bad_row_gets_its_line_and_the_job_goes_on(run, monkeypatch, line, message, output):
    monkeypatch.setattr(lines, "MAX_ROW_CHARACTERS", 5000)
    rows = run("in.jsonl", f'{{"prompt": "x"}}\n\n{line}\n{{"prompt": "y"}}\n', output)
    assert [(row["id"], row.get("text")) for row in rows] == [(0, "X"), (1, None), (2, "Y")]
    assert rows[1]["error"].startswith("line 3: ") and any(part in rows[1]["error"] for part in message.split("|"))
    assert run.summary[:2] == (3, 1)


def test_a_stray_quote_or_comma_spoils_one_row(run, monkeypatch):
    monkeypatch.setattr(csv_rows, "MAX_ROW_CHARACTERS", 30)
    rows = run("in.csv", 'id,prompt\na,"open\nb,fine\nc,one, two\nd,"also open\n' + "e,last\n" * 5)
    assert [(row["id"], row.get("text")) for row in rows[:5]] == [
        *(("a", None), ("b", "FINE"), ("c", None), ("d", None), ("e", "LAST"))
    ]
    assert len(rows) == 9 and "line 2: " in rows[0]["error"] and "line 4: the row has 3 cells" in rows[2]["error"]


def test_quotes_that_never_close_are_not_followed_again_from_every_line(monkeypatch):
    fed, reader = itertools.count(), csv_rows.csv.reader
    monkeypatch.setattr(csv_rows.csv, "reader", lambda lines, **how: reader((next(fed) and x for x in lines), **how))
    next(fed)
    header = csv_header.Header(lines.Line(0, "a,b"), ",", ["a", "b"], spaced=False)
    records = list(csv_rows._records((lines.Line(number, 'a","b') for number in range(1, 501)), header, True))
    assert len(records) == 500 and all("do not pair up" in problem for *_, problem in records)
    assert next(fed) < 2500


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("in.csv", "id,question\n1,a\n", "no header with a column 'prompt'.*--prompt_column"),
        ("in.jsonl", '{"question": "a"}\n', "only 'question': set --prompt_column"),
        ("in.csv", "prompt,x,x\n", "two columns named 'x'"),
        ("in.csv", b"PK\3\4....", "Excel"),
        ("in.xlsx", "", "save it as CSV"),
        ("in.json", '[\n{"prompt": "a"}\n]', "not JSON Lines"),
        ("in.jsonl", "\n", "no rows"),
        ("in.jsonl.gz", gzip.compress(JSONL.encode(), mtime=0)[:-9], "cut short"),
        ("in.parquet", "text", "as Parquet"),
        ("missing.txt", None, "does not exist"),
    ],
)
def test_a_bad_file_is_refused_before_the_engine_starts(run, tmp_path, name, data, message):
    with pytest.raises(ConfigError, match=message):
        run(name, data, answerer=None)
    assert not list(tmp_path.glob("out*"))


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        (
            {"Max Tokens": " 8 ", "top-p": "0,5", "ignoreEos": "TRUE"},
            {"max_tokens": 8, "top_p": 0.5, "ignore_eos": True},
        ),
        ({"max_tokens": 8.0, "seed": None, "temperature": ""}, {"max_tokens": 8}),
        ({"stop": '["a", "b"]', "logit_bias": '{"5": 1}'}, {"stop": ["a", "b"], "logit_bias": {"5": 1}}),
        ({"stop": "['.', ',']", "logit_bias": "{5: 1.0}"}, {"stop": [".", ","], "logit_bias": {"5": 1}}),
        ({"stop": "('a',)", "choice": """["it's", 'x']""", "n": " "}, {"stop": ["a"], "choice": ["it's", "x"]}),
        ({"stop": "[]", "sampler": " topk ", "regex": " [ab]"}, {"sampler": "topk", "regex": " [ab]"}),
        ({"stop": " the", "json_schema": "{'const': None}"}, {"stop": [" the"], "json_schema": '{"const":null}'}),
        ({"stop": '("', "guided_choice": "['a']"}, {"stop": ['("'], "choice": ["a"]}),
        ({"max_tokens": "1.2E+01"}, {"max_tokens": 12}),
        ({"stop": "[end]", "sampling_params": {"n": 2, "top_k": None}}, {"stop": ["[end]"], "n": 2}),
    ],
)
def test_cells_become_parameters(columns, expected):
    service, question = EchoService(), Question(0, {"prompt": "a", **columns})
    list(answer_rows(service, [question], SamplingParams(), RowConfig()))
    assert service.last_params.to_json() == expected
    list(answer_rows(service, [question], SamplingParams(), RowConfig(row_params=False)))
    assert service.last_params == SamplingParams()


def test_an_ambiguous_number_is_not_guessed(run):
    first, _ = run("in.csv", "prompt;max_tokens\na;1.000\nb;1\n")
    assert "max_tokens must be an integer, not '1.000'" in first["error"]


def test_a_misspelt_parameter_column_is_pointed_out(run, caplog):
    run("in.csv", "prompt,temprature\na,1\n")
    assert "did you mean 'temperature'" in caplog.text


def test_columns_named_like_answers_are_kept(run):
    (row,) = run("in.jsonl", '{"text": "a\u2028b", "input_text": 1, "error": 2}', prompt_column="text")
    assert (row["text"], row["input_input_text"], row["input_text"], row["input_error"]) == (
        "A\u2028B",
        "a\u2028b",
        1,
        2,
    )


def test_parquet_columns_keep_their_types(run, tmp_path, monkeypatch):
    monkeypatch.setattr(parquet_writer, "_GROUP_ROWS", 7)
    extra = {
        "when": datetime.datetime(2020, 1, 2),
        "price": decimal.Decimal("1.50"),
        "blob": b"\xff",
        "x": float("inf"),
    }
    table = pa.Table.from_pylist([{"prompt": f"p{number}", "text": number, **extra} for number in range(300)])
    pq.write_table(table, tmp_path / "in.parquet")
    rows = run("in.parquet", output="out.parquet")
    assert [(row["id"], row["input_text"], row["text"]) for row in rows] == [(n, n, f"P{n}") for n in range(300)]
    assert extra.items() <= rows[-1].items()
    as_json = {"when": "2020-01-02T00:00:00", "price": "1.50", "blob": "/w==", "x": None}
    assert as_json.items() <= run("in.parquet")[0].items()
    assert not list(tmp_path.glob("*.partial"))


@pytest.mark.parametrize("group", [1, 100])
def test_json_columns_that_disagree_become_text_in_parquet(run, monkeypatch, group):
    monkeypatch.setattr(parquet_writer, "_GROUP_ROWS", group)
    first = {"prompt": "a", "wider": 1, "mixed": 1, "empty": {}, "big": 2**60 + 1}
    second = {"prompt": "b", "wider": 0.5, "mixed": "x", "late": [1], "big": 0.5, "n": 2}
    rows = run("in.jsonl", f"{json.dumps(first)}\n{json.dumps(second)}", "out.parquet")
    assert [[row[name] for name in ("wider", "mixed", "empty", "late", "big")] for row in rows] == [
        [1.0, "1", "{}", None, str(2**60 + 1)],
        [0.5, "x", None, [1], "0.5"],
    ]
    assert [sample["text"] for sample in rows[1]["samples"]] == ["B", "B"]


@pytest.mark.parametrize("value", ["[1.5, true]", "[" * 90 + "]" * 90], ids=["true among floats", "deep"])
def test_what_parquet_would_change_or_not_read_back_becomes_text(run, value):
    assert run("in.jsonl", f'{{"prompt": "a", "x": {value}}}', "out.parquet")[0]["x"] == value


def failing_after(count):
    def answerer(*arguments):
        answers = list(itertools.islice(echo(*arguments), count))
        random.Random(count).shuffle(answers)
        yield from answers
        raise KeyboardInterrupt

    return answerer


TWENTY = "".join(f"p{number}\n" for number in range(20))


@pytest.mark.parametrize("output", ["out.jsonl", "out.parquet", "out.csv"])
def test_an_interrupted_job_resumes_past_a_torn_row(run, tmp_path, output):
    expected = run("in.txt", TWENTY, "whole" + output)
    for count in (0, 3, 1, 9):
        with pytest.raises(KeyboardInterrupt):
            run("in.txt", output=output, answerer=failing_after(count))
        if count:
            with (tmp_path / (output if output == "out.jsonl" else f"{output}.partial")).open("ab") as file:
                file.write(b'{"id": 99}\n{"id": \0\0')
    assert run("in.txt", output=output, engine=EngineConfig(model_id="echo", batch_size=3)) == expected
    assert run.summary.resumed == 13
    assert run("in.txt", output=output, answerer=None) == expected  # A finished job needs no engine.
    (tmp_path / output).unlink()
    assert run("in.txt", output=output) == expected and run.summary.resumed == 0


@pytest.mark.parametrize("output", ["out.jsonl", "out.parquet"])
def test_a_file_that_cannot_grow_is_one_line_and_the_job_resumes(run, tmp_path, output):
    expected = run("in.txt", TWENTY * 100, "whole" + output)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(ConfigError, match=rf"^cannot write \S+{output}\S*: File too large; .* to resume$"):
            run("in.txt", output=output)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert run("in.txt", output=output) == expected and run.summary.resumed


@pytest.mark.parametrize("output", ["out.jsonl", "out.parquet"])
def test_the_disk_may_fill_at_any_sync(run, tmp_path, monkeypatch, output):
    expected = run("in.txt", TWENTY, "whole" + output)
    for room in itertools.count():
        syncs = itertools.count()

        def fsync(_, room=room, syncs=syncs):
            if next(syncs) >= room:
                raise OSError(errno.ENOSPC, "No space left on device")

        monkeypatch.setattr(os, "fsync", fsync)
        try:
            run("in.txt", output=f"{room}{output}")
            break
        except ConfigError as error:
            assert "No space left on device" in str(error) and not list(tmp_path.glob("*.tmp"))
        monkeypatch.setattr(os, "fsync", lambda _: None)
        assert run("in.txt", output=f"{room}{output}") == expected
    assert room >= 5


def test_a_lost_engine_stops_the_job_and_spoils_no_row():
    service = EchoService()
    service.submit = lambda job, sink: sink(Delta(0, None, "", "error", error=EngineError("worker is lost")))
    with pytest.raises(EngineError, match="worker is lost"):
        next(answer_rows(service, [Question(0, {"prompt": "a"})], SamplingParams(), RowConfig()))


def test_resuming_onto_anything_else_is_refused(run, tmp_path):
    (tmp_path / "model").mkdir()
    weights, output, record = (
        tmp_path / name for name in ("model/a.safetensors", "out.jsonl", "out.jsonl.resume.json")
    )
    weights.write_text("old")
    (tmp_path / "plugin.py").write_text("old")
    engine = EngineConfig(model_id=tmp_path / "model", hf_token="secret", sampler_plugin=tmp_path / "plugin.py")
    with pytest.raises(KeyboardInterrupt):
        run("in.txt", TWENTY, answerer=failing_after(5), engine=engine)
    assert "secret" not in record.read_text()
    with pytest.raises(ConfigError, match="--max_tokens was the default and is now 9"):
        run("in.txt", engine=engine, max_tokens=9)
    for path, old, new, message in [
        (tmp_path / "in.txt", "p19", "p91", "the input has changed"),
        (weights, "old", "new", "the model or a plugin has changed"),
        (tmp_path / "plugin.py", "old", "new", "the model or a plugin has changed"),
        (output, "P1", "Q1", "has been edited"),
        (record, '"version": 2', '"version": 3', "has version 3"),
        (record, '"rows"', "", "is damaged"),
        (record, '"causes": {', '"causes": {"a": 1', "is damaged"),
    ]:
        text = path.read_text()
        path.write_text(text.replace(old, new))
        with pytest.raises(ConfigError, match=message):
            run("in.txt", engine=engine)
        path.write_text(text)
    assert len(run("in.txt", engine=engine)) == 20 and run.summary.resumed == 5


@pytest.mark.parametrize(("before", "after"), [(128, 64), (64, 128)])
def test_an_engine_of_another_size_gives_the_same_answers_or_none(run, tmp_path, before, after):
    text, flags = TWENTY + "x" * 60 + "\nlast\n", {"max_tokens": 8}
    with pytest.raises(KeyboardInterrupt):
        run("in.txt", text, answerer=lambda *job: failing_after(5)(*job, before), **flags)
    with pytest.raises(ConfigError, match=f"room for {before} tokens .* now has {after}, so line 21 could get another"):
        run("in.txt", answerer=lambda *job: echo(*job, after), **flags)
    assert len(run("in.txt", answerer=lambda *job: echo(*job, before), **flags)) == 22 and run.summary.resumed == 20


def test_beams_are_not_resumed_on_a_cache_of_another_size(run):
    text = '{"prompt": "a"}\n{"prompt": "b"}\n{"prompt": "c", "num_beams": 2}\n'
    with pytest.raises(KeyboardInterrupt):
        run("in.jsonl", text, answerer=failing_after(1))
    with pytest.raises(ConfigError, match="tokens in its cache and now has 4096, so line 3 could"):
        run("in.jsonl", answerer=lambda *job: echo(*job, 4096))


def test_a_job_of_the_first_release_resumes_unless_its_rows_were_read_otherwise(run, tmp_path):
    def as_released(cell):
        with pytest.raises(KeyboardInterrupt):
            run("in.csv", f"id,prompt\na,{cell}\nb,y\n", answerer=failing_after(1), overwrite=True)
        line, record = b'{"id": "a", "prompt": "x", "text": "X"}\n', tmp_path / "out.jsonl.resume.json"
        counts = {"rows": 1, "errors": 0, "bytes": len(line), "crc32": zlib.crc32(line), "finished": False}
        record.write_text(json.dumps({"version": 1, "job": json.loads(record.read_text())["job"], **counts}))
        (tmp_path / "out.jsonl").write_bytes(line)

    as_released("x")
    assert [row["text"] for row in run("in.csv")] == ["X", "Y"] and run.summary.resumed == 1
    as_released("  x")
    with pytest.raises(ConfigError, match="an earlier release read line 2 of the input otherwise"):
        run("in.csv")


@pytest.mark.parametrize(
    ("columns", "finished", "resumes"),
    [
        ({"tools": [{"name": "time"}]}, False, False),
        ({"tools": [{"name": "time"}]}, True, True),
        ({"tools": None, "system": "Linux"}, False, True),
    ],
)
def test_a_job_of_the_first_release_does_not_begin_halfway_to_use_a_column(run, tmp_path, columns, finished, resumes):
    with contextlib.suppress(KeyboardInterrupt):
        text = f"{json.dumps({'prompt': 'a', **columns})}\n" * 2
        run("in.jsonl", text, chat=True, answerer=echo if finished else failing_after(1))
    record = tmp_path / "out.jsonl.resume.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"version": 1}))
    if resumes:
        assert len(run("in.jsonl", chat=True)) == 2 and run.summary.resumed == 1 + finished
    else:
        with pytest.raises(ConfigError, match="an earlier release read line 1 of the input otherwise"):
            run("in.jsonl", chat=True)


def test_the_summary_counts_causes_and_short_answers_across_runs(run):
    rows = [{"prompt": "ab", "max_tokens": 1}, {"prompt": "a", "n": 0}, {"prompt": "refuse"}, {"prompt": "a", "n": -5}]
    with pytest.raises(KeyboardInterrupt):
        run("in.jsonl", "".join(json.dumps(row) + "\n" for row in rows * 2), answerer=failing_after(4))
    run("in.jsonl")
    first, *others = str(run.summary).splitlines()
    assert first.startswith("8 rows (6 with an error, 4 from an earlier run); generated 1 tokens in ")
    assert others == [
        "  cut short by max_tokens or the context: 2",
        "  cache hits: 0 of 2 prompt tokens (0%)",
        "  errors: 4 like line 2: n must be at least 1, not 0",
        "  errors: 2 like line 3: refused",
    ]


def test_files_that_are_not_the_jobs_own_are_safe(run, tmp_path):
    (tmp_path / "out.jsonl").write_text("precious")
    with pytest.raises(ConfigError, match=r"no resume record.*--overwrite"):
        run("in.jsonl", JSONL)
    with pytest.raises(KeyboardInterrupt):
        run("in.jsonl", answerer=failing_after(0), overwrite=True)
    assert (tmp_path / "out.jsonl").read_text() == "precious"
    with pytest.raises(ConfigError, match="the input itself"):
        run("in.jsonl", output="in.jsonl", overwrite=True)
    with pytest.raises(ConfigError, match="another job is writing"):
        run("in.jsonl", overwrite=True, answerer=lambda *_: run("in.jsonl", overwrite=True))


def test_a_long_run_of_bad_rows_is_reported_as_it_goes():
    endless = (Question(number, {"prompt": "refuse"}) for number in itertools.count())
    answers = answer_rows(EchoService(), endless, SamplingParams(), RowConfig())
    assert [answer.number for answer in itertools.islice(answers, 9000)] == list(range(9000))


def test_flags_that_would_do_nothing_are_refused():
    with pytest.raises(ConfigError, match="--ray_address needs --replicas"):
        PoolConfig(ray_address="auto")
    with pytest.raises(ConfigError, match="--decode_workers serves one engine"):
        Processor("echo", replicas=2, decode_workers=["127.0.0.1:1"])
    with pytest.raises(ConfigError, match=r"--params: .*did you mean 'top_k'"):
        BatchConfig(input="a", output="b", params='{"topk": 1}')
