"""Heddle's logs and traces in the programs that read them."""

import contextlib
import csv
import html
import io
import json
import re
import time
import urllib.parse
import urllib.request

import numpy as np
import pytest
import yaml
from PIL import Image
from programs import run
from tensorboard import program
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata

ODD_NAME = '=a, "b"\nc'


@pytest.fixture
def log(tmp_path):
    """Of a run that logs -1 for steps 0 to 7, and resumes at step 5 to log step / 4 up to step 9."""
    for _ in range(2):
        run("interop_driver", "log", tmp_path, devices=2)
    return tmp_path / "lightning_logs/version_0"


EXPECTED = [(step, -1 if step < 5 else step / 4) for step in range(10)]


def test_tensorboards_python_reader_finds_each_step_once_and_the_hyperparameters(log):
    events = EventAccumulator(str(log)).Reload()
    assert [(event.step, event.value) for event in events.Scalars(ODD_NAME)] == EXPECTED
    [content] = events.PluginTagToContent("hparams").values()
    values = metadata.parse_session_start_info_plugin_data(content).hparams
    assert (values["lr"].number_value, values["note"].string_value, values["warm"].bool_value) == (1e-5, ODD_NAME, True)


def serve(log):
    """Starts TensorBoard. Returns a function that fetches a route, and waits until a list has `count` entries."""
    board = program.TensorBoard()
    board.configure(logdir=str(log), host="127.0.0.1", port=0)
    url = board.launch()
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def fetch(route, count=None, **query):
        address = f"{url}data/plugin/{route}?{urllib.parse.urlencode({'run': '.', **query})}"
        if count is None:
            return opener.open(address).read()
        served = None
        for _ in range(60):  # It reads the files in the background.
            with contextlib.suppress(OSError):
                served = json.load(opener.open(address))
            if served is not None and len(served) == count:
                return served
            time.sleep(0.5)
        raise AssertionError(f"{address} served {served}")

    return fetch


def pixels_of(fetch, entry):
    png = fetch("images/individualImage", **dict(urllib.parse.parse_qsl(entry["query"])))
    Image.open(io.BytesIO(png)).verify()  # the checksums
    return np.atleast_3d(Image.open(io.BytesIO(png)))


def test_the_tensorboard_server_serves_the_same(log):
    assert [(step, value) for _, step, value in serve(log)("scalars/scalars", 10, tag=ODD_NAME)] == EXPECTED


def test_the_tensorboard_server_serves_each_steps_image_histogram_and_text_once(log):
    fetch = serve(log)
    for channels in (1, 3, 4):
        for step, entry in enumerate(fetch("images/images", 10, tag=f"ramp{channels}")):
            ramp = np.arange(24).reshape(4, 2, 3)[:channels] + (0 if step < 5 else 10 * step)
            assert entry["step"] == step
            np.testing.assert_array_equal(pixels_of(fetch, entry), ramp.transpose(1, 2, 0))
    for step, (_, served_step, bins) in enumerate(fetch("histograms/histograms", 10, tag="squares")):
        counts, edges = np.histogram(np.arange(100) ** 2 - step, bins=64)
        assert served_step == step
        np.testing.assert_allclose(bins, np.stack([edges[:-1], edges[1:], counts], 1), rtol=1e-6)
    for entry in fetch("text/text", 10, tag=r"odd \xff"):
        shown = re.fullmatch(r"<pre><code>([^<]*)\n</code></pre>", entry["text"])
        assert html.unescape(shown[1]) == "# <s>a</s> *b* &amp;\n```\n| \u00e9 \\xc3"


def test_the_tensorboard_server_shows_the_gans_samples_reaching_the_ring(tmp_path):
    run("gan", "--logs", tmp_path, devices=2)
    fetch = serve(tmp_path / "lightning_logs/version_0")
    entries = fetch("images/images", 7, tag="samples")
    assert [entry["step"] for entry in entries] == [0, 500, 1000, 1500, 2000, 2500, 2999]

    def share_on_ring(entry, channel):
        rows, columns = np.nonzero(pixels_of(fetch, entry)[:, :, channel])
        return np.mean(abs(np.hypot(rows - 95.5, columns - 95.5) / 32 - 2) < 0.4)

    assert share_on_ring(entries[0], 2) > 0.99  # the real points
    assert share_on_ring(entries[0], 0) < 0.1
    assert share_on_ring(entries[-1], 0) > 0.7
    assert sum(count for _, _, count in fetch("histograms/histograms", 7, tag="radius")[-1][2]) == 2000


def test_pythons_csv_and_yaml_readers_find_the_same(log):
    with (log / "metrics.csv").open(newline="") as file:
        assert [(int(row["step"]), float(row[f"'{ODD_NAME}"])) for row in csv.DictReader(file)] == EXPECTED
    assert yaml.safe_load((log / "hparams.yaml").read_text()) == {"lr": 1e-5, "note": ODD_NAME, "warm": True}


def test_the_trace_is_json_whose_spans_nest_on_each_track(tmp_path):
    run("iris", "--epochs=2", devices=2, profile=tmp_path / "trace.json")
    spans = [event for event in json.loads((tmp_path / "trace.json").read_text()) if event["ph"] == "X"]
    for rank in (1, 2):
        own = sorted((span for span in spans if (span["pid"], span["tid"]) == (rank, 1)), key=lambda span: span["ts"])
        assert {span["name"] for span in own} == {"data", "forward", "backward", "communication", "optimizer"}
        open_ends = []
        for span in own:
            open_ends = [end for end in open_ends if end > span["ts"] + 0.002]
            assert all(span["ts"] + span["dur"] <= end + 0.002 for end in open_ends)
            open_ends.append(span["ts"] + span["dur"])
