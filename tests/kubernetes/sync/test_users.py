"""Groups from LDAP."""

from contextlib import closing

from tests.config.support.slapd import Slapd
from tests.kubernetes.support.builders import node, user_info
from tests.kubernetes.support.helpers import bound, job_pod, jobs, queue, queues, ready, waits


def test_a_pod_waits_out_an_outage_for_its_groups_and_holds_up_no_other(lab, api, tmp_path):
    lab.configure(queues(queue("a"), usergroupresolver={"type": "ldap"}))
    api.create("nodes", node("n1", cpu=8))
    api.create("pods", job_pod("early", "early", "a", annotations=user_info("user1")))
    with closing(Slapd(tmp_path)) as slapd:
        scheduler = ready(lab.start_scheduler(MOORAGE_LDAP_DIR=slapd.write_settings(tmp_path)))
        api.create("pods", job_pod("late", "late", "a", annotations=user_info("user1")))
        api.create("pods", job_pod("other", "other", "a", annotations=user_info("user2", ["dev"])))
        bound(api, "other")
        for name in "early", "late":
            waits(api, name, saying="the groups of `user1` cannot be looked up: LDAP server")
        assert list(jobs(scheduler)) == ["default/other"]
        slapd.start()
        bound(api, "early", "late")
        assert "ops" in jobs(scheduler)["default/early"]["groups"]
