from moorage.config.load import load_policy
from moorage.simulator.capacity.guarantees import divide, with_guarantees
from moorage.simulator.input.demand import Demand
from tests.config.support.builders import walk

CONFIG = """
partitions:
  - queues:
      - name: Org
        Resources: {MAX: {vcore: 6}, guaranteed: {cpu: 1, memory: 1Gi}}
        queues:
          - &team {name: a, submitacl: "*", properties: ~, resources: {guaranteed: {vcore: 1}}}
          - {<<: *team, name: "007"}
          - {<<: *team, name: idle, resources: }
      - {name: users, parent: true, childtemplate: {resources: {max: {vcore: 2}}}}
checksum: ABC
"""


def test_a_rare_peak_gives_way_to_steady_demand():
    steady, spiky = Demand([(0, 100, 6)], 0, 100), Demand([(0, 100, 2), (50, 1, 40)], 0, 100)
    assert divide(10, 1, {"steady": steady, "spiky": spiky}) == {"steady": 6, "spiky": 2}
    assert divide(48, 1, {"steady": steady, "spiky": spiky}) == {"steady": 6, "spiky": 42}


def test_too_little_for_anybody_is_divided_by_mean_demand():
    assert divide(8, 1, {"a": Demand([(0, None, 30)], 0, 9), "b": Demand([(0, None, 10)], 0, 9)}) == {"a": 6, "b": 2}


def test_a_configuration_keeps_its_structure_and_its_maximums_bound_the_guarantees():
    amounts = {"root.org.a": 8000, "root.org.007": 4000, "root.users.ann": 5000}
    text, allowed = with_guarantees(CONFIG, "vcore", 1000, amounts)
    assert allowed == {"root.org.a": 4000, "root.org.007": 2000, "root.users.ann": 2000}
    guarantees = {
        queue.path: queue.guaranteed.quantities()
        for queue in walk(load_policy(text).main_partition.root)
        if queue.guaranteed
    }
    assert guarantees == {
        "root.org": {"vcore": "6", "memory": "1Gi"},
        "root.org.a": {"vcore": "4"},
        "root.org.007": {"vcore": "2"},
        "root.users": {"vcore": "2"},
        "root.users.ann": {"vcore": "2"},
    }
