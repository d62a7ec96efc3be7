from hetero.scratch import scratch_folder


def test_a_folder_in_use_stays_and_an_abandoned_one_goes(tmp_path):
    for name in ("demo-abandoned", "unrelated"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "file").touch()
    with scratch_folder("demo-", tmp_path) as first:
        (first / "file").touch()
        with scratch_folder("demo-", tmp_path) as second:
            assert set(tmp_path.iterdir()) == {first, second, tmp_path / "unrelated"}
    assert list(tmp_path.iterdir()) == [tmp_path / "unrelated"]
