import pytest


@pytest.fixture
def data(tmp_path):
    rows = [f"{row % 7},{row % 5},{row % 3},{row / 50},{row % 2}" for row in range(50)]
    (tmp_path / "data.csv").write_text("\n".join(["a,b,c,d,y", *rows]))
    return tmp_path / "data.csv"
