import json

from tests.study.test_analysis import ACCURACY, analyse, run, vary
from tracekit.study.results import read_study


def varied():
    return vary(ACCURACY, *([run(f"{k}", lift) for k in range(2)] for lift in (0, 0.1)))


def test_what_is_read_is_written_again_to_the_byte(tmp_path):
    for document in (analyse(everything=[0, 0], without_labels=[0.2, 0.1])[1], varied()):
        text = json.dumps(document, allow_nan=False)
        (tmp_path / "study.json").write_text(text)
        assert json.dumps(read_study(tmp_path).model_dump()) == text


def test_keys_keep_their_order_since_a_resumed_study_compares_the_files_bytes():
    document = varied()
    assert " ".join(document) == "metric unit ranking effects reference arms mse_matrix traces conclusions vary"
    assert " ".join(document["vary"]["comparisons"][0]) == "a b scope mean low high pairs traces detectable same_runs"


def test_an_early_study_is_still_read(tmp_path):
    document = varied()
    (comparison,) = document["vary"]["comparisons"]
    del document["unit"], comparison["traces"], comparison["same_runs"]
    (tmp_path / "study.json").write_text(json.dumps(document))
    assert not read_study(tmp_path).vary.comparisons[0].same_runs
