"""A share is rounded in the same way through every interface that takes one."""

import pytest

from moorage.host.client.options import request_for
from tests.support import moorage

SHARES = {"1/3": 3, "0.3333": 3, "0.3334": 2, "0.0625": 16, "0.16666666666666666": 6}


@pytest.mark.parametrize("share", SHARES)
def test_in_an_option_of_submit(share):
    assert 1000 // round(request_for(gpus=share).gpus * 1000) == SHARES[share]


def test_in_a_table_of_jobs(tmp_path):
    rows = [f"j{day}x{n},{day * 86400},10,{share}" for day, share in enumerate(SHARES) for n in range(20)]
    (tmp_path / "jobs.csv").write_text("\n".join(["id,submit,duration,gpus", *rows]))
    log = tmp_path / "decisions.jsonl"
    finished = moorage("simulate", tmp_path / "jobs.csv", "--nodes", "1xcpus=64,gpus=1", "--decisions", log)
    assert finished.returncode == 0, finished.stderr
    at_once = [log.read_text().count(f'"place","at":{day * 86400.0},') for day in range(len(SHARES))]
    assert at_once == list(SHARES.values())
