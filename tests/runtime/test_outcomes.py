from moorage.runtime.outcomes import RESULTS_KEPT, JobResult, Outcomes


def test_only_the_latest_results_are_kept():
    outcomes = Outcomes()
    for job in range(RESULTS_KEPT + 1):
        outcomes.note(str(job), JobResult("lost", 125))
    assert [outcomes.true_state(job, "completed") for job in "01"] == ["completed", "failed"]
