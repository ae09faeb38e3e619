from moorage.accounting import timeline
from moorage.accounting.timeline import Timeline
from moorage.model.resources import NOTHING, Resources
from moorage.model.views import Sample
from tests.accounting.support.cluster import EPOCH, GPU, Cluster, in_loop


def test_a_long_timeline_is_thinned_but_keeps_its_span_and_its_plateaus():
    stored, plateau = {}, range(20_000, 40_000)
    timeline = Timeline(stored.__setitem__)
    for second in range(100_000):
        timeline.add(Sample(second, NOTHING, {"root": Resources({"vcore": 7 if second in plateau else second})}))
    samples = timeline.since(0)
    assert len(samples) < 2000
    assert samples[0].at == 0
    assert [sample.at for sample in timeline.since(99_900)] == list(range(99_900, 100_000))
    assert timeline.since(30_000)[0].used["root"]["vcore"] == 7
    assert list(filter(None, stored.values())) == samples


@in_loop
async def test_a_run_shorter_than_a_sample_is_seen_and_a_restart_keeps_it(database, monkeypatch):
    monkeypatch.setattr(timeline, "MAX_QUEUES", 2)
    cluster = Cluster(database)
    cluster.submit("brief", "lab.a")
    cluster.wait(0.05)
    cluster.end("brief-0")
    await cluster.history.finish()
    cluster.now += 100
    cluster.boot()
    await cluster.history.flush(patience=None)
    first, *_, last = await cluster.history.timeline("default", 0)
    assert (first.at, list(first.used), first.used["root"][GPU]) == (EPOCH, ["root", "root.lab"], 1000)
    assert last.used == {"root": NOTHING}
