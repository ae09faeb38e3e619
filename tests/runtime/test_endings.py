from moorage.runtime.endings import ENDINGS_KEPT, Ending, Endings


def test_only_the_latest_endings_are_kept():
    endings = Endings()
    for job in range(ENDINGS_KEPT + 1):
        endings.note(str(job), Ending("lost", 125))
    assert [endings.true_state(job, "completed") for job in "01"] == ["completed", "failed"]
