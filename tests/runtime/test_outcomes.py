from moorage.runtime.outcomes import ENDINGS_KEPT, JobResult, Outcomes


def test_only_the_latest_endings_are_kept():
    endings = Outcomes()
    for job in range(ENDINGS_KEPT + 1):
        endings.note(str(job), JobResult("lost", 125))
    assert [endings.true_state(job, "completed") for job in "01"] == ["completed", "failed"]
