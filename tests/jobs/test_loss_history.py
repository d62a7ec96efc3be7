from hetero.jobs.loss_history import LossHistory
from tests.jobs.support import history_of


def record(folder, saved_step, last_step, term="error"):
    history = LossHistory(folder, [term], saved_step)
    with history.appending():
        for step in range(saved_step + 1, last_step + 1):
            result = {"step": step, "loss": step / 7, "terms": {term: step}, "grad_norm": 1.0}
            history.append(1 + (step - 1) // 10, step, result)
    return history


def test_a_file_cut_anywhere_after_the_saved_step_ends_the_same(tmp_path):
    calm = record(tmp_path, 0, 13)
    whole = calm.path.read_bytes()
    for length in range(whole.index(b"\n12,") + 1, len(whole) + 1):
        calm.path.write_bytes(whole[:length])
        assert record(tmp_path, 11, 13).epoch_means() == calm.epoch_means()
        assert calm.path.read_bytes() == whole


def test_means_cover_the_latest_epoch_and_weigh_steps_by_rows(tmp_path):
    _, terms = record(tmp_path, 0, 12).epoch_means()
    assert terms == {"error": (11 * 11 + 12 * 12) / (11 + 12)}


def test_a_checkpoint_without_its_history_begins_a_new_one(tmp_path):
    record(tmp_path, 5, 7)
    assert [row["step"] for row in history_of(tmp_path)] == ["6", "7"]


def test_a_changed_loss_gains_a_column_and_loses_none(tmp_path):
    record(tmp_path, 0, 1)
    record(tmp_path, 1, 2, term="step")
    rows = [(row["step"], row["loss.error"], row["loss.step"]) for row in history_of(tmp_path)]
    assert rows == [("1", "1", ""), ("2", "", "2")]
