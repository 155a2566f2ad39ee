from collections import Counter

from swarm_ray.actors.nodes import NodeRegistry
from swarm_ray.blackboard.resources import PoolConfig


def make_registry(**cpus):
    nodes = NodeRegistry("head")
    nodes.update_alive_nodes({node: {"CPU": count} if count else {} for node, count in cpus.items()})
    return nodes


def schedule_executors(nodes, slot_demand, **pool_options):
    pool_config = PoolConfig(**pool_options)
    while node := nodes.select_executor_node(slot_demand, pool_config):
        nodes.executor_counts[node] += 1
        nodes.reserve_resources(node, pool_config.role_requirements.get("executor", ()))
    return +nodes.executor_counts


def test_every_node_gets_one_executor_before_any_gets_two():
    assert schedule_executors(make_registry(head=8, a=8, b=8), 8) == Counter(head=1, a=1, b=1)
    assert schedule_executors(make_registry(head=8, a=8, b=8), 1) == Counter(head=1)


def test_executor_count_is_limited_by_cpus_and_max_executors():
    assert schedule_executors(make_registry(head=2, a=8), 1000) == Counter(head=2, a=8)
    assert schedule_executors(make_registry(head=2, a=8), 1000, max_executors=4).total() == 4


def test_head_without_cpus_gets_no_executor():
    assert schedule_executors(make_registry(head=0, a=2), 8) == Counter(a=2)


def test_executors_are_placed_again_when_nodes_change():
    nodes = make_registry(head=1, a=1)
    schedule_executors(nodes, 8)
    nodes.update_alive_nodes({"head": {"CPU": 1}, "b": {"CPU": 1}})

    assert schedule_executors(nodes, 8) == Counter(head=1, b=1)


def test_executor_reservations_leave_capacity_for_largest_task():
    pool_options = {"role_requirements": {"executor": (("CPU", 1),)}, "max_task_requirements": (("CPU", 2),)}

    assert schedule_executors(make_registry(head=4), 100, **pool_options) == Counter(head=2)


def test_missing_node_count_follows_demand_up_to_max_executors():
    assert make_registry(head=2).count_missing_nodes(8, 32) == 0
    assert make_registry(head=2).count_missing_nodes(24, 32) == 2
    assert make_registry(head=2).count_missing_nodes(4000, 6) == 2
    assert make_registry(head=0).count_missing_nodes(4, 32) == 1


def test_removed_node_counts_as_provisionable():
    nodes = NodeRegistry("head")
    nodes.update_alive_nodes({"head": {"CPU": 1}, "a": {"licence": 1}})
    nodes.update_alive_nodes({"head": {"CPU": 1}})

    assert not nodes.find_nodes_with_capacity((("licence", 1),))
    assert nodes.can_provision_node((("licence", 1),))
    assert not nodes.can_provision_node((("licence", 2),))


def test_cluster_without_workers_is_expected_to_scale_up():
    nodes = make_registry(head=0)

    assert nodes.can_provision_node((("CPU", 1),))
    assert nodes.count_missing_nodes(ready_slot_demand=1, max_executors=32) == 1
    assert not make_registry(head=1).can_provision_node((("CPU", 2),))
